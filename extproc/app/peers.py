"""Wires a route that gathers its answer from every replica."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

from extproc.app.context import AppContext
from extproc.domain.broadcast import AskOthers, ask_nobody


class AnswersReplicas(Protocol):
    async def answer_replica(self, question: bytes, /) -> bytes:
        """Gives this replica's part of the answer to another's question."""


Api = TypeVar("Api", bound=AnswersReplicas)


def build_with_peers(context: AppContext, topic: str, build: Callable[[AskOthers], Api]) -> Api:
    """Builds an API that asks the other replicas on `topic`, and has it answer them there too."""
    if context.cluster is None:
        return build(ask_nobody)
    from extproc.cluster.peers import PeerRpc  # one replica need not import a Valkey client

    rpc = PeerRpc(context.cluster, topic)
    api = build(rpc.ask)
    context.lifecycle.spawn(partial(rpc.serve, api.answer_replica))
    return api
