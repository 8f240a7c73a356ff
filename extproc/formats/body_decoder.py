"""What the decoders of streamed and of whole responses have in common."""

from abc import ABC, abstractmethod

import msgspec
from msgspec import Struct

from extproc.formats.jsonbytes import fields, set_member
from extproc.formats.output_size import OutputSize
from extproc.formats.response_parser import ResponseParser


class ResponseEdits(Struct, frozen=True):
    """Changes that undo, in the response, those made to the request."""

    alias: str = ""
    hide_usage: bool = False
    hide_running_usage: bool = False
    hide_running_timings: bool = False

    def __bool__(self) -> bool:
        return bool(self.alias or self.hide_usage or self.hide_running_usage or self.hide_running_timings)


class BodyDecoder(ABC):
    """Cuts a response's chunks into JSON documents for its parser, and applies the edits.

    Without edits it holds nothing back.
    """

    def __init__(self, parser: ResponseParser, edits: ResponseEdits, output: OutputSize) -> None:
        self.parser = parser
        self._output = output
        self.problem = ""  # why some of the reply could not be read
        self._edits = edits
        self._editing = bool(edits)
        self._alias = msgspec.json.encode(edits.alias) if edits.alias else b""

    @abstractmethod
    def feed(self, chunk: bytes) -> bytes:
        """What to send on: the very same object if nothing changes."""

    @abstractmethod
    def finish(self) -> bytes:
        """The reply has ended. Gives whatever was still held."""

    def _restore_alias(self, document: bytes) -> bytes:
        """Only where the API names the model: the same name may stand in text or in a tool's arguments."""
        key = self.parser.envelope
        if key and (inner := bytes(fields(document).get(key, b""))).startswith(b"{"):
            return set_member(document, key, set_member(inner, "model", self._alias, add=False))
        return set_member(document, "model", self._alias, add=False)
