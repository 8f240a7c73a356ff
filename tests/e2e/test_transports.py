"""A stock grpcio client against each transport, in process. What is served is an echo."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from extproc.config import parse_config
from extproc.envoy.call import SERVICE
from extproc.envoy.service import ProcessorServer

STATUS = health_pb2.HealthCheckResponse

# grpcio delivers a call's last events late, and to the loop that made the call.
pytestmark = pytest.mark.asyncio(loop_scope="module")


async def echo(call):
    def answer(data):
        return ([], False) if data is None else ([data], True)

    await call.relay([], answer)
    await call.close([b"bye"])


@pytest.fixture(params=["grpcio", "nghttp2"])
def serving(request):
    @asynccontextmanager
    async def start(serve=echo, **settings):
        config = {"grpcListen": "127.0.0.1:0", "grpc": {"transport": request.param}, **settings}
        server = ProcessorServer(serve, parse_config(json.dumps(config).encode()))
        address = await server.start()
        try:
            async with grpc.aio.insecure_channel(
                address, [("grpc.max_receive_message_length", -1)]
            ) as channel:
                yield server, channel, address
        finally:
            await server.stop()

    return start


def process(channel, *messages):
    return channel.stream_stream(f"/{SERVICE}/Process")(iter(messages) if messages else None)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def test_messages_of_any_size_come_back_whole_and_in_order(serving):
    messages = [bytes([size % 251]) * size for size in (0, 1, 16_379, 16_384, 70_000, 0, 5_000_000, 2)]
    async with serving() as (_, channel, _):
        call = process(channel, *messages)
        assert [reply async for reply in call] == [*messages, b"bye"]
        assert await call.code() == grpc.StatusCode.OK


async def test_a_failed_call_ends_as_internal(serving):
    async with serving(lambda call: call.close([], failed=True)) as (_, channel, _):
        assert await process(channel, b"x").code() == grpc.StatusCode.INTERNAL


async def test_a_call_that_is_aborted_from_outside_its_task_ends_as_internal(serving):
    calls = []

    async def serve(call):
        calls.append(call)
        await echo(call)

    async with serving(serve) as (server, channel, _):
        call = process(channel)
        await call.write(b"x")
        assert await call.read() == b"x"
        await calls[0].abort()
        assert await call.code() == grpc.StatusCode.INTERNAL
        await until(lambda: server.open_streams == 0)


async def test_a_call_that_does_not_read_holds_up_its_client_and_no_other_call(serving):
    release = asyncio.Event()
    written = []

    async def serve(call):
        if await call.read() == b"wait":
            await release.wait()
        await echo(call)

    def flood():
        yield b"wait"
        for number in range(100):
            written.append(number)
            yield bytes(100_000)

    async with serving(serve) as (_, channel, _):
        waiting = channel.stream_stream(f"/{SERVICE}/Process")(flood())
        other = process(channel, b"go", *[bytes(100_000)] * 200)
        assert len([reply async for reply in other]) == 201
        assert len(written) < 60
        release.set()
        assert len([reply async for reply in waiting]) == 101


async def test_a_call_that_its_client_cancels_ends(serving):
    async with serving() as (server, channel, _):
        calls = [process(channel) for _ in range(200)]
        await until(lambda: server.open_streams == len(calls))
        for call in calls:
            call.cancel()
        await until(lambda: server.open_streams == 0)


async def test_stopping_ends_a_call_that_waits_for_something_else(serving):
    async with serving(lambda call: asyncio.Event().wait()) as (server, channel, _):
        calls = [process(channel) for _ in range(3)]
        await until(lambda: server.open_streams == len(calls))
    assert server.open_streams == 0


async def test_a_burst_of_calls_is_taken_many_at_a_time(serving):
    """Calls that wait inside the transport are in no metric, and cannot be refused."""
    async with serving() as (server, channel, _):
        calls = [process(channel) for _ in range(300)]
        counts = set()
        while server.open_streams < len(calls):
            counts.add(server.open_streams)
            time.sleep(0.001)  # a busy turn of the loop
            await asyncio.sleep(0)
        assert len(counts) < len(calls) / 2
        assert await server.measure_wait() >= 0


async def test_another_method_is_unimplemented(serving):
    async with serving() as (_, channel, _):
        assert await channel.unary_unary("/other.Service/Method")(b"").code() == grpc.StatusCode.UNIMPLEMENTED


async def test_health_is_checked_and_watched(serving):
    async with serving() as (server, channel, _):
        health = health_pb2_grpc.HealthStub(channel)
        readiness = health_pb2.HealthCheckRequest(service="readiness")
        watch = health.Watch(readiness)
        assert (await watch.read()).status == STATUS.NOT_SERVING
        await server.set_ready(True)
        assert (await watch.read()).status == (await health.Check(readiness)).status == STATUS.SERVING
        unknown = health.Check(health_pb2.HealthCheckRequest(service="other"))
        assert await unknown.code() == grpc.StatusCode.NOT_FOUND


async def test_a_port_that_is_in_use_is_named(serving):
    async with serving() as (_, _, address):
        with pytest.raises(OSError, match=f"cannot listen for gRPC on {address}"):
            async with serving(grpcListen=address):
                pass
