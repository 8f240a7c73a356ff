"""The router and its queue on a clock that the test moves, with no I/O."""

import random
from collections import Counter

import yaml

from extproc.config import LiveConfig, parse_config
from extproc.domain.values import Outcome, Request, Usage
from extproc.fleet.endpoint import EngineLoad, Member
from extproc.fleet.probes import Prober
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.replication.interface import NO_REPLICATION
from extproc.routing.replication.outbox import Outbox
from extproc.routing.replication.replicator import Replicator
from extproc.routing.request import RoutingRequest
from extproc.routing.router import Router

REQUEST = Request(id="r", received_at=0, method="POST", path="/", operation="chat", dialect="chat", tenant="")


def text(name, size):
    """Text that shares no block with that of another name."""
    return (f"{name} ".encode() * size)[:size]


def routing_request(*parts, **fields):
    tokens = sum(map(len, parts)) // 4
    defaults = {"model": "m", "stream": True, "prompt_tokens": tokens, "body_bytes": 4 * tokens}
    return RoutingRequest(prompt=[memoryview(part) for part in parts], **defaults | fields)


def outcome(result="ok", output=0, **fields):
    fields.setdefault("status", {"client_error": 400, "server_error": 500}.get(result, 200))
    return Outcome(request=REQUEST, result=result, model="m", usage=Usage(0, output), **fields)


def where(leases):
    return Counter(lease.pick.endpoint for lease in leases)


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


class Rig:
    """Its pods are named a, b, c and so on."""

    def __init__(self, names="abc", clock=None, replication=NO_REPLICATION, **config):
        random.seed(0)
        self.clock = clock or Clock()
        self.config = LiveConfig(parse_config(yaml.safe_dump(config).encode()))
        self.fleet = Fleet()
        self.router = Router(self.config, self.fleet, self.clock, replication)
        self.admission = Admission(self.config, self.router)
        self.set_pods(names)

    def set_pods(self, names, pool="pool"):
        self.fleet.set_members(pool, [Member(name, name, name) for name in names])
        for endpoint in self.fleet.endpoints:
            endpoint.probed = True
        self.fleet.changed()

    def pods(self, names=None):
        return [self.fleet.at(name) for name in names] if names else self.fleet.endpoints

    def place(self, *parts, on=None, **fields):
        return self.router.place(routing_request(*parts, **fields), self.pods(on))

    def serve(self, *parts, on=None, **fields):
        """Places a request and lets it succeed. Gives the pick."""
        lease = self.place(*parts, on=on, **fields)
        lease.release(outcome())
        return lease.pick

    def submit(self, *parts, on=None, **fields):
        return self.admission.submit(routing_request(*parts, **fields), lambda: self.pods(on))

    def report(self, name, **load):
        endpoint = self.fleet.at(name)
        endpoint.set_load(EngineLoad(read_at=self.clock.now, **{"waiting": 0} | load))
        self.router.observe(endpoint)

    def status(self, name):
        return self.router.status(self.fleet.at(name))

    def wait(self, seconds):
        self.clock.now += seconds
        self.router.tick()
        self.admission.tick()


class Replica(Rig):
    """A rig that is one of several. It is its own Membership, and `peers` is for the test to set."""

    def __init__(self, name, names, clock, **config):
        self.replica = name
        self.peers = []
        self.outbox = Outbox(self, lambda urgent: None, clock)
        super().__init__(names, clock, self.outbox, **config)
        self.prober = Prober(self.config, self.fleet, None, self.router, self.outbox)
        self.replicator = Replicator(self, self.outbox, self.fleet, self.router, self.prober)


class Wire:
    """Carries the messages of replicas that share a clock, and loses those that the test says."""

    def __init__(self):
        self.clock, self.replicas, self.sent = Clock(), [], []
        self.is_lost = lambda sender, receiver: False

    def join(self, names="abc", **config):
        rig = Replica(f"replica-{len(self.sent)}-{len(self.replicas)}", names, self.clock, **config)
        self.replicas.append(rig)
        return rig

    def run(self, seconds=0.1):
        for _ in range(round(seconds / 0.05)):
            self.clock.now += 0.05
            for sender in self.replicas:
                sender.peers = [each.replica for each in self.replicas if each is not sender]
                self.sent.append(sender.replicator.next_message())
                for receiver in self.replicas:
                    if not self.is_lost(sender, receiver):
                        receiver.replicator.receive(self.sent[-1])
