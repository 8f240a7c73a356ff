"""The nghttp2 transport on lists of bytes, for what a stock client cannot be made to do."""

import asyncio
from collections import defaultdict
from unittest.mock import patch

import ngh2
import pytest

from extproc.config import parse_config
from extproc.config.tuning import MIB, Tls
from extproc.envoy.call import SERVICE
from extproc.envoy.nghttp2.connection import KEEP_ALIVE_SECONDS, STREAM_WINDOW_BYTES
from extproc.envoy.nghttp2.framing import Deframer, Status, prefix_of
from extproc.envoy.nghttp2.server import Nghttp2Server
from extproc.envoy.service import require_transport
from testkit.clock import Clock, until_idle


def framed(*messages):
    return b"".join(prefix_of(message) + message for message in messages)


class Client:
    """One end of a connection to a new server, and that server's socket."""

    def __init__(self, serve=None):
        self.session = ngh2.Connection(ngh2.Role.CLIENT, ngh2.Configuration(auto_window_update=False))
        self.server = Nghttp2Server(serve or self.echo, Tls())
        self.connection = self.server.connect()
        self.written = []
        self.events = []
        self.headers = defaultdict(dict)
        self.bodies = defaultdict(bytearray)
        self.reads_replies = True
        self.is_closed = False
        self.answered = []  # each message, with the task in which it was answered
        self.ended_calls = 0
        self.session.initiate_connection()
        self.connection.connection_made(self)

    async def echo(self, call):
        def answer(data):
            self.answered.append((data, asyncio.current_task()))
            return ([], False) if data is None else ([data], True)

        await call.close(await call.relay([], answer))
        self.ended_calls += 1

    def write(self, data):
        self.written.append(data)

    def close(self):
        self.is_closed = True
        asyncio.get_running_loop().call_soon(self.connection.connection_lost, None)

    abort = close

    def call(self, data=b"", *, end=False, content_type=b"application/grpc"):
        start = [(b":method", b"POST"), (b":scheme", b"http"), (b":authority", b"x")]
        rest = [(b":path", f"/{SERVICE}/Process".encode()), (b"content-type", content_type)]
        stream = self.session.send_request(start + rest)
        self.session.send_data(stream, data, end_stream=end)
        return stream

    async def exchange(self, piece_bytes=None):
        """Until neither side has more to say."""
        while (data := self.session.data_to_send(piece_bytes)) or self.written:
            if data:
                self.connection.data_received(data)
            await until_idle()
            while self.written:
                self.session.receive_data(self.written.pop(0))
            for event in self.session.events():
                self._note(event)

    def _note(self, event):
        self.events.append(type(event))
        if isinstance(event, ngh2.ResponseReceived | ngh2.TrailersReceived):
            self.headers[event.stream_id] |= dict(event.headers)
        elif isinstance(event, ngh2.DataReceived):
            self.bodies[event.stream_id] += event.data
            if self.reads_replies and self.session.want_read:
                self.session.acknowledge_received_data(len(event.data), event.stream_id)

    def status(self, stream):
        return int(self.headers[stream][b"grpc-status"])


@pytest.mark.parametrize("piece_bytes", [1, 2, 3, 4, 5, 6, 7, 100])
def test_messages_may_be_cut_anywhere(piece_bytes):
    messages = [b"", b"a", b"", b"twelve bytes", b""]
    data = framed(*messages)
    deframer = Deframer()
    pieces = [data[at : at + piece_bytes] for at in range(0, len(data), piece_bytes)]
    assert [message for piece in pieces for message in deframer.feed(piece)] == messages
    assert not deframer.is_inside_message


async def test_a_connection_may_be_cut_anywhere():
    client = Client()
    stream = client.call(framed(b"one", b"two"), end=True)
    await client.exchange(piece_bytes=1)
    assert (client.bodies[stream], client.status(stream)) == (framed(b"one", b"two"), Status.OK)


