"""The table of engines, and how to pick an engine's load out of its /metrics without parsing the rest."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from extproc.fleet.endpoint import EngineLoad, ModelCard, RankLoad

MAX_SERIES = 1024  # of one metric
MAX_LINE_BYTES = 8192
MAX_VALUE = 1e12
COUNT_MESSAGES_PATH = "/v1/messages/count_tokens"  # takes a chat in Anthropic's shape


class Engine(Struct, frozen=True):
    """All that the gateway knows of one kind of model server."""

    name: str
    owned_by: str  # in its /v1/models, which names it when its metrics are off
    waiting: str  # the metric of queued requests, by which its /metrics is recognised
    running: str  # the metric of requests that it is working on
    waiting_for_room: tuple[str, ...] = ()  # a metric, and the label of its series to prefer to `waiting`
    cache_use: tuple[str, ...] = ()  # the first that is there
    cache_info: tuple[str, ...] = ()  # a metric, and those of its labels whose product is the cache's size
    cache_info_is_total: bool = False  # every rank's series has the product for them all
    cache_tokens_label: str = ""  # one with the rank's own size, which newer versions have
    cache_size: tuple[tuple[str, ...], ...] = ()  # or else metrics to multiply; the first set that is there
    adapters: str = ""
    awake: tuple[str, ...] = ()  # a metric, and the label of its series that is 0 while the engine sleeps
    steps: str = ""  # a counter that moves at each step of generating, and not only when a request ends
    steps_sum_requests: bool = False  # that counter adds up all requests' tokens
    reports_usage_unasked: bool = False  # its streams have their counts without `include_usage`
    running_counts: Literal["usage", "timings"] | None = "usage"  # a member of every event, on request
    sends_running_usage_unasked: bool = False  # `include_usage` alone may turn that on
    takes_stream_interval: bool = False  # the number of tokens in a chunk, in a request's body
    ignores_echo: bool = False
    caches_for_own_choices: bool = False  # with `n`, it may call a prompt cached that it has only just read
    misses_hang_ups: bool = False  # of unstreamed requests, until a second passes with no traffic or probe
    priority_header: str = ""
    priority_sign: int = 1  # -1 where a lower number goes first
    rank_label: re.Pattern[bytes] | None = None  # finds the data-parallel rank among a series' labels
    rank_dialects: tuple[str, ...] = ()  # those whose requests it sends to the rank in their header
    settings_path: str = ""  # says how many ranks there are, where /metrics has only one node's
    # It runs an adapter only if asked for the base's name, this, and the adapter's.
    adapter_separator: str = ""
    handoff: Literal["handle", "room"] | None = None  # how a prefiller and a decoder find each other
    expired_handles: str = ""  # a prefiller's counter of the handles whose lease ran out
    tokenize_path: str = "/tokenize"
    tokenize_field: str = ""  # the one that has the text, if it has that route
    tokenize_takes_options: bool = True  # or else it refuses any other field
    media_count_path: str = ""  # takes a chat, and counts its media too
    template_count_path: str = ""  # takes a chat, and lays it out as for a real request
    format_dialects: tuple[str, ...] = ()  # those whose response format it shows to the model's template
    own_paths: tuple[str, ...] = ()  # where adding `/v1`, or taking it off, would lead to another API


ENGINES = (
    Engine(
        "vllm",
        "vllm",
        "vllm:num_requests_waiting",
        "vllm:num_requests_running",
        waiting_for_room=("vllm:num_requests_waiting_by_reason", 'reason="capacity"'),
        cache_use=("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        cache_info=("vllm:cache_config_info", "block_size", "num_gpu_blocks"),
        cache_info_is_total=True,
        cache_tokens_label="kv_cache_size_tokens",
        adapters="vllm:lora_requests_info",
        awake=("vllm:engine_sleep_state", 'sleep_state="awake"'),
        steps="vllm:iteration_tokens_total_count",
        takes_stream_interval=True,
        caches_for_own_choices=True,
        priority_header="x-vllm-priority",
        priority_sign=-1,
        rank_label=re.compile(rb'\bengine="(\d{1,4})"'),
        rank_dialects=("chat", "completions", "messages"),
        tokenize_field="prompt",
        media_count_path="/tokenize",
        template_count_path=COUNT_MESSAGES_PATH,  # its /tokenize ignores a response format
        format_dialects=("chat", "messages"),
        handoff="handle",
        expired_handles="vllm:nixl_num_kv_expired_reqs_total",
    ),
    Engine(
        "sglang",
        "sglang",
        "sglang:num_queue_reqs",
        "sglang:num_running_reqs",
        cache_use=("sglang:token_usage",),
        steps="sglang:realtime_tokens_total",
        steps_sum_requests=True,
        caches_for_own_choices=True,
        cache_info=("sglang:cache_config_info", "page_size", "num_pages"),
        cache_size=(("sglang:page_size", "sglang:num_pages"), ("sglang:max_total_num_tokens",)),
        priority_header="x-override-priority",
        rank_label=re.compile(rb'\bdp_rank="(\d{1,4})"'),
        rank_dialects=("chat", "completions", "responses", "messages"),
        settings_path="/server_info",
        adapter_separator=":",
        tokenize_field="prompt",
        template_count_path="/tokenize",
        format_dialects=("chat", "responses", "messages"),
        handoff="room",
        own_paths=("/v1/classify",),
    ),
    Engine(
        "llama.cpp",
        "llamacpp",
        "llamacpp:requests_deferred",
        "llamacpp:requests_processing",
        steps="llamacpp:n_decode_total",
        reports_usage_unasked=True,  # in `timings`, which asking would move onto the event that we hide
        running_counts="timings",
        ignores_echo=True,
        misses_hang_ups=True,
        tokenize_field="content",
        media_count_path="/v1/chat/completions/input_tokens",  # later than b9222
        template_count_path=COUNT_MESSAGES_PATH,
        own_paths=("/completions", "/embeddings"),
    ),
    Engine(
        "tensorrt-llm",
        "tensorrt_llm",
        "trtllm_num_requests_waiting",
        "trtllm_num_requests_running",
        cache_use=("trtllm_kv_cache_utilization",),
        cache_size=(("trtllm_kv_cache_tokens_per_block", "trtllm_kv_cache_max_blocks"),),
        sends_running_usage_unasked=True,
        tokenize_path="/_internal/tokenize",
        tokenize_field="prompt",
        tokenize_takes_options=False,
    ),
)
_BY_NAME = {engine.name: engine for engine in ENGINES}
_BY_OWNER = {engine.owned_by: engine for engine in ENGINES}
_UNRECOGNISED = Engine("", "", "", "")
# A provider may refuse any field that its API lacks.
HOSTED = Engine("hosted", "", "", "", running_counts=None)

_SAMPLE = re.compile(rb"(?:\{(.*)\})?[ \t]+(\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*+)"|\w+')


def engine_named(name: str) -> Engine:
    return _BY_NAME.get(name, _UNRECOGNISED)


def engine_owning(card: ModelCard) -> Engine:
    return _BY_OWNER.get(str(card.get("owned_by")), _UNRECOGNISED)


def read_load(page: bytes, read_at: float) -> tuple[str, EngineLoad] | None:
    """The engine's name and its load, or None if the page is no known engine's."""
    page = b"\n" + page
    for engine in ENGINES:
        if waiting := _waiting(page, engine):
            running = _by_rank(page, engine, engine.running)
            use = next(filter(None, (_by_rank(page, engine, name) for name in engine.cache_use)), {})
            sizes = _cache_tokens(page, engine)
            steps = _counts(page, engine.steps)
            expired_handles = _counts(page, engine.expired_handles)
            adapters, max_adapters = _adapters(page, engine)
            ranks = [
                RankLoad(waiting[rank], running.get(rank), use.get(rank), int(sizes.get(rank, 0)) or None)
                for rank in sorted(waiting)
            ]
            return engine.name, EngineLoad(
                read_at=read_at,
                waiting=sum(waiting.values()),
                running=sum(running.values()) if running else None,
                cache_use=min(1, sum(use.values()) / len(use)) if use else None,
                cache_tokens=int(min(sum(sizes.values()), MAX_VALUE)) or None,
                adapters=adapters,
                max_adapters=max_adapters,
                asleep=_is_asleep(page, engine),
                steps=sum(steps) if steps else None,
                is_step_a_token=len(steps) == 1 and not engine.steps_sum_requests,
                expired_handles=sum(expired_handles) if expired_handles else None,
                ranks=tuple(ranks) if len(ranks) > 1 else (),
            )
    return None


def _counts(page: bytes, name: str) -> list[float]:
    return [value for _, value in _samples(page, name)] if name else []


def _waiting(page: bytes, engine: Engine) -> dict[int, float]:
    total = _by_rank(page, engine, engine.waiting)
    if total and engine.waiting_for_room:
        return total | _by_rank(page, engine, *engine.waiting_for_room)
    return total


def _cache_tokens(page: bytes, engine: Engine) -> dict[int, float]:
    """Each rank's."""
    sizes: dict[int, float] = {}
    if engine.cache_info:
        name, *factors = engine.cache_info
        series = {_rank(engine, labels): _labels(labels) for labels, _ in _samples(page, name)}
        sharers = len(series) if engine.cache_info_is_total else 1
        for rank, labels in series.items():
            product = math.prod(_number(labels.get(factor, "")) or 0 for factor in factors)
            sizes[rank] = _number(labels.get(engine.cache_tokens_label, "")) or product / sharers
    for names in () if sizes else engine.cache_size:
        values = [_by_rank(page, engine, name) for name in names]
        if all(values):
            sizes = {rank: math.prod(each.get(rank, 0) for each in values) for rank in values[0]}
            break
    return {rank: min(size, MAX_VALUE) for rank, size in sizes.items()}


