"""The sidecar with a real Envoy in front of it."""

import asyncio
import socket
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from pathlib import Path

from extproc.app.process import StopSignals
from extproc.app.sidecar import POLL_SECONDS, Sidecar, running_sidecar
from extproc.config import ConfigError, LiveConfig
from extproc.domain.address import join_address, split_address
from extproc.fleet.endpoint import Endpoint
from extproc.local import bootstrap
from extproc.local.envoy import LocalEnvoy, find_envoy
from extproc.local.replicas import Replica
from extproc.telemetry import LogWriter

# For the last bytes to leave Envoy after their streams with us have closed.
FLUSH_SECONDS = 5

# Takes the gateway's address and the admin address, once both serve. Gives True to stop there.
WhenReady = Callable[[str, str], Awaitable[bool]]


async def up(config: LiveConfig, logs: LogWriter, when_ready: WhenReady) -> None:
    """Runs the replicas and Envoy until a signal comes or Envoy exits, and then drains them."""
    if not (config.current.pools or config.current.providers):
        raise ConfigError("no model servers: give --endpoint HOST:PORT, or a --config file with `pools`")
    if config.current.replicas > 1 and not config.current.valkey:
        raise ConfigError("several replicas share their state through Valkey: give --valkey URL")
    find_envoy()
    listen = _claim(config.current.listen)
    signals = StopSignals()
    async with AsyncExitStack() as stack:
        envoy = LocalEnvoy(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="extproc-"))))
        sidecar = await stack.enter_async_context(running_sidecar(config, logs))
        replicas = [Replica(config) for _ in range(config.current.replicas - 1)]
        for replica in replicas:
            stack.push_async_callback(replica.stop)
            sidecar.context.lifecycle.spawn(replica.supervise)
        _keep_in_step(envoy, sidecar, replicas, listen)
        process = envoy.start(bootstrap.heap_limit(config.current))
        stack.push_async_callback(process.stop, patience=2)

        async def serve() -> None:
            while not await _is_in_step(envoy, sidecar):
                if await envoy.has_refused_listener():
                    raise OSError(
                        f"Envoy cannot listen on {listen}: the port was taken, or it refused its settings"
                    )
                await asyncio.sleep(POLL_SECONDS)
            await sidecar.become_ready()
            if not await when_ready(listen, sidecar.admin_address):
                await asyncio.Event().wait()

        async def fail_if_envoy_exits() -> None:
            raise OSError(f"Envoy exited with status {await process.exited()}")

        async def drain() -> None:
            await envoy.admin("POST", "/drain_listeners")
            await sidecar.drain()
            await _wait_for_requests(
                envoy, config.current.drain.timeout_seconds if replicas else FLUSH_SECONDS
            )

        await signals.unless_stopped(serve(), fail_if_envoy_exits())
        await signals.unless_stopped(drain())


def _claim(address: str) -> str:
    """Checks the address before Envoy does, for a plain error, and chooses the port if it is 0."""
    host, port = split_address(address)
    try:
        with socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        ) as probe:
            return join_address(*probe.getsockname()[:2])
    except OSError as error:
        raise OSError(f"cannot listen on {address}: {error.strerror}") from None


def _keep_in_step(envoy: LocalEnvoy, sidecar: Sidecar, replicas: list[Replica], listen: str) -> None:
    """Writes Envoy's configuration now, and again whenever the config or the endpoints change."""
    config = sidecar.context.config
    fleet = sidecar.context.fleet
    everyone: list[Sidecar | Replica] = [sidecar, *replicas]
    grpc = [each.grpc_address for each in everyone]
    api = [each.api_address for each in everyone]
    grpc_tls = config.current.tls.enabled  # as the sidecar started, whatever a reload says

    def configure() -> None:
        current = config.current
        pools = {
            pool.name: sorted(_decoders(fleet.pools.get(pool.name, {}).values())) for pool in current.pools
        }
        envoy.configure(
            bootstrap.listener(current, listen, envoy.directory),
            bootstrap.route_table(current),
            bootstrap.clusters(current, pools, grpc, api, grpc_tls),
        )

    configure()
    fleet.subscribe(configure)
    config.subscribe(configure)


async def _is_in_step(envoy: LocalEnvoy, sidecar: Sidecar) -> bool:
    """Whether Envoy serves, and knows every endpoint that a synced discovery has found."""
    if sidecar.context.lifecycle.why_unready() or not await envoy.is_serving():
        return False
    known = await envoy.admin("GET", "/clusters")
    return all(f"::{address}::" in known for address in _decoders(sidecar.context.fleet.endpoints))


def _decoders(endpoints: Iterable[Endpoint]) -> set[str]:
    """Envoy is told of no prefiller, so that not even a retry gives one a whole request."""
    return {endpoint.address for endpoint in endpoints if endpoint.role != "prefill"}


async def _wait_for_requests(envoy: LocalEnvoy, seconds: float) -> None:
    """Waits until Envoy has no open request, for `seconds` at most."""
    for _ in range(int(seconds / POLL_SECONDS)):
        active = await envoy.admin("GET", "/stats?filter=^http.gateway.downstream_rq_active")
        if not active or active.split()[-1] == "0":
            return
        await asyncio.sleep(POLL_SECONDS)