async def test_the_messages_of_one_read_are_answered_in_one_write_with_no_task():
    client = Client()
    streams = [client.call() for _ in range(3)]
    await client.exchange()
    for stream in streams:
        client.session.send_data(stream, framed(b"a", b"b"))
    client.connection.data_received(client.session.data_to_send())
    assert len(client.written) == 1
    assert client.answered == [(message, asyncio.current_task()) for message in (b"a", b"b") * 3]


async def test_an_error_in_answering_reaches_the_calls_task_and_spares_the_connection():
    async def serve(call):
        with pytest.raises(ZeroDivisionError):
            await call.relay([], lambda data: 1 / 0)
        await call.close([b"caught"])

    client = Client(serve)
    stream = client.call()
    await client.exchange()
    client.session.send_data(stream, framed(b"a", b"b"))
    await client.exchange()
    assert (client.bodies[stream], client.status(stream)) == (framed(b"caught"), Status.OK)


@pytest.mark.parametrize(
    ("data", "status", "word"),
    [
        (b"\x01\x00\x00\x00\x01x", Status.UNIMPLEMENTED, b"Compressed"),
        (b"\x00\xff\xff\xff\xff", Status.RESOURCE_EXHAUSTED, b"over"),
        (b"\x00\x00\x00\x00\x09short", Status.INTERNAL, b"inside a message"),
        (b"\x00\x00", Status.INTERNAL, b"inside a message"),
    ],
)
async def test_bad_framing_ends_its_call_alone_and_says_why(data, status, word):
    client = Client()
    bad = client.call(data, end=True)
    good = client.call(framed(b"a"), end=True)
    await client.exchange()
    assert (client.status(bad), client.status(good)) == (status, Status.OK)
    assert word in client.headers[bad][b"grpc-message"]


async def test_a_request_that_is_not_grpc_is_told_so():
    client = Client()
    stream = client.call(b"{}", end=True, content_type=b"application/json")
    await client.exchange()
    assert client.headers[stream][b":status"] == b"415"
    assert b"only gRPC" in client.bodies[stream]


