"""Teaches the estimator 50 mixed requests, then scores it on texts it was neither taught nor tuned on."""

import argparse
import json
import math
import random
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice

from bench.estimates import texts
from extproc.formats.jsonbytes import fields
from extproc.formats.output_size import OutputSize
from extproc.formats.prompt_size import measure_prompt
from extproc.usage.token_rates import TokenRates
from testkit.token_counts import SMOLLM2, CountedChat, counted_chat, token_counter

LESSONS = 50
RUNS = 10
TEXTS_PER_KIND = 100
TENANT, MODEL = "tenant", "model"


def draw_chat(
    patterns: list[str], longest: int, escaped: bool, draw: random.Random, tokenizer: str
) -> CountedChat:
    characters = int(math.exp(draw.uniform(math.log(20), math.log(longest))))
    return counted_chat(texts.excerpt(patterns, characters, draw), escaped, draw, tokenizer)


def taught(seed: int, tokenizer: str) -> TokenRates:
    draw = random.Random(seed)
    rates = TokenRates()
    for patterns in islice(cycle(texts.TUNING.values()), LESSONS):
        chat = draw_chat(patterns, 5000, draw.random() < 0.5, draw, tokenizer)
        rates.learn(TENANT, MODEL, chat.size, rates.tokens_to_hold(TENANT, MODEL, chat.size), chat.tokens)
    return rates


def billed_after_recount(rates: TokenRates, chat: CountedChat, text_tokens: float) -> int:
    recounted = round(text_tokens) + rates.tokens_to_bill(TENANT, MODEL, chat.size.without_text())
    return max(recounted, rates.tokens_to_bill(TENANT, MODEL, chat.size))


def recount(chat: CountedChat, tokenizer: str) -> float:
    return sum(sample.whole_tokens(token_counter(tokenizer)(sample.text())) for sample in chat.size.samples)


def report_accuracy(tokenizer: str) -> None:
    runs = [taught(seed, tokenizer) for seed in range(RUNS)]
    print("| Text | Untaught median | Taught median | Worst | Within 25% or 30 tokens | If recounted |")
    print("|---|---|---|---|---|---|")
    for kind, patterns in texts.HELD_OUT.items():
        draw = random.Random(kind)
        chats = [
            draw_chat(patterns, 100_000, each % 2 == 0, draw, tokenizer) for each in range(TEXTS_PER_KIND)
        ]
        untaught = [chat.error(TokenRates().tokens_to_bill(TENANT, MODEL, chat.size)) for chat in chats]
        errors = [
            chat.error(rates.tokens_to_bill(TENANT, MODEL, chat.size)) for rates in runs for chat in chats
        ]
        within = statistics.mean(abs(error) <= 0.25 for error in errors)
        recounted = [(chat, recount(chat, tokenizer)) for chat in chats]
        recounted_within = statistics.mean(
            abs(chat.error(billed_after_recount(rates, chat, tokens))) <= 0.25
            for rates in runs
            for chat, tokens in recounted
        )
        medians = f"{statistics.median(untaught):+.0%} | {statistics.median(errors):+.0%}"
        print(f"| {kind} | {medians} | {max(errors, key=abs):+.0%} | {within:.1%} | {recounted_within:.1%} |")


def microseconds(work: Callable[[], object], calls: int = 640) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=calls, repeat=9)) / calls * 1e6


def report_cost(tokenizer: str) -> None:
    """The whole of a request's estimating, with its share of the lessons, beside reading its JSON."""
    rates = taught(0, tokenizer)
    draw = random.Random(0)

    def estimate(requests: Iterator[dict]) -> None:
        size = measure_prompt(next(requests), templated=True)
        held = rates.tokens_to_hold(TENANT, MODEL, size)
        rates.learn(TENANT, MODEL, size, held, held)

    def body_of(kind: str, size: int) -> bytes:
        text = texts.excerpt(texts.HELD_OUT[kind], size, draw)
        text = "".join(islice(cycle(text), size * len(text) // len(json.dumps(text))))
        return json.dumps({"model": MODEL, "messages": [{"role": "user", "content": text}]}).encode()

    print("\n| Prompt | Estimating, µs | Reading the JSON, µs |\n|---|---|---|")
    for kind, size in (("English", 60), ("English", 2000), ("English", 400_000), ("Russian", 400_000)):
        bodies = [body_of(kind, size) for _ in range(20)]  # several, or the processor learns their branches
        estimating = microseconds(partial(estimate, cycle(map(fields, bodies))))
        reading = microseconds(partial(fields, bodies[0]), calls=64)
        print(f"| {size:,} bytes of {kind} | {estimating:.0f} | {reading:.0f} |")
    print(
        f"\nA streamed piece of text: {microseconds(partial(OutputSize().add, [b' token']), 50_000):.2f} µs"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokenizer", default=SMOLLM2, help="a Hugging Face repository with a tokenizer.json"
    )
    tokenizer = parser.parse_args().tokenizer
    texts.download()
    report_accuracy(tokenizer)
    report_cost(tokenizer)


main()
