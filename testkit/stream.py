"""The request path in process, on a clock that the test sets.

Tests of it see Envoy's messages, the replies, outcomes and this rig. Only this file knows how the product is
put together.
"""

import asyncio
import json
import math
import random
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple
from unittest.mock import patch

import aiohttp
from structlog.testing import capture_logs

from extproc.app.overload import LAG_SAMPLE_SECONDS
from extproc.batch.sending import AdmittedLine, Sender
from extproc.batch.throttle import BatchThrottle
from extproc.config import LiveConfig
from extproc.config.loading import parse_config
from extproc.domain.batches import Batch, Line
from extproc.envoy.body_budget import BodyBudget
from extproc.envoy.stream import serve_stream
from extproc.exchange.billing import Billing
from extproc.exchange.dispatch import Dispatcher
from extproc.exchange.forwarding import Forwarder
from extproc.exchange.limit_guard import LimitGuard
from extproc.exchange.outcomes import OutcomeBus
from extproc.exchange.overload import OverloadGuard
from extproc.exchange.overtime import UNSEEN_SECONDS, OvertimeWatch
from extproc.exchange.pipeline import RequestPipeline
from extproc.exchange.resolver import Resolver
from extproc.exchange.settler import Settler
from extproc.exchange.splitter import Splitter
from extproc.fleet.catalog import Catalog
from extproc.fleet.endpoint import EngineLoad, Member, RankLoad
from extproc.fleet.registry import Fleet
from extproc.routing.admission import Admission
from extproc.routing.pool_demand import PoolDemand
from extproc.routing.provider_health import ProviderHealth
from extproc.routing.router import Router
from extproc.routing.splitting import SplitPlanner
from extproc.routing.waking import PoolWaker
from extproc.telemetry import Faults
from extproc.tenants.directory import TenantDirectory
from extproc.usage.labels import Labels
from extproc.usage.ledger import LedgerEntryBuilder
from extproc.usage.limits import Limiter
from extproc.usage.limits.counters import WindowCounters
from testkit.clock import Clock, until_idle
from testkit.simulated_envoy import SimulatedEnvoy

# Addresses set aside for documentation. Nothing is ever sent to them.
POD = "192.0.2.1:8000"
OTHER_POD = "192.0.2.2:8000"

_TICK_SECONDS = 0.025
_UNIX_TIME = 1_800_000_000  # the start of an hour, so that no test meets the end of a limit's window
_FAULT_SITES = {
    "identify": "extproc.tenants.directory.TenantDirectory.identify",
    "parse": "extproc.exchange.reading.read_request",
    "reserve": "extproc.usage.limits.Limiter.reserve",
    "pick": "extproc.routing.router.Router.place",
    "rewrite": "extproc.exchange.forwarding.rewrite_body",
    "read response": "extproc.exchange.response_tracker.ResponseTracker.feed",
    "price": "extproc.exchange.billing.cost_of",
    "ledger": "extproc.usage.ledger.LedgerEntryBuilder.entry",
}


class LineAttempt(NamedTuple):
    """One try at a batch line. With no verdict it got no fair try, and has no output."""

    verdict: str | None
    output: dict | None  # its line of the output or error file
    counts: tuple | None  # what the ledger is to add for it
    retryable: bool
    retry_after: float
    endpoint: str


@asynccontextmanager
async def running(config=None, pods=None, *, shared_limits=False, engine="vllm"):
    """`config` is the file's content, and `pods` gives each address's models. They make up one pool.

    With `shared_limits`, each reservation waits for `answer_claims`, as it would for Valkey. At the end every
    stream is hung up. Then nothing may be held, and no fault may have been counted unless one was injected.
    """
    clock = Clock()
    started = clock()
    async with AsyncExitStack() as stack:
        stack.enter_context(patch("time.monotonic", clock))
        stack.enter_context(patch("time.time", lambda: _UNIX_TIME + clock() - started))
        stack.enter_context(patch("extproc.formats.text_features.urandom", random.Random(0).randbytes))
        stack.enter_context(capture_logs())  # rendering a traceback takes most of a second
        stack.callback(random.setstate, random.getstate())
        random.seed(0)
        http = await stack.enter_async_context(aiohttp.ClientSession(auto_decompress=False))
        pods = {POD: ["llama"]} if pods is None else pods
        rig = Rig(config or {}, pods, clock, http, _SlowReplicas() if shared_limits else None, engine)
        stack.push_async_callback(rig.close)
        rig.start()
        yield rig
        await rig.check_clean_end()


