"""The table of engines, and how to pick an engine's load out of its /metrics without parsing the rest."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal

from msgspec import Struct

from extproc.fleet.endpoint import EngineLoad

MAX_SERIES = 256  # of one metric
MAX_LINE_BYTES = 8192
MAX_VALUE = 1e12


class Engine(Struct, frozen=True):
    """All that the gateway knows of one kind of model server."""

    name: str
    owned_by: str  # in its /v1/models, which names it when its metrics are off
    waiting: str
    running: str
    cache_use: tuple[str, ...] = ()  # the first that is there
    cache_info: tuple[str, ...] = ()  # a metric, and those of its labels whose product is the cache's size
    cache_size: tuple[tuple[str, ...], ...] = ()  # or else metrics to multiply; the first set that is there
    adapters: str = ""
    awake: tuple[str, ...] = ()  # a metric, and the label of its series that is 0 while the engine sleeps
    steps: str = ""  # a counter that moves at each step of generating, and not only when a request ends
    steps_sum_requests: bool = False  # that counter adds up all requests' tokens
    reports_usage_unasked: bool = False  # its streams have their counts without `include_usage`
    running_counts: Literal["usage", "timings"] | None = (
        "usage"  # the member that every event has, on request
    )
    sends_running_usage_unasked: bool = False  # `include_usage` alone may turn that on
    takes_stream_interval: bool = False  # the number of tokens in a chunk, in a request's body
    priority_header: str = ""
    priority_sign: int = 1  # -1 where a lower number goes first
    own_paths: tuple[str, ...] = ()  # where adding `/v1`, or taking it off, would lead to another API


ENGINES = (
    Engine(
        "vllm",
        "vllm",
        "vllm:num_requests_waiting",
        "vllm:num_requests_running",
        cache_use=("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        cache_info=("vllm:cache_config_info", "block_size", "num_gpu_blocks"),
        adapters="vllm:lora_requests_info",
        awake=("vllm:engine_sleep_state", 'sleep_state="awake"'),
        steps="vllm:iteration_tokens_total_count",
        takes_stream_interval=True,
        priority_header="x-vllm-priority",
        priority_sign=-1,
    ),
    Engine(
        "sglang",
        "sglang",
        "sglang:num_queue_reqs",
        "sglang:num_running_reqs",
        cache_use=("sglang:token_usage",),
        steps="sglang:realtime_tokens_total",
        steps_sum_requests=True,
        cache_info=("sglang:cache_config_info", "page_size", "num_pages"),
        cache_size=(("sglang:page_size", "sglang:num_pages"), ("sglang:max_total_num_tokens",)),
        priority_header="x-override-priority",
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
    ),
)
_BY_NAME = {engine.name: engine for engine in ENGINES}
_UNRECOGNISED = Engine("", "", "", "")
# A provider may refuse any field that its API lacks.
HOSTED = Engine("hosted", "", "", "", running_counts=None)

_SAMPLE = re.compile(rb"(?:\{(.*)\})?[ \t]+(\S+)")
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*+)"|\w+')


def engine_named(name: str) -> Engine:
    return _BY_NAME.get(name, _UNRECOGNISED)


def read_load(page: bytes, read_at: float) -> tuple[str, EngineLoad] | None:
    """The engine's name and its load, or None if the page is no known engine's."""
    page = b"\n" + page
    for engine in ENGINES:
        if waiting := _values(page, engine.waiting):
            running = _values(page, engine.running)
            use = next(filter(None, (_values(page, name) for name in engine.cache_use)), None)
            steps = _values(page, engine.steps) if engine.steps else []
            adapters, max_adapters = _adapters(page, engine)
            return engine.name, EngineLoad(
                read_at=read_at,
                waiting=sum(waiting),
                running=sum(running) if running else None,
                cache_use=min(1, sum(use) / len(use)) if use else None,
                cache_tokens=_cache_tokens(page, engine),
                adapters=adapters,
                max_adapters=max_adapters,
                asleep=_is_asleep(page, engine),
                steps=sum(steps) if steps else None,
                is_step_a_token=len(steps) == 1 and not engine.steps_sum_requests,
            )
    return None


def _cache_tokens(page: bytes, engine: Engine) -> int | None:
    """Added up over the series, of which a data-parallel server has one for each engine."""
    sizes = []
    if engine.cache_info:
        name, *factors = engine.cache_info
        series = [_labels(labels) for labels, _ in _samples(page, name)]
        sizes = [math.prod(_number(labels.get(factor, "")) or 0 for factor in factors) for labels in series]
    for names in engine.cache_size:
        sizes = sizes or list(map(math.prod, zip(*(_values(page, name) for name in names), strict=False)))
    return int(min(sum(sizes), MAX_VALUE)) or None


def _adapters(page: bytes, engine: Engine) -> tuple[frozenset[str], int | None]:
    """Old series stay on the page. The value is a time, so the largest is current."""
    series = _samples(page, engine.adapters, limit=16 * MAX_SERIES) if engine.adapters else ()
    labels = _labels(max(series, key=lambda sample: sample[1], default=(b"", 0))[0])
    names = f"{labels.get('running_lora_adapters', '')},{labels.get('waiting_lora_adapters', '')}"
    slots = int(_number(labels.get("max_lora", "")) or 0)
    return frozenset(filter(None, map(str.strip, names.split(",")))), slots or None


def _is_asleep(page: bytes, engine: Engine) -> bool:
    if not engine.awake:
        return False
    name, label = engine.awake
    return any(value == 0 and label.encode() in labels for labels, value in _samples(page, name))


def _values(page: bytes, name: str) -> list[float]:
    return [value for _, value in _samples(page, name)]


def _samples(page: bytes, name: str, limit: int = MAX_SERIES) -> Iterator[tuple[bytes, float]]:
    for end in islice(_occurrences(page, b"\n" + name.encode()), limit):
        sample = _SAMPLE.match(page, end, end + MAX_LINE_BYTES)  # fails on a longer name
        if sample and (value := _number(sample[2])) is not None:
            yield sample[1] or b"", value


def _occurrences(page: bytes, start: bytes) -> Iterator[int]:
    at = 0
    while (at := page.find(start, at)) >= 0:
        at += len(start)
        yield at


def _labels(text: bytes) -> dict[str, str]:
    return dict(_LABEL.findall(text.decode(errors="replace")))


def _number(text: bytes | str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if 0 <= number < MAX_VALUE else None
