"""The index follows what a server's replies report of its cache."""

from collections import OrderedDict

import pytest
from msgspec.structs import replace

from extproc.domain.values import Usage
from testkit.routing import Rig, outcome, text

PROMPT_BYTES = 16_384
ESTIMATE = PROMPT_BYTES // 4


class Server:
    """An LRU of whole prompts behind a rig, and a tally of the hits predicted and real."""

    def __init__(self, holds, states, prompt_tokens=ESTIMATE, output=0, reports_hits=True):
        self.rig = Rig("a")
        self.rig.report("a", cache_tokens=states)
        self._prompts_held = holds // (prompt_tokens + output)
        self._usage = Usage(prompt_tokens, output)
        self._reports_hits = reports_hits
        self._cache = OrderedDict()

    def serve_round(self, names):
        """Gives how many of the prompts were predicted to hit, and how many did."""
        predicted = real = 0
        for name in names:
            is_hit = self._cache.pop(name, False)
            self._cache[name] = True
            if len(self._cache) > self._prompts_held:
                self._cache.popitem(last=False)
            lease = self.rig.place(text(name, PROMPT_BYTES))
            cached = self._usage.input * is_hit if self._reports_hits else None
            lease.release(replace(outcome(), usage=replace(self._usage, cached_input=cached)))
            predicted += lease.pick.matched_tokens / ESTIMATE
            real += is_hit
        return predicted, real

    def after_rounds(self, rounds, prompts):
        return [self.serve_round(range(prompts)) for _ in range(rounds)][-1]


def index_size(rig):
    return rig.router.index.caches[rig.fleet.at("a").server].size.tokens


@pytest.mark.parametrize("counts", [{"prompt_tokens": 3 * ESTIMATE}, {"output": 2 * ESTIMATE}], ids=str)
@pytest.mark.parametrize(("prompts", "hits"), [(6, 6), (16, 0)])
def test_entries_are_as_large_as_the_server_counts_them(counts, prompts, hits):
    server = Server(30 * ESTIMATE, 30 * ESTIMATE, reports_hits=False, **counts)
    assert server.after_rounds(2, prompts) == (hits, hits)


def test_an_offloaded_cache_is_learned_from_hits_and_a_later_probe_does_not_undo_it():
    server = Server(holds=50 * ESTIMATE, states=10 * ESTIMATE)
    server.after_rounds(4, 40)
    server.rig.report("a", cache_tokens=10 * ESTIMATE)
    assert server.after_rounds(1, 40) == (40, 40)
    assert server.after_rounds(4, 80) == (0, 0)


def test_a_cache_of_unstated_size_is_learned_from_misses():
    server = Server(holds=10 * ESTIMATE, states=None)
    assert server.after_rounds(3, 30) == (pytest.approx(0, abs=0.2 * 30), 0)
    assert server.after_rounds(3, 8) == (8, 8)


def test_hits_on_prompts_that_we_never_evicted_do_not_grow_the_index():
    rig = Rig("a")
    rig.report("a", cache_tokens=10 * ESTIMATE)
    for name in range(50):  # as if another gateway had sent each before
        lease = rig.place(text(name, PROMPT_BYTES))
        lease.release(replace(outcome(), usage=Usage(ESTIMATE, 0, ESTIMATE)))
    assert index_size(rig) == 10 * ESTIMATE


def test_misses_cannot_shrink_the_index_far_below_the_stated_size():
    server = Server(holds=0, states=20 * ESTIMATE)
    for prompts in (20, 18, 16, 14, 12, 10):
        server.after_rounds(2, prompts)
    assert index_size(server.rig) == 15 * ESTIMATE
