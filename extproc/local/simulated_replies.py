"""The bodies that a simulated model server sends, shaped like vLLM's."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from extproc.formats.sse import encode_event

Json = dict[str, Any]

_WORDS = (
    "This",
    "reply",
    "comes",
    "from",
    "a",
    "simulated",
    "model",
    "server,",
    "not",
    "from",
    "a",
    "model.",
)


@dataclass
class Generation:
    dialect: str
    model: str
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    wants_usage: bool = False
    wants_running_usage: bool = False
    id: str = field(default_factory=lambda: "simulated-" + os.urandom(8).hex())

    def words(self) -> list[str]:
        return [" " * bool(index) + _WORDS[index % len(_WORDS)] for index in range(self.output_tokens)]

    def whole(self) -> Json:
        text = "".join(self.words())
        if self.dialect == "responses":
            return self._response("completed", [self._output_item(text)])
        if self.dialect == "messages":
            return self._message([{"type": "text", "text": text}], "end_turn", self.output_tokens)
        content = (
            {"message": {"role": "assistant", "content": text}} if self.dialect == "chat" else {"text": text}
        )
        return self._completion("chat.completion", content, "stop") | {
            "usage": self._usage(self.output_tokens)
        }

    def opening(self) -> bytes:
        if self.dialect == "responses":
            item = self._output_item("") | {"status": "in_progress", "content": []}
            return (
                _named("response.created", response=self._response("in_progress", []))
                + _named("response.output_item.added", output_index=0, item=item)
                + _named("response.content_part.added", **self._place(), part=_output_text(""))
            )
        if self.dialect == "messages":
            start = _named("message_start", message=self._message([], None, 0))
            return start + _named("content_block_start", index=0, content_block={"type": "text", "text": ""})
        return self._chunk({"role": "assistant", "content": ""}, None, 0) if self.dialect == "chat" else b""

    def tokens(self) -> Iterator[bytes]:
        for count, word in enumerate(self.words(), 1):
            if self.dialect == "responses":
                yield _named("response.output_text.delta", **self._place(), delta=word, logprobs=[])
            elif self.dialect == "messages":
                yield _named("content_block_delta", index=0, delta={"type": "text_delta", "text": word})
            else:
                yield self._chunk({"content": word}, None, count)

    def closing(self) -> bytes:
        if self.dialect == "responses":
            return _named("response.completed", response=self.whole())
        if self.dialect == "messages":
            delta, usage = {"stop_reason": "end_turn"}, {"output_tokens": self.output_tokens}
            stop = _named("content_block_stop", index=0) + _named("message_delta", delta=delta, usage=usage)
            return stop + _named("message_stop")
        events = self._chunk({}, "stop", self.output_tokens)
        if self.wants_usage:
            total = self._completion("chat.completion.chunk", {}, None)
            events += _event(total | {"choices": [], "usage": self._usage(self.output_tokens)})
        return events + encode_event(b"[DONE]")

    def _chunk(self, delta: Json, finish_reason: str | None, generated: int) -> bytes:
        content = {"delta": delta} if self.dialect == "chat" else {"text": delta.get("content", "")}
        chunk = self._completion("chat.completion.chunk", content, finish_reason)
        if self.wants_usage and self.wants_running_usage:
            chunk["usage"] = self._usage(generated)
        return _event(chunk)

    def _completion(self, chat_object: str, content: Json, finish_reason: str | None) -> Json:
        return {
            "id": self.id,
            "object": chat_object if self.dialect == "chat" else "text_completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}],
        }

    def _usage(self, generated: int) -> Json:
        return {
            "prompt_tokens": self.input_tokens,
            "total_tokens": self.input_tokens + generated,
            "completion_tokens": generated,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def _response(self, status: str, output: list[Json]) -> Json:
        usage = {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.input_tokens + self.output_tokens,
        }
        identity = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": self.model}
        tools = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return {**identity, **tools, "status": status, "output": output, "usage": usage if output else None}

    def _output_item(self, text: str) -> Json:
        identity = {"id": f"msg-{self.id}", "type": "message", "role": "assistant"}
        return {**identity, "status": "completed", "content": [_output_text(text)]}

    def _place(self) -> Json:
        return {"item_id": f"msg-{self.id}", "output_index": 0, "content_index": 0}

    def _message(self, content: list[Json], stop_reason: str | None, generated: int) -> Json:
        usage = {
            "input_tokens": self.input_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "output_tokens": generated,
        }
        identity = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return {**identity, "content": content, "stop_reason": stop_reason, "usage": usage}


def scores(operation: str, model: str, input_tokens: int) -> Json:
    if operation == "rerank":
        results = [{"index": 0, "relevance_score": 0.5}]
        return {"model": model, "usage": {"total_tokens": input_tokens}, "results": results}
    data = [{"index": 0, "object": "embedding", "embedding": [0.0, 0.6, 0.8]}]
    usage = {"prompt_tokens": input_tokens, "total_tokens": input_tokens}
    return {"object": "list", "model": model, "data": data, "usage": usage}


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _event(data: Json) -> bytes:
    return encode_event(msgspec.json.encode(data))


def _named(name: str, /, **fields: Any) -> bytes:
    return encode_event(msgspec.json.encode({"type": name, **fields}), name)
