"""The bodies by which one pod prefills a request and another decodes it."""

import json
import random
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Raw

from extproc.domain.values import Usage
from extproc.formats.apis import Api
from extproc.formats.jsonbytes import InvalidJson, fields, small_value

_HANDLE = "kv_transfer_params"
_ASK_FOR_HANDLE = (
    b'{"do_remote_decode":true,"do_remote_prefill":false,"remote_engine_id":null,"remote_block_ids":null,'
    b'"remote_host":null,"remote_port":null}'
)
_LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens")

Fields = Mapping[str, Raw | bytes]
Room = dict[str, str | int]


def asking_for_handle(found: Fields, api: Api) -> bytes:
    """For a vLLM prefiller: one token, unstreamed and unstored, with the prompt's blocks kept."""
    changes = {key: b"1" for key in _LIMIT_KEYS if key in found}
    if api.operation == "responses":
        changes |= {"max_output_tokens": b"1", "store": b"false"}
    else:
        changes["max_tokens"] = b"1"
    kept = {key: value for key, value in found.items() if key != "stream_options"}
    return _encode({**kept, **changes, "stream": b"false", _HANDLE: _ASK_FOR_HANDLE})


def read_handle(reply: bytes, api: Api) -> tuple[bytes, Usage] | None:
    """A vLLM prefiller's handle and usage. The handle stays bytes, since its members vary by version."""
    with suppress(InvalidJson):
        handle = fields(reply).get(_HANDLE)
        if isinstance(members := small_value(handle), dict) and members.get("do_remote_prefill"):
            parser = api.dialect.parser()
            parser.read(reply)
            return bytes(handle or b""), parser.usage(0, 0)
    return None


def with_handle(found: Fields, handle: bytes) -> bytes:
    return _encode({**found, _HANDLE: handle})


def new_room(host: str, port: int, rank: int | None, ranks: int) -> Room:
    """For both of SGLang's pods, which meet in a numbered room at the prefiller's bootstrap server."""
    number = random.getrandbits(62)  # each further prompt or choice takes the next number
    room: Room = {"bootstrap_host": f"[{host}]" if ":" in host else host, "bootstrap_port": port}
    if rank is not None:
        number += rank - number % ranks  # by default SGLang works out the rank from the room
        room["disagg_prefill_dp_rank"] = rank
    return room | {"bootstrap_room": number}


def with_room(found: Fields, room: Room) -> bytes:
    return _encode({**found, **{key: json.dumps(value).encode() for key, value in room.items()}})


def room_headers(room: Room) -> dict[str, str]:
    """For Messages, which has no fields for it. SGLang reads these only if told to take header overrides."""
    return {f"x-override-{key.replace('_', '-')}": str(value) for key, value in room.items()}


def _encode(found: Fields) -> bytes:
    pieces: list[bytes | memoryview] = []
    for key, value in found.items():
        pieces += (b"," if pieces else b"{", json.dumps(key).encode(), b":", memoryview(value))
    return b"".join([*pieces, b"}"])
