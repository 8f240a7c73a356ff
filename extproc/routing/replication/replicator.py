"""The protocol between replicas: `next_message` gives bytes to publish, and `receive` takes them.

Each replica numbers its messages, which makes them a feed. One that finds a gap in a feed, or meets a new
one, says in its own messages that it wants the sender's snapshot, until it has had a whole one. What a feed
said of open requests expires when it falls silent, whether its sender died or only cannot be heard.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from extproc.domain.membership import DEAD_AFTER_SECONDS, HEARTBEAT_SECONDS, Membership
from extproc.fleet.endpoint import server_of
from extproc.fleet.probes import Prober
from extproc.fleet.registry import Fleet
from extproc.routing.open_request import OpenRequest
from extproc.routing.replication import events
from extproc.routing.replication.events import Event, Message
from extproc.routing.replication.outbox import Outbox
from extproc.routing.replication.snapshot import EVENTS_PER_MESSAGE, snapshot_parts
from extproc.routing.router import Router
from extproc.routing.verdict import Verdict

FORGET_AFTER_SECONDS = 3600

_encode = msgspec.msgpack.Encoder().encode
_decode_message = msgspec.msgpack.Decoder(Message).decode
_decode_events = msgspec.msgpack.Decoder(list[Event]).decode


@dataclass
class _Feed:
    """What we have heard from one other replica."""

    heard_at: float
    next_sequence: int = 0
    has_expired: bool = False
    open_requests: dict[int, OpenRequest] = field(default_factory=dict)  # by its ids
    missing_since: float | None = None  # we may lack what it knows from this time on
    is_catching_up: bool = False  # a snapshot that reaches back far enough has begun

    def fall_behind(self, since: float) -> None:
        self.missing_since = since if self.missing_since is None else min(since, self.missing_since)
        self.is_catching_up = False


class Replicator:
    """Sends the Outbox's events, and enters other replicas' into our own state."""

    def __init__(
        self, membership: Membership, outbox: Outbox, fleet: Fleet, router: Router, prober: Prober
    ) -> None:
        self._membership = membership
        self._outbox = outbox
        self._fleet = fleet
        self._router = router
        self._prober = prober
        self._clock = router.clock
        self._feeds: dict[str, _Feed] = {}  # by sender
        self._orphans: list[OpenRequest] = []  # to be closed, a few at a time
        self._losses: Counter[str] = Counter()
        self._snapshot: Iterator[list[Event]] | None = None  # the one that we are sending
        self._snapshot_at = -math.inf
        self._started_at = self._clock()
        self._oldest_peer_asked = self._started_at  # when it started

    @property
    def peers_in_step(self) -> set[str]:
        """The replicas whose requests we have heard of in full."""
        feeds = self._feeds.items()
        return {name for name, feed in feeds if not feed.has_expired and feed.missing_since is None}

    @property
    def is_in_step(self) -> bool:
        return self.peers_in_step.issuperset(self._membership.peers)

    @property
    def losses(self) -> Counter[str]:
        """How often messages were lost, by the reason."""
        return self._losses + Counter(overflow=self._outbox.overflows)

    @property
    def has_backlog(self) -> bool:
        return bool(self._orphans) or not self._outbox.is_empty

    def next_message(self) -> bytes:
        """The next message to publish. Call it soon after `on_pending`, and at least every heartbeat."""
        now = self._clock()
        self._expire_feeds(now)
        for _ in range(min(len(self._orphans), EVENTS_PER_MESSAGE)):
            self._router.load.close(self._orphans.pop(), Verdict.UNKNOWN)
        sequence, live_events = self._outbox.take(EVENTS_PER_MESSAGE)
        wants = {
            name: now - feed.missing_since
            for name, feed in self._feeds.items()
            if feed.missing_since is not None and not (feed.has_expired or feed.is_catching_up)
        }
        message = Message(
            sender=self._membership.replica,
            sequence=sequence,
            uptime=now - self._started_at,
            wants=wants,
            events=msgspec.Raw(_encode(live_events)),
            snapshot=msgspec.Raw(_encode(self._next_snapshot_part())),
        )
        return _encode(message)

    def receive(self, data: bytes) -> None:
        try:
            message = _decode_message(data)
            if message.sender == self._membership.replica:
                return
            received = _decode_events(message.events)
            feed = self._follow_feed(message)
            if feed.missing_since is not None:
                received += _decode_events(message.snapshot)
        except (msgspec.DecodeError, UnicodeDecodeError):
            self._losses["unreadable"] += 1
            return
        self._answer_snapshot_request(message)
        for event in received:
            self._apply(feed, event)
        self._router.load.announce_capacity()

    def _follow_feed(self, message: Message) -> _Feed:
        """Gives the sender's feed, marked as behind if this message shows that we have missed any."""
        now = self._clock()
        feed = self._feeds.get(message.sender)
        if feed is None:
            feed = _Feed(heard_at=self._started_at)
            self._feeds[message.sender] = feed
            # All of history is asked only of a replica older than any asked so far.
            if now - message.uptime < self._oldest_peer_asked - HEARTBEAT_SECONDS:
                self._oldest_peer_asked = now - message.uptime
                feed.fall_behind(-math.inf)
            self._outbox.on_pending(False)
        elif message.sequence != feed.next_sequence:
            self._losses["gap"] += 1
        if message.sequence != feed.next_sequence or feed.has_expired:
            feed.fall_behind(feed.heard_at - DEAD_AFTER_SECONDS)
            self._outbox.on_pending(False)
        feed.heard_at = now
        feed.next_sequence = message.sequence + 1
        feed.has_expired = False
        return feed

    def _answer_snapshot_request(self, message: Message) -> None:
        """Begins a snapshot if the sender wants ours.

        Requests are ignored for one heartbeat after beginning one. A peer that still needs it asks again.
        """
        seconds = message.wants.get(self._membership.replica)
        now = self._clock()
        if seconds is None or self._snapshot or now - self._snapshot_at <= HEARTBEAT_SECONDS:
            return
        self._snapshot_at = now
        self._snapshot = snapshot_parts(self._router, self._fleet, self._outbox, seconds + DEAD_AFTER_SECONDS)
        self._outbox.on_pending(False)

    def _next_snapshot_part(self) -> list[Event]:
        part = next(self._snapshot, []) if self._snapshot else []
        if part:
            self._outbox.on_pending(False)
        else:
            self._snapshot = None
        return part

    def _apply(self, feed: _Feed, event: Event) -> None:
        load = self._router.load
        open_requests = feed.open_requests
        match event:
            case events.RequestOpened() if event.id not in open_requests:
                open_requests[event.id] = load.open(
                    event.request(), server_of(event.endpoint_key), event.rank
                )
            case events.RequestStarted() if event.id in open_requests:
                load.first_token(open_requests[event.id])
            case events.RequestClosed() if event.id in open_requests:
                load.close(
                    open_requests.pop(event.id), event.verdict(), event.seconds_per_token, event.usage()
                )
            case events.ResponsesStored():
                for response_id, owner in event.owners.items():
                    self._router.responses.learn(response_id, owner.owner())
            case events.LoadRead() | events.ModelsRead():
                self._apply_probe(event)
            case events.SnapshotBegins() if feed.missing_since is not None:
                self._drop_requests(feed, open_requests.keys() - event.open_ids)
                feed.is_catching_up = self._clock() - event.seconds <= feed.missing_since
            case events.BlocksCached():
                load.restore_cache(server_of(event.endpoint_key), event.blocks, event.cache_tokens)
            case events.SnapshotEnds() if feed.is_catching_up:
                feed.missing_since = None
                feed.is_catching_up = False

    def _apply_probe(self, event: events.LoadRead | events.ModelsRead) -> None:
        endpoint = self._fleet.find(event.endpoint_key)
        if endpoint is None:
            return
        if isinstance(event, events.LoadRead):
            if event.is_reachable is False:
                return  # the fault may be the sender's, so our own probe, now late, must confirm it
            load = event.load.load(self._clock()) if event.load else None
            self._prober.set_load(endpoint, event.engine, load, True if load else event.is_reachable)
        elif endpoint.probed:  # each replica makes the first probe itself
            self._prober.set_models(endpoint, self._prober.cards.read_shared(event.models))

    def _expire_feeds(self, now: float) -> None:
        for name, feed in list(self._feeds.items()):
            if now - feed.heard_at > FORGET_AFTER_SECONDS:
                del self._feeds[name]
            if feed.has_expired or now - feed.heard_at <= DEAD_AFTER_SECONDS:
                continue
            feed.has_expired = True
            self._drop_requests(feed, list(feed.open_requests))
            # If its snapshot never arrived, ask another peer for the same period.
            substitute = next((other for other in self._feeds.values() if not other.has_expired), None)
            if substitute and feed.missing_since is not None:
                substitute.fall_behind(feed.missing_since)

    def _drop_requests(self, feed: _Feed, ids: Iterable[int]) -> None:
        self._orphans += map(feed.open_requests.pop, ids)
        self._outbox.on_pending(False)
