"""One chat completion, as a client sends it and a model server answers it, and a tenant to make it."""

import json

from testkit.tenants import signed, tenant

PROMPT_ESTIMATE = 100  # tokens, for the prompt of `chat()`
JSON = {"content-type": "application/json"}
DONE = b"data: [DONE]\n\n"

KEY = signed("acme")
LIMITS = ({"concurrent": 5}, {"requests": 100, "per": "hour"}, {"tokens": 10**6, "per": "hour"})
ALIASED = {"models": [{"name": "chat", "targets": [{"model": "llama"}]}]}
# A request under this config holds a reservation as well as a lease.
ENFORCING = {
    **ALIASED,
    "tenants": [tenant("acme", *LIMITS)],
    "prices": [{"model": "llama", "input": 1, "output": 2}],
}
ONE_AT_A_TIME = {**ENFORCING, "admission": {"maxRequestsPerEndpoint": 1}}

# As `tokens_of` and `ending_of` give them.
REPORTED = (11, 7, "reported")
OK = ("ok", 200, "")
LEFT_EARLY = ("aborted", 408, "connection_closed")

_USAGE = {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18}


def encode(value):
    return json.dumps(value, separators=(",", ":")).encode()


def chat(model="llama", **fields):
    return encode({"model": model, "messages": [{"role": "user", "content": "x" * 472}], **fields})


def streamed_chat(model="llama"):
    """It asks for usage itself, so there is nothing to add to it or to hide from its response."""
    return chat(model, stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})


def large_chat(size):
    return chat(padding=" " * (size - len(chat(padding=""))))


def completion(model="llama", text="Hello"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return encode({"id": "chatcmpl-1", "model": model, "choices": [choice], "usage": _USAGE})


def length_of(body):
    return {"content-length": str(len(body))}


def token(model="llama"):
    return _event(model, choices=[{"index": 0, "delta": {"content": "word"}, "finish_reason": None}])


def events(model="llama", usage=True):
    """Two tokens, the finish, the usage and the end."""
    finish = _event(model, choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
    counts = [_event(model, choices=[], usage=_USAGE)] if usage else []
    return [token(model), token(model), finish, *counts, DONE]


def tokens_of(outcome):
    usage = outcome.usage
    return usage and (usage.input, usage.output, usage.source)


def ending_of(outcome):
    return outcome.result, outcome.status, outcome.error_code


def error_of(client):
    """The status and the code of a JSON error."""
    assert client.headers["content-type"] == "application/json"
    assert client.ended
    return client.status, json.loads(client.body)["error"]["code"]


def stream_error_of(client):
    """The code of a stream's one error event."""
    [event] = [each for each in client.body.split(b"\n\n") if b'"error"' in each]
    return json.loads(event.removeprefix(b"data: "))["error"]["code"]


async def sent(rig, *modes):
    """A new stream whose request has been sent whole."""
    envoy = rig.open(*modes)
    await envoy.request(streamed_chat(), KEY)
    return envoy


def _event(model, **fields):
    return b"data: %s\n\n" % encode({"id": "chatcmpl-1", "model": model, **fields})
