"""Real token counts, to hold estimates against."""

import json
import random
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from extproc.formats.jsonbytes import fields
from extproc.formats.prompt_size import PromptSize, measure_prompt

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SYSTEM_PROMPT = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


class CountedChat(NamedTuple):
    size: PromptSize
    tokens: int

    def error(self, estimate: int) -> float:
        """As a share of the real count, or of 120 tokens for a shorter prompt: 25% of that is 30 tokens."""
        return (estimate - self.tokens) / max(self.tokens, 120)


@cache
def token_counter(repository: str = SMOLLM2) -> Callable[[str], int]:
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()
    return lambda text: len(tokenizer.encode(text).ids)


def counted_chat(text: str, escaped: bool, draw: random.Random, repository: str = SMOLLM2) -> CountedChat:
    """The text as a chat of a few turns, and its tokens under SmolLM2's template."""
    turns = draw.choice((1, 1, 3, 7))
    step = -(-len(text) // turns)
    roles = ("user", "assistant")
    messages = [
        {"role": roles[turn % 2], "content": text[turn * step : (turn + 1) * step]} for turn in range(turns)
    ]
    count = token_counter(repository)
    laid_out = [
        {"role": "system", "content": _SYSTEM_PROMPT},
        *messages,
        {"role": "assistant", "content": ""},
    ]
    # A turn is two special tokens, its role, a line break, its text and a line break. The last stays open.
    tokens = sum(3 + count(f"{each['role']}\n{each['content']}") for each in laid_out) - 2
    body = json.dumps({"messages": messages}, ensure_ascii=escaped).encode()
    return CountedChat(measure_prompt(fields(body), templated=True), tokens)