def _by_rank(page: bytes, engine: Engine, name: str, label: str = "") -> dict[int, float]:
    """A gauge for each data-parallel rank, from the series that have `label`.

    A rank's other series repeat it for each tensor or pipeline rank, or are its parts by priority.
    """
    found: dict[int, float] = {}
    for labels, value in _samples(page, name):
        if label.encode() in labels:
            rank = _rank(engine, labels)
            found[rank] = max(value, found.get(rank, 0))
    return found


def _rank(engine: Engine, labels: bytes) -> int:
    match = engine.rank_label.search(labels) if engine.rank_label else None
    return int(match[1]) if match else 0


def _adapters(page: bytes, engine: Engine) -> tuple[frozenset[str], int | None]:
    """Old series stay on the page. The value is a time, so the largest is current."""
    series = _samples(page, engine.adapters, limit=4 * MAX_SERIES) if engine.adapters else ()
    labels = _labels(max(series, key=lambda sample: sample[1], default=(b"", 0))[0])
    names = f"{labels.get('running_lora_adapters', '')},{labels.get('waiting_lora_adapters', '')}"
    slots = int(_number(labels.get("max_lora", "")) or 0)
    return frozenset(filter(None, map(str.strip, names.split(",")))), slots or None


def _is_asleep(page: bytes, engine: Engine) -> bool:
    if not engine.awake:
        return False
    name, label = engine.awake
    return any(value == 0 and label.encode() in labels for labels, value in _samples(page, name))


def _samples(page: bytes, name: str, limit: int = MAX_SERIES) -> list[tuple[bytes, float]]:
    """A metric's labels and values. Its series stand together, so the search ends at the next comment."""
    start = b"\n" + name.encode()
    samples: list[tuple[bytes, float]] = []
    at = 0
    end = len(page)
    for _ in range(limit):
        if (at := page.find(start, at, end)) < 0:
            break
        at += len(start)
        sample = _SAMPLE.match(page, at, at + MAX_LINE_BYTES)  # fails on a longer name
        if sample and (value := _number(sample[2])) is not None:
            if not samples and (comment := page.find(b"\n#", at)) >= 0:
                end = comment
            samples.append((sample[1] or b"", value))
    return samples


@lru_cache(256)
def _labels(text: bytes) -> Mapping[str, str]:
    return dict(_LABEL.findall(text.decode(errors="replace")))


def _number(text: bytes | str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < MAX_VALUE else None