class Rig:
    def __init__(self, config, pods, clock, http, replicas, engine):
        self._engine = engine
        self._clock = clock
        self._replicas = replicas
        self._pool = {"name": "pool", "endpoints": list(pods)}
        self._config = LiveConfig(self._parse(config))
        self._fleet = Fleet()
        tenants = TenantDirectory(self._config)
        self._counters = WindowCounters(tenants, lambda: _UNIX_TIME)
        self._outcomes = []
        self._entries = []
        self._arrivals = []
        self._streams = []
        self._tasks = []
        self.is_batch_cancelled = False  # by its tenant, as a line's task will find when it is cancelled
        self.tokenizer = lambda text: 0  # the pods' /tokenize. This one bears out every estimate
        self.media_tokenizer = lambda chat: 0
        self.template_tokenizer = lambda chat: 0  # for a chat that has no media
        self.counted = []  # the path and body of each of those calls
        self._steps = Counter()
        self._has_injected_fault = False

        catalog = Catalog(self._config, self._fleet, clock)
        router = Router(self._config, self._fleet, clock)
        admission = Admission(self._config, router)
        limiter = Limiter(self._config, self._counters, lambda *breach: None, replicas)
        faults = Faults()
        bus = OutcomeBus(faults)
        builder = LedgerEntryBuilder(tenants, catalog, Labels(self._config, catalog, tenants))
        self._budget = BodyBudget(self._config)
        waker = PoolWaker(self._config, self._fleet, router)
        dispatcher = Dispatcher(
            fleet=self._fleet,
            catalog=catalog,
            resolver=Resolver(self._config, self._fleet, catalog, router.responses),
            router=router,
            admission=admission,
            waker=waker,
            demand=PoolDemand(self._config, waker, clock),
            providers=ProviderHealth(clock),
        )
        overload = OverloadGuard(self._config, clock)
        billing = Billing(self._config, catalog, self._count_tokens)
        self._pipeline = RequestPipeline(
            config=self._config,
            clock=clock,
            tenants=tenants,
            catalog=catalog,
            overload=overload,
            billing=billing,
            limits=LimitGuard(limiter, billing, clock, faults),
            dispatcher=dispatcher,
            forwarder=Forwarder(catalog, overload),
            splitter=Splitter(SplitPlanner(self._config, self._fleet, router), http),
            settler=Settler(billing, OvertimeWatch(router), bus, faults),
            outcomes=bus,
            faults=faults,
        )
        self._throttle = BatchThrottle(self._config, catalog, router, admission)
        self._sender = Sender(self._pipeline, http, self._throttle, builder)
        bus.subscribe_to_arrivals(self._throttle.note_arrival)
        bus.subscribe_to_arrivals(lambda request, body: self._arrivals.append(request))
        bus.subscribe(lambda outcome: self._entries.append(builder.entry(outcome)))
        bus.subscribe(self._outcomes.append)
        self.set_pods(pods)

    def start(self):
        self._spawn(_every(_TICK_SECONDS, self._pipeline.dispatcher.admission.tick))
        self._spawn(_every(1, self._pipeline.dispatcher.router.tick))
        self._spawn(self._throttle.run())

    async def close(self):
        for stream in self._streams:
            stream.leave("cancelled")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await until_idle()

    def open(self, *modes, **options):
        """A new stream. The arguments are SimulatedEnvoy's."""
        self._streams.append(SimulatedEnvoy(self._serve, *modes, **options))
        return self._streams[-1]

    def run_line(self, body, *, tenant="default", path="/v1/chat/completions", avoid=""):
        """A task that makes one try at a batch line, and gives a LineAttempt."""
        batch = Batch(
            id="batch_1",
            tenant=tenant,
            key_name="",
            endpoint=path,
            input_file_id="",
            input_size=0,
            created_at=0,
        )
        return self._spawn(self._try_line(batch, Line(1, "pending", b"", b'"line-1"', body), avoid))

    async def advance(self, seconds):
        await self._clock.advance(seconds)
        await self._catch_up()

    def reload(self, config):
        self._config.replace(self._parse(config))

    def set_pods(self, pods, pool="pool", context=None, roles=None):
        """`context` gives each address's max_model_len, and `roles` the role of any that is no decoder."""
        roles = dict.fromkeys(pods, "decode") | (roles or {})
        self._fleet.set_members(pool, [Member(each, each, each, role=roles[each]) for each in pods])
        for endpoint in self._fleet.pools[pool].values():
            card = {"max_model_len": context[endpoint.address]} if context else {}
            endpoint.models = {model: {"id": model, **card} for model in pods[endpoint.address]}
            endpoint.engine = self._engine
            endpoint.probed = True
        self._fleet.changed()

    def set_cards(self, address, *cards):
        self._fleet.at(address).models = {card["id"]: card for card in cards}
        self._fleet.changed()

    def set_ranks(self, address, count):
        """As a probe would, finds that a pod has so many idle data-parallel ranks."""
        load = EngineLoad(read_at=self._clock(), waiting=0, ranks=count * (RankLoad(0),))
        self._fleet.at(address).set_load(load)
        self._fleet.changed()

    def read_queue(self, address, waiting, running):
        """As a probe would, reads how many requests a pod has in its own queue and at work."""
        self._fleet.at(address).set_load(EngineLoad(read_at=self._clock(), waiting=waiting, running=running))

    def set_cache_tokens(self, address, tokens):
        """As a probe would, reads the size of an idle pod's cache."""
        endpoint = self._fleet.at(address)
        endpoint.set_load(EngineLoad(read_at=self._clock(), waiting=0, cache_tokens=tokens))
        self._pipeline.dispatcher.router.observe(endpoint)

    def read_load(self, address, **load):
        """As a probe would, reads a pod's metrics. With nothing given, it finds that they are off."""
        endpoint = self._fleet.at(address)
        endpoint.is_reachable = True
        endpoint.set_load(EngineLoad(read_at=self._clock(), **{"waiting": 0} | load) if load else None)
        self._pipeline.dispatcher.router.observe(endpoint)

    def find_unreachable(self, address):
        """As a probe would."""
        self._fleet.at(address).is_reachable = False

    def read_steps(self, address, more_steps, is_step_a_token):
        """As a probe would, reads the count of steps of a pod that has taken so many more."""
        self._steps[address] += more_steps
        self._fleet.at(address).progress.note_reading(
            self._clock(), self._steps[address], None, is_step_a_token
        )

    def is_probed_often(self, address):
        return bool(self._pipeline.dispatcher.router.busy_among([self._fleet.at(address)]))

    def run_late(self, seconds, *, lag, cores=0.1):
        """Reports that for so long every timer fired `lag` late, while the process used so many cores."""
        elapsed = lag + LAG_SAMPLE_SECONDS
        for _ in range(math.ceil(seconds / elapsed)):
            self._pipeline.overload.note_sample(lag, elapsed, cores * elapsed)

    async def answer_claims(self):
        self._replicas.answer()
        await self._catch_up()

    def fault_in(self, step):
        """A context in which one step of the product raises, as a bug of ours would."""
        self._has_injected_fault = True
        return patch(_FAULT_SITES[step], side_effect=RuntimeError(f"a fault injected in {step}"))

    @property
    def faults(self):
        """How many of its own faults the product has counted."""
        self._pipeline.outcomes.flush()
        return self._pipeline.faults.internal.total()

    @property
    def outcomes(self):
        self._pipeline.outcomes.flush()
        return list(self._outcomes)

    @property
    def ledger(self):
        """The counts that the ledger would add for the outcomes so far."""
        self._pipeline.outcomes.flush()
        return [counts for _, counts in filter(None, self._entries)]

    @property
    def charged(self):
        """What has been settled against limits, by kind: requests, tokens or spend."""
        return {each.name.partition(":")[0]: each.local_total for each in self._counters if each.local_total}

    @property
    def leases(self):
        """Open requests by address."""
        return {
            endpoint.address: count
            for endpoint, count in self._pipeline.dispatcher.router.inflight().items()
            if count
        }

    @property
    def demand(self):
        return self._pipeline.dispatcher.demand.by_pool()

    @property
    def held(self):
        """Whatever requests hold now. What is zero is left out."""
        pipeline = self._pipeline
        counts = {
            "open": pipeline.outcomes.open_requests,
            "leases": sum(self.leases.values()),
            "load": sum(
                pipeline.dispatcher.router.status(endpoint).requests for endpoint in self._fleet.endpoints
            ),
            "queued": pipeline.dispatcher.admission.queued,
            "queued_bytes": pipeline.dispatcher.admission.queued_bytes,
            "reserved": sum(abs(counter.held) for counter in self._counters),
            "running": sum(abs(counter.running) for counter in self._counters if not counter.held),
            "doubted": sum(abs(counter.doubted) for counter in self._counters if not counter.held),
            "buffered_bytes": self._budget.reserved_bytes,
            "lines": self._throttle.lines,
        }
        return {name: count for name, count in counts.items() if count}

    def only_outcome(self):
        """Checks that there is exactly one, and that nothing is held."""
        assert self.held == {}
        assert len(self.outcomes) == 1
        return self.outcomes[0]

    async def check_clean_end(self):
        for stream in self._streams:
            await stream.hang_up()
        if self._engine == "llama.cpp":  # which may go on with them
            await self.advance(UNSEEN_SECONDS + 1)
        assert self.held == {}
        settled = sorted(outcome.request.id for outcome in self.outcomes)
        assert settled == sorted({request.id for request in self._arrivals})
        assert len(settled) == len(self._arrivals)
        assert self._has_injected_fault or not self.faults

    async def _serve(self, call):
        await serve_stream(call, self._pipeline, self._budget)

    async def _count_tokens(self, endpoint, path, body):
        self.counted.append((path, body))
        if "messages" in body:
            has_media = isinstance(body["messages"][-1]["content"], list)
            return self.media_tokenizer(body) if has_media else self.template_tokenizer(body)
        return self.tokenizer(body.get("prompt") or body["content"])

    def _parse(self, config):
        return parse_config(json.dumps({"pools": [self._pool], **config}).encode())

    def _spawn(self, job):
        self._tasks.append(asyncio.create_task(job))
        return self._tasks[-1]

    async def _catch_up(self):
        for stream in self._streams:
            await stream.catch_up()

    async def _try_line(self, batch, line, avoid):
        attempt = await self._sender.place(batch, line, avoid)
        if isinstance(attempt, AdmittedLine):
            attempt = await self._sender.send(line, attempt, lambda: self.is_batch_cancelled)
        result = attempt.result
        return LineAttempt(
            verdict=result and result.verdict,
            output=result and json.loads(result.data),
            counts=result and result.entry and result.entry[1],
            retryable=attempt.retryable,
            retry_after=attempt.retry_after,
            endpoint=attempt.endpoint,
        )


async def _every(seconds, action):
    while True:
        await asyncio.sleep(seconds)
        action()


class _SlowReplicas:
    """Shared counters that answer only when told to."""

    replicas = 1

    def __init__(self):
        self._waiting = []

    def charge(self, charges, decide):
        self._waiting.append(decide)

    def publish(self, counters):
        pass

    def answer(self):
        while self._waiting:
            self._waiting.pop(0)(None)
