"""A pool of listed endpoints. Envoy steers only to IP addresses, so names are resolved here."""

import asyncio
import socket
from collections.abc import Callable

import structlog

from extproc.config.upstreams import Pool
from extproc.domain.address import join_address, split_address
from extproc.fleet.endpoint import Member

RESOLVE_SECONDS = 10

log = structlog.get_logger()


async def follow_static(pool: Pool, publish: Callable[[list[Member]], None]) -> None:
    known: dict[str, list[Member]] = {}
    while True:
        for entry in pool.endpoints or ():
            try:
                known[entry] = await _resolve(entry)
            except (OSError, UnicodeError) as error:
                log.warning("cannot resolve an endpoint", pool=pool.name, endpoint=entry, error=str(error))
        publish([member for members in known.values() for member in members])
        await asyncio.sleep(RESOLVE_SECONDS)


async def _resolve(entry: str) -> list[Member]:
    host, port = split_address(entry)
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # A name with both kinds of address is one server, not two.
    preferred = [info for info in found if info[0] == socket.AF_INET] or found
    addresses = sorted({join_address(str(info[4][0]), port) for info in preferred})
    return [Member(address, address, join_address(host, port)) for address in addresses]
