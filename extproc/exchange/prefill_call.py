"""Our own HTTP call to a prefiller."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp

from extproc.domain.address import split_address
from extproc.domain.values import PrefillResult, Usage
from extproc.exchange import headers as names
from extproc.exchange.exchange import Exchange
from extproc.exchange.forwarding import Forward
from extproc.exchange.prefill import RemotePrefill
from extproc.exchange.rewriting import HeaderChanges
from extproc.formats import handoff
from extproc.formats.jsonbytes import fields
from extproc.routing.verdict import Verdict

MAX_REPLY_BYTES = 16 * 1024 * 1024

_CONNECTING = aiohttp.ClientTimeout(sock_connect=1)
_DECODERS_OWN_HEADERS = (":path", names.DESTINATION, names.POOL, names.RANK)
_VERDICTS_BY_STATUS = {429: Verdict.BUSY, 503: Verdict.UNAVAILABLE}


class _PrefillFailed(Exception):
    def __init__(self, cause: str, verdict: Verdict, result: PrefillResult = "failed") -> None:
        super().__init__(cause)
        self.verdict = verdict
        self.result = result


class PrefillCall:
    """One request's call. It ends the prefill, well or badly, and gives what the decoder is to get."""

    def __init__(
        self,
        http: aiohttp.ClientSession,
        exchange: Exchange,
        headers: HeaderChanges,
        prefill: RemotePrefill,
        log_failure: Callable[[str, str], None],
    ) -> None:
        """`headers` are the decoder's. `log_failure` takes an address and a cause."""
        self._http = http
        self._exchange = exchange
        self._headers = headers
        self._prefill = prefill
        self._prefiller = prefill.lease.endpoint
        self._log_failure = log_failure

    async def fetch_handle(self, body: bytes, max_seconds: float, lease_seconds: float) -> Forward | None:
        """For vLLM. None if the prefiller gave no handle in time."""
        found = fields(body)
        try:
            handle, usage = await self._ask_for_handle(found, max_seconds)
        except _PrefillFailed as failure:
            self._fail(failure)
            return None
        self._prefill.use_handle(usage, lease_seconds)
        return Forward(self._headers, handoff.with_handle(found, handle))

    async def open_room(self, body: bytes, bootstrap_port: int) -> Forward | None:
        """For SGLang. It waits only until the call has connected, and gives None if that fails.

        A decoder would wait minutes for a prefiller that never got the request.
        """
        prefill = self._prefill
        host = split_address(self._prefiller.address)[0]
        room = handoff.new_room(host, bootstrap_port, prefill.lease.pick.rank, len(self._prefiller.ranks))
        if self._exchange.api.dialect.name == "messages":
            self._headers = self._headers.also_setting(handoff.room_headers(room))
        else:
            body = handoff.with_room(fields(body), room)
        connected = asyncio.Event()
        prefill.call = asyncio.create_task(self._drop_reply(_announcing(body, connected), len(body)))
        prefill.call.add_done_callback(lambda _: connected.set())
        await connected.wait()
        return None if prefill.has_failed else Forward(self._headers, body)

    async def _ask_for_handle(self, found: handoff.Fields, seconds: float) -> tuple[bytes, Usage]:
        exchange = self._exchange
        give_up_at = exchange.clock() + seconds
        too_late = _PrefillFailed(f"no reply in {seconds:.0f} s", Verdict.TIMED_OUT, "timed_out")
        body = handoff.asking_for_handle(found, exchange.api)
        reply = bytearray()
        try:
            async with asyncio.timeout(seconds), self._post(body, len(body)) as chunks:
                async for chunk in chunks:
                    reply += chunk
                    if len(reply) > MAX_REPLY_BYTES:
                        raise _PrefillFailed("the reply is too large", Verdict.UNKNOWN)
        except TimeoutError:
            raise too_late from None
        if exchange.clock() > give_up_at:  # we were held up ourselves, and the reply beat the timer
            raise too_late
        read = handoff.read_handle(bytes(reply), exchange.api)
        if read is None:
            raise _PrefillFailed("its reply has no kv_transfer_params", Verdict.FAILED, "no_handle")
        return read

    async def _drop_reply(self, body: AsyncIterator[bytes], length: int) -> None:
        try:
            async with self._post(body, length) as chunks:
                async for _ in chunks:
                    pass
        except _PrefillFailed as failure:
            self._fail(failure)
        else:
            self._prefill.end("ok", Verdict.SUCCEEDED)

    @asynccontextmanager
    async def _post(
        self, body: bytes | AsyncIterator[bytes], length: int
    ) -> AsyncIterator[AsyncIterator[bytes]]:
        """Gives a good reply's chunks. The prefiller gets the decoder's path, credentials and priority."""
        exchange = self._exchange
        setting = self._headers.setting
        headers = {"content-type": "application/json", names.REQUEST_ID: exchange.request.id}
        if exchange.head.authorization:
            headers["authorization"] = exchange.head.authorization
        headers |= {name: value for name, value in setting.items() if name not in _DECODERS_OWN_HEADERS}
        headers["content-length"] = str(length)
        if (rank := self._prefill.lease.pick.rank) is not None:
            headers[names.RANK] = str(rank)
        self._prefiller.progress.note_sent(exchange.clock())
        url = f"http://{self._prefiller.address}{setting.get(':path', exchange.head.path)}"
        try:
            async with self._http.post(
                url, data=body, headers=headers, timeout=_CONNECTING, allow_redirects=False
            ) as response:
                _check_status(response)
                yield response.content.iter_any()
        except aiohttp.ClientError as error:
            raise _PrefillFailed(type(error).__name__, Verdict.BROKE) from None

    def _fail(self, failure: _PrefillFailed) -> None:
        self._prefill.end(failure.result, failure.verdict)
        self._log_failure(self._prefiller.address, str(failure))


async def _announcing(body: bytes, connected: asyncio.Event) -> AsyncIterator[bytes]:
    connected.set()
    yield body


def _check_status(response: aiohttp.ClientResponse) -> None:
    status = response.status
    if status != 200:
        verdict = _VERDICTS_BY_STATUS.get(status, Verdict.FAILED if status >= 500 else Verdict.REFUSED)
        is_clients_fault = status in (400, 413, 422)
        raise _PrefillFailed(f"it answered {status}", verdict, "refused" if is_clients_fault else "failed")
