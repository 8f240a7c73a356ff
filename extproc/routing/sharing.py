"""Keeps replicas' books alike. There is no I/O here: `next_message` gives bytes, and `receive` takes them.

Each replica numbers its messages. One that finds a gap, or meets a stranger, says in its own messages that it
wants that replica's snapshot, until it has had a whole one. A replica that falls silent is taken for dead.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from extproc.fleet.endpoint import Endpoint, EngineLoad, ModelCard
from extproc.fleet.probes import Prober
from extproc.fleet.registry import Fleet
from extproc.routing import news
from extproc.routing.endpoint_state import OpenRequest
from extproc.routing.news import Event, Message
from extproc.routing.router import Router
from extproc.routing.stored_responses import ResponseOwner

HEARTBEAT_SECONDS = 0.5
DEAD_AFTER_SECONDS = 3
FORGET_AFTER_SECONDS = 3600
MAX_OUTBOX_EVENTS = 10_000
# These keep the work of one message to a millisecond or two.
EVENTS_PER_MESSAGE = 48
HOMES_PER_MESSAGE = 500
BLOCKS_PER_MESSAGE = 4096

_encode = msgspec.msgpack.Encoder().encode
_decode_message = msgspec.msgpack.Decoder(Message).decode
_decode_events = msgspec.msgpack.Decoder(list[Event]).decode


@dataclass
class _Peer:
    heard_at: float
    next_sequence: int = 0
    is_alive: bool = True
    claims: dict[int, OpenRequest] = field(default_factory=dict)
    missing_since: float | None = None  # we may lack what it knows from this time on
    is_catching_up: bool = False

    def fall_behind(self, since: float) -> None:
        self.missing_since = since if self.missing_since is None else min(since, self.missing_since)
        self.is_catching_up = False


class Sharing:
    def __init__(self, name: str, fleet: Fleet, router: Router, prober: Prober) -> None:
        # Runs when there is something to send. True means that it should not wait for a batch to fill.
        self.on_news: Callable[[bool], None] = lambda urgent: None
        self.problems: Counter[str] = Counter()
        self._name, self._fleet, self._router, self._prober = name, fleet, router, prober
        self._books, self._clock = router.books, router.clock
        self._peers: dict[str, _Peer] = {}
        self._outbox: deque[Event] = deque()
        self._orphans: list[OpenRequest] = []  # to be closed, a few at a time
        self._sequence = 0
        self._snapshot: Iterator[list[Event]] | None = None
        self._snapshot_at = -math.inf
        self._started_at = self._eldest_asked = self._clock()
        router.responses.has_peers = lambda: any(peer.is_alive for peer in self._peers.values())
        router.leases.share, router.responses.share = self._tell, self._tell_home
        prober.is_ours, prober.share_load, prober.share_models = (
            self._is_ours,
            self._tell_load,
            self._tell_models,
        )

    @property
    def peers_in_step(self) -> set[str]:
        return {name for name, peer in self._peers.items() if peer.is_alive and peer.missing_since is None}

    @property
    def has_backlog(self) -> bool:
        return bool(self._outbox or self._orphans)

    def next_message(self) -> bytes:
        """Call soon after `on_news`, and at least every HEARTBEAT_SECONDS."""
        now, outbox = self._clock(), self._outbox
        self._bury_silent_peers(now)
        for _ in range(min(len(self._orphans), EVENTS_PER_MESSAGE)):
            claim = self._orphans.pop()
            self._books.close(claim, news.Finished(claim.placed.id))
        events = [outbox.popleft() for _ in range(min(len(outbox), EVENTS_PER_MESSAGE))]
        part = next(self._snapshot, []) if self._snapshot else []
        if part:
            self.on_news(False)
        else:
            self._snapshot = None
        wants = {
            name: now - peer.missing_since
            for name, peer in self._peers.items()
            if peer.is_alive and peer.missing_since is not None and not peer.is_catching_up
        }
        self._sequence += 1
        lists = msgspec.Raw(_encode(events)), msgspec.Raw(_encode(part))
        return _encode(Message(self._name, self._sequence - 1, now - self._started_at, wants, *lists))

    def receive(self, data: bytes) -> None:
        try:
            message = _decode_message(data)
            if message.sender == self._name:
                return
            events = _decode_events(message.events)
            peer = self._hear(message)
            if peer.missing_since is not None:
                events += _decode_events(message.snapshot)
        except (msgspec.DecodeError, UnicodeDecodeError):
            self.problems["unreadable"] += 1
            return
        for event in events:
            self._apply(peer, event)
        self._router.leases.on_room()

    def _hear(self, message: Message) -> _Peer:
        now, peer = self._clock(), self._peers.get(message.sender)
        if peer is None:
            peer = self._peers[message.sender] = _Peer(self._started_at)
            # All of history is asked only of a replica older than any asked so far.
            if now - message.uptime < self._eldest_asked - HEARTBEAT_SECONDS:
                self._eldest_asked = now - message.uptime
                peer.fall_behind(-math.inf)
            self.on_news(False)
        elif message.sequence != peer.next_sequence:
            self.problems["gap"] += 1
        if message.sequence != peer.next_sequence or not peer.is_alive:
            peer.fall_behind(peer.heard_at - DEAD_AFTER_SECONDS)
            self.on_news(False)
        peer.heard_at, peer.next_sequence, peer.is_alive = now, message.sequence + 1, True

        # A wish that crossed our last snapshot on its way is not a new one. A new one will be repeated.
        if self._name in message.wants and not self._snapshot and now - self._snapshot_at > HEARTBEAT_SECONDS:
            self._snapshot_at = now
            self._snapshot = self._snapshot_parts(message.wants[self._name] + DEAD_AFTER_SECONDS)
            self.on_news(False)
        return peer

    def _apply(self, peer: _Peer, event: Event) -> None:
        books, claims = self._books, peer.claims
        match event:
            case news.Placed() if event.id not in claims:
                claims[event.id] = books.open(event)
            case news.Started() if event.id in claims:
                books.start(claims[event.id])
            case news.Finished() if event.id in claims:
                books.close(claims.pop(event.id), event)
            case news.Stored():
                for response_id, home in event.homes.items():
                    self._router.responses.learn(response_id, home)
            case news.LoadRead() if endpoint := self._endpoint(event.endpoint_key):
                self._prober.set_load(endpoint, event.engine, _shifted(event.load, self._clock()))
            case news.ModelsRead() if (endpoint := self._endpoint(event.endpoint_key)) and endpoint.probed:
                self._prober.set_models(endpoint, msgspec.json.decode(event.models))
            case news.SnapshotBegins() if peer.missing_since is not None:
                self._drop_claims(peer, claims.keys() - event.open_ids)
                peer.is_catching_up = self._clock() - event.seconds <= peer.missing_since
            case news.Cached():
                account = books.accounts[event.endpoint_key]
                account.cache.add_as_oldest(event.blocks)
                account.cache_tokens = event.cache_tokens
                books.trim(account)
            case news.SnapshotEnds() if peer.is_catching_up:
                peer.missing_since, peer.is_catching_up = None, False

    def _snapshot_parts(self, seconds: float) -> Iterator[list[Event]]:
        """Each part is read from live state as it is sent, so none is older than the events beside it."""
        since, claims = self._clock() - seconds, self._router.leases.claims
        ids = list(claims)
        yield [news.SnapshotBegins(frozenset(ids), seconds)]
        for start in range(0, len(ids), EVENTS_PER_MESSAGE):
            still_open = [claims[id] for id in ids[start : start + EVENTS_PER_MESSAGE] if id in claims]
            started = (news.Started(claim.placed.id) for claim in still_open if claim.has_started)
            if still_open:
                yield [*(claim.placed for claim in still_open), *started]
        homes = self._router.responses.learned_since(since)
        while some := dict(islice(homes, HOMES_PER_MESSAGE)):
            yield [news.Stored(some)]
        for account in list(self._books.accounts.values()):
            blocks = list(account.cache.blocks.items()) if account.last_placed_at >= since else []
            for end in range(len(blocks), 0, -BLOCKS_PER_MESSAGE):  # the newest first
                part = dict(blocks[max(0, end - BLOCKS_PER_MESSAGE) : end])
                yield [news.Cached(account.key, account.cache_tokens, part)]
        yield [news.SnapshotEnds()]

    def _bury_silent_peers(self, now: float) -> None:
        for name, peer in list(self._peers.items()):
            if now - peer.heard_at > FORGET_AFTER_SECONDS:
                del self._peers[name]
            if peer.is_alive and now - peer.heard_at > DEAD_AFTER_SECONDS:
                peer.is_alive = False
                self._drop_claims(peer, list(peer.claims))
                # What it still owed us, another has heard too.
                heir = next((other for other in self._peers.values() if other.is_alive), None)
                if heir and peer.missing_since is not None:
                    heir.fall_behind(peer.missing_since)

    def _drop_claims(self, peer: _Peer, ids: Iterable[int]) -> None:
        for id in ids:
            self._orphans.append(peer.claims.pop(id))
        self.on_news(False)

    def _is_ours(self, endpoint: Endpoint) -> bool:
        """Rendezvous hashing: when a replica comes or goes, only its own share of the probing moves."""
        alive = [self._name, *(name for name, peer in self._peers.items() if peer.is_alive)]
        return max(alive, key=lambda name: xxh3_64_intdigest(f"{name}/{endpoint.key}".encode())) == self._name

    def _endpoint(self, key: str) -> Endpoint | None:
        return self._fleet.pools.get(key.partition("/")[0], {}).get(key)

    def _tell(self, event: Event, urgent: bool = False) -> None:
        if len(self._outbox) >= MAX_OUTBOX_EVENTS:
            self._outbox.clear()
            self._sequence += 1  # the gap makes the others ask
            self.problems["overflow"] += 1
        self._outbox.append(event)
        self.on_news(urgent)

    def _tell_home(self, response_id: str, home: ResponseOwner) -> None:
        # The client may name this response to another replica as soon as it has the reply.
        self._tell(news.Stored({response_id: home}), urgent=True)

    def _tell_load(self, endpoint: Endpoint) -> None:
        self._tell(news.LoadRead(endpoint.key, endpoint.engine, _shifted(endpoint.load, -self._clock())))

    def _tell_models(self, endpoint: Endpoint, models: dict[str, ModelCard] | None) -> None:
        self._tell(news.ModelsRead(endpoint.key, msgspec.json.encode(models)))


def _shifted(load: EngineLoad | None, seconds: float) -> EngineLoad | None:
    return replace(load, read_at=load.read_at + seconds) if load else None