async def test_a_connection_that_is_not_http_2_is_closed():
    client = Client()
    client.connection.data_received(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
    assert client.is_closed


async def test_a_call_that_does_not_read_holds_one_window_and_no_other_call():
    release = asyncio.Event()

    async def serve(call):
        if await call.read() == b"wait":
            await release.wait()
        await client.echo(call)

    client = Client(serve)
    flood = framed(*[b"x" * 1000] * 4000)
    waiting = client.call(framed(b"wait") + flood, end=True)
    other = client.call(framed(b"go") + flood, end=True)
    await client.exchange()
    assert client.bodies[other] == flood
    assert len(flood) - client.session.queued_body_size(waiting) <= STREAM_WINDOW_BYTES
    release.set()
    await until_idle()
    await client.exchange()
    assert client.bodies[waiting] == flood


@pytest.mark.parametrize("stalled", ["window", "socket"])
async def test_a_client_that_does_not_read_is_not_read_either(stalled):
    client = Client()
    stream = client.call()
    await client.exchange()
    if stalled == "socket":
        client.connection.pause_writing()
    client.reads_replies = False
    flood = framed(*[b"x" * 1000] * 4000)
    client.session.send_data(stream, flood, end_stream=True)
    await client.exchange()
    assert len(client.answered) < 200
    assert client.session.queued_body_size(stream) > 2 * MIB

    client.reads_replies = True
    client.session.acknowledge_received_data(len(client.bodies[stream]), stream)
    client.connection.resume_writing()
    await until_idle()
    await client.exchange()
    assert (client.bodies[stream], client.status(stream)) == (flood, Status.OK)


async def test_a_message_that_came_with_its_reset_is_still_read():
    client = Client()
    stream = client.call(framed(b"usage"))
    sent = client.session.data_to_send()
    client.session.reset_stream(stream)
    client.connection.data_received(sent + client.session.data_to_send())
    await client.exchange()
    assert [data for data, _ in client.answered] == [b"usage", None]


async def test_thousands_of_resets_are_not_taken_for_an_attack():
    client = Client()
    for _ in range(30):
        streams = [client.call(framed(b"a")) for _ in range(100)]
        await client.exchange()
        for stream in streams:
            client.session.reset_stream(stream)
    await client.exchange()
    assert (client.ended_calls, client.is_closed) == (3000, False)


@pytest.mark.parametrize("answers_pings", [True, False])
async def test_only_a_client_that_has_vanished_loses_its_calls(answers_pings):
    clock = Clock()
    with patch("time.monotonic", clock):
        client = Client()
        client.call()
        await client.exchange()
        for _ in range(4):
            await clock.advance(KEEP_ALIVE_SECONDS)
            if answers_pings:
                await client.exchange()
    assert (client.is_closed, client.ended_calls) == ((False, 0) if answers_pings else (True, 1))


async def test_handing_over_still_serves_the_calls_that_were_on_their_way():
    client = Client()
    await client.exchange()
    stream = client.call(framed(b"a"))
    on_its_way = client.session.data_to_send()
    client.server.hand_over()
    client.connection.data_received(on_its_way)
    await until_idle()
    await client.exchange()
    assert ngh2.GoAwayReceived in client.events
    client.session.send_data(stream, framed(b"b"), end_stream=True)
    await client.exchange()
    assert (client.bodies[stream], client.status(stream)) == (framed(b"a", b"b"), Status.OK)


def test_a_missing_extra_is_named():
    with (
        patch("extproc.envoy.service.find_spec", return_value=None),
        pytest.raises(OSError, match=r"\[nghttp2\]"),
    ):
        require_transport(parse_config(b"grpc: {transport: nghttp2}"))


async def backlogged(serve=None):
    """A client whose 40 calls have sent 200 messages each, which lie in the socket ahead of a new call."""
    client = Client(serve)
    streams = [client.call() for _ in range(40)]
    await client.exchange()
    backlog = b""
    for number in range(200):
        for stream in streams:
            client.session.send_data(stream, framed(b"%100d" % number))
        backlog += client.session.data_to_send()
    client.call(framed(b"new"))
    client.connection.data_received(backlog + client.session.data_to_send())
    return client, streams


@pytest.mark.parametrize("way", ["relay", "read"])
async def test_a_new_call_is_served_ahead_of_a_backlog(way):
    async def read_each(call):
        while data := await call.read():
            client.answered.append((data, None))
            await call.write([data])

    client, streams = await backlogged(read_each if way == "read" else None)
    await until_idle()
    await client.exchange()
    assert [data for data, _ in client.answered].index(b"new") < 1000
    in_order = framed(*(b"%100d" % number for number in range(200)))
    assert all(client.bodies[stream] == in_order for stream in streams)


async def test_a_backlog_shows_as_the_time_of_a_round_until_it_is_gone():
    clock = Clock()
    with patch("time.monotonic", clock):
        client, _ = await backlogged()
        assert await client.server.measure_wait() == 0
        await asyncio.sleep(0)
        with patch("time.monotonic", lambda: clock() + 3):
            assert await client.server.measure_wait() == 3
        await client.exchange()
        await until_idle()
        assert (len(client.answered), await client.server.measure_wait()) == (8001, 0)


async def test_calls_that_keep_up_leave_the_line_once_a_backlog_is_gone():
    client = Client()
    streams = [client.call() for _ in range(100)]
    await client.exchange()
    for number, stream in enumerate(streams):
        client.session.send_data(stream, framed(*[b"x" * 400] * (number % 5)))
    for turn in range(100):
        client.answered.clear()
        for stream in streams[turn % 4 :: 4]:
            client.session.send_data(stream, framed(b"token"))
        asyncio.get_running_loop().call_soon(client.connection.data_received, client.session.data_to_send())
        await asyncio.sleep(0)
    assert [task for _, task in client.answered] == [None] * 25
