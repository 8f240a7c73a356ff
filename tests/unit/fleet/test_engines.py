"""Reading load from engines' /metrics pages. The vLLM and llama.cpp pages were recorded from real servers."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from extproc.fleet.endpoint import EngineLoad, RankLoad
from extproc.fleet.engines import read_load

CAPTURES = Path(__file__).parents[2] / "data/captures"


def load(**fields):
    return EngineLoad(read_at=0, **fields)


def read(*lines):
    return read_load("\n".join(lines).encode(), 0)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_real_pages(newline):
    def captured(name):
        return read_load((CAPTURES / name).read_bytes().replace(b"\n", newline), 0)

    busy = load(
        waiting=4,
        running=2,
        cache_use=0.016574585635359074,
        cache_tokens=5824,
        steps=657,
        is_step_a_token=True,
    )
    assert captured("vllm/metrics-busy.txt") == ("vllm", busy)
    assert captured("vllm/metrics-idle.txt")[1].waiting == 0
    assert captured("llama.cpp/metrics-busy.txt") == (
        "llama.cpp",
        load(waiting=4, running=2, steps=686, is_step_a_token=True),
    )


@pytest.mark.parametrize(
    ("engine", "names"),
    [
        (
            "sglang",
            "sglang:num_queue_reqs sglang:num_running_reqs sglang:token_usage "
            "sglang:page_size sglang:num_pages",
        ),
        (
            "tensorrt-llm",
            "trtllm_num_requests_waiting trtllm_num_requests_running trtllm_kv_cache_utilization "
            "trtllm_kv_cache_tokens_per_block trtllm_kv_cache_max_blocks",
        ),
    ],
)
def test_engines_known_only_from_their_metric_names(engine, names):
    values = (3, 7, 0.5, 32, 1000)
    lines = [f'{name}{{model_name="m"}} {value}' for name, value in zip(names.split(), values, strict=True)]
    assert read(*lines) == (engine, load(waiting=3, running=7, cache_use=0.5, cache_tokens=32_000))


def test_a_prefillers_expired_handles_are_counted_over_its_ranks():
    lines = [f'vllm:nixl_num_kv_expired_reqs_total{{engine="{rank}"}} 2.0' for rank in (0, 1)]
    assert read("vllm:num_requests_waiting 0", *lines)[1].expired_handles == 4


def test_data_parallel_series_are_added_up_and_the_old_cache_name_is_read():
    _, reading = read(
        'vllm:num_requests_waiting{engine="0"} 0.0',
        'vllm:num_requests_waiting{engine="1",model_name="a} 5"} 9.0 1700000000000',
        'vllm:num_requests_waiting_by_reason{engine="1"} 9.0',
        'vllm:gpu_cache_usage_perc{engine="0"} 0.25',
        'vllm:gpu_cache_usage_perc{engine="1"} 0.75',
        *(f'vllm:cache_config_info{{block_size="16",engine="{n}",num_gpu_blocks="20"}} 1' for n in (0, 1)),
    )
    ranks = (RankLoad(0, None, 0.25, 160), RankLoad(9, None, 0.75, 160))  # each repeats the total of blocks
    assert reading == load(waiting=9, cache_use=0.5, cache_tokens=320, ranks=ranks)


def test_vllms_ranks_have_their_own_size_and_a_deferred_request_is_not_waiting_for_room():
    lines = (
        'vllm:num_requests_waiting{{engine="{0}"}} 7',
        'vllm:num_requests_waiting_by_reason{{engine="{0}",reason="capacity"}} {1}',
        'vllm:num_requests_waiting_by_reason{{engine="{0}",reason="deferred"}} 6',
        'vllm:cache_config_info{{engine="{0}",kv_cache_size_tokens="90",num_gpu_blocks="9"}} 1',
    )
    _, reading = read(*(line.format(*rank) for line in lines for rank in ((10, 1), (9, 0))))
    assert reading == load(
        waiting=1, cache_tokens=180, ranks=(RankLoad(0, cache_tokens=90), RankLoad(1, cache_tokens=90))
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_sglangs_series_count_once_whatever_their_tensor_ranks_and_priorities(ranks):
    lines = (
        'sglang:num_queue_reqs{{dp_rank="{}",priority="",tp_rank="{}"}} 5',
        'sglang:num_queue_reqs{{dp_rank="{}",priority="1",tp_rank="{}"}} 3',
        'sglang:num_queue_reqs{{dp_rank="{}",priority="2",tp_rank="{}"}} 2',
        'sglang:max_total_num_tokens{{dp_rank="{}",tp_rank="{}"}} 1000',
    )
    _, reading = read(*(line.format(dp, tp) for line in lines for dp in range(ranks) for tp in range(4)))
    assert (reading.waiting, reading.cache_tokens) == (5 * ranks, 1000 * ranks)
    assert reading.ranks == (() if ranks == 1 else 2 * (RankLoad(5, cache_tokens=1000),))


def test_the_newest_lora_series_is_current_and_an_adapter_in_both_lists_counts_once():
    series = (
        'vllm:lora_requests_info{{max_lora="2",running_lora_adapters="{}",waiting_lora_adapters="{}"}} {}'
    )
    _, reading = read(
        "vllm:num_requests_waiting 0",
        series.format("x,y", "x", "1.7982e+09"),
        series.format("old", "", "1.7981e+09"),
    )
    assert (reading.adapters, reading.max_adapters) == ({"x", "y"}, 2)


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "many", ""])
def test_a_value_that_is_no_count_means_unknown(value):
    assert read(f"vllm:num_requests_waiting {value}") is None
    info = f'vllm:cache_config_info{{block_size="16",num_gpu_blocks="{value}"}} 1'
    assert read("vllm:num_requests_waiting 0", info)[1].cache_tokens is None


@given(st.binary(), st.binary())
def test_any_bytes_after_a_name_are_safe(labels, rest):
    page = b"vllm:num_requests_waiting 1\nvllm:lora_requests_info{%s} 1\nvllm:cache_config_info%s" % (
        labels,
        rest,
    )
    assert read_load(page, 0)[1].waiting == 1
