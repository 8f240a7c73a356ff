"""A workload's engines as the data-parallel ranks of one pod."""

from collections.abc import Callable, Sequence

from extproc.fleet.endpoint import EngineLoad, Member, RankLoad
from extproc.routing.lease import Lease
from testkit.simulation.playback import Flight, Pod
from testkit.simulation.policies import Production


class OnePod(Production):
    """The production router picks the rank."""

    ranked_engines = ("",)

    def _members(self, pods: Sequence[Pod]) -> list[Member]:
        return super()._members(pods[:1])

    def _read(self, name: str) -> EngineLoad:
        engines = [pod.engine for pod in self._pods.values()]
        ranks = tuple(
            RankLoad(len(each.waiting), each.running, each.cache_use, each.cache_tokens) for each in engines
        )
        return EngineLoad(
            read_at=self._clock(),
            waiting=sum(len(each.waiting) for each in engines),
            running=sum(each.running for each in engines),
            cache_tokens=sum(each.cache_tokens for each in engines),
            ranks=ranks,
        )

    def _send(self, flight: Flight, lease: Lease, send: Callable[[Pod], None]) -> None:
        pods = list(self._pods.values())
        least_loaded = min(pods, key=lambda pod: len(pod.engine.waiting) + pod.engine.running)
        send(least_loaded if lease.pick.rank is None else pods[lease.pick.rank])


class OnePodUnsteered(OnePod):
    """The pod gives each request to the rank with the fewest."""

    ranked_engines = ()
