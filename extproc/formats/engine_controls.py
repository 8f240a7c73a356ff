"""Engine controls: the fields, headers and query parameters by which a client could steer a model server.

Each changes who is served first, which weights run, what is reported as used, what the pod dials or whose
request is aborted. The table comes from the request schemas and header handling of vLLM 0.32, SGLang 1.0,
llama.cpp b9222 and later, and TensorRT-LLM 1.3. A test compares it with `docs/engine-controls.md`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Literal, NamedTuple
from urllib.parse import parse_qsl

from msgspec import Raw

from extproc.config.tuning import MAX_TOKENS_PER_CHUNK
from extproc.domain.values import Refusal
from extproc.formats.jsonbytes import (
    MAX_SMALL_VALUE_BYTES,
    InvalidJson,
    decode,
    fields,
    remove_members,
    set_member,
    small_value,
)

Action = Literal["dropped", "refused"]
Place = Literal["field", "header", "query"]


class Control(NamedTuple):
    """A row of the table. `effect` completes "It ...". A header's name may end in `*`."""

    place: Place
    names: tuple[str, ...]
    action: Action
    engines: str
    effect: str
    only_dialects: tuple[str, ...] = ()
    only_value: str = ""  # for a field whose other values are harmless
    only_above: int = 0  # for a field that is harmless as a whole number from 1 to this

    def is_harmless(self, value: Raw) -> bool:
        if self.only_above:
            number = small_value(value)
            return isinstance(number, int) and 1 <= number <= self.only_above
        return bool(self.only_value) and small_value(value) != self.only_value

    def sent_as(self, name: str, path: tuple[str, ...]) -> "SentControl":
        return SentControl(self.place, name, path, self.action, self.effect)


# fmt: off
CONTROLS = (
    # Who is served first, and where
    Control("field", ("priority",), "dropped", "vLLM, SGLang, TensorRT-LLM", "overtakes other requests"),
    Control("header", ("x-vllm-priority",), "dropped", "vLLM", "overtakes other requests"),
    Control("field", ("agent_hierarchy",), "dropped", "TensorRT-LLM", "overtakes other requests"),
    Control("header", ("x-sgl-routing-key",), "dropped", "SGLang", "overtakes other requests"),
    Control("field", ("data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"), "dropped", "SGLang",
            "chooses a worker inside the pod"),
    Control("header", ("x-data-parallel-rank",), "dropped", "vLLM, SGLang",
            "chooses a worker inside the pod"),
    Control("field", ("id_slot",), "dropped", "llama.cpp", "takes a slot that holds another's cache"),
    # Which weights and code run
    Control("field", ("lora_path",), "refused", "SGLang", "runs an adapter that `model` does not name"),
    Control("field", ("lora_request",), "refused", "TensorRT-LLM",
            "runs an adapter that `model` does not name"),
    Control("field", ("lora",), "refused", "llama.cpp, SGLang", "runs an adapter that `model` does not name"),
    Control("field", ("upscaling_model_path",), "refused", "SGLang", "loads a model"),
    Control("field", ("perf_dump_path",), "dropped", "SGLang", "writes a file on the pod"),
    Control("query", ("autoload",), "refused", "llama.cpp", "loads a model"),
    Control("field", ("custom_logit_processor",), "refused", "SGLang", "runs the client's code on the pod"),
    # What is reported as used
    Control("field", ("response_fields",), "refused", "llama.cpp", "takes the counts out of the reply"),
    Control("field", ("chat_parser", "chat_format"), "dropped", "llama.cpp",
            "turns the reply into an error that quotes the output"),
    Control("field", ("use_beam_search",), "refused", "vLLM, TensorRT-LLM",
            "generates tokens that the reply does not count"),
    Control("field", ("best_of",), "dropped", "TensorRT-LLM, older vLLM",
            "generates tokens that the reply does not count"),
    Control("field", ("n",), "dropped", "llama.cpp", "multiplies a reply that has no choices",
            only_dialects=("responses", "messages")),
    Control("field", ("n_cmpl",), "refused", "llama.cpp", "overrides `n`"),
    Control("field", ("stream_interval",), "dropped", "vLLM", "holds back a stream's running counts",
            only_above=MAX_TOKENS_PER_CHUNK),
    Control("header", ("x-conversation-id",), "dropped", "llama.cpp", "goes on generating after a hang-up"),
    Control("header", ("x-sgl-messages-stream",), "dropped", "SGLang", "changes a stream's format"),
    Control("header", ("x-body-compressed",), "dropped", "SGLang", "hides the real body from us"),
    Control("field", ("prompt_embeds", "input_embeds", "prompt_token_ids_b64"), "refused",
            "vLLM, SGLang, TensorRT-LLM", "makes a prompt of unknown size"),
    Control("field", ("chat_template", "chat_template_kwargs.chat_template"), "refused",
            "vLLM, SGLang, TensorRT-LLM", "makes a prompt of unknown size"),
    Control("field", ("padding",), "refused", "vLLM", "makes a prompt of unknown size",
            only_value="max_length"),
    Control("field", ("session_params",), "refused", "SGLang", "continues a history of unknown size"),
    # What the pod dials
    Control("field", ("kv_transfer_params", "ec_transfer_params"), "refused", "vLLM",
            "names a peer to dial, and sets the cached count"),
    Control("field", ("disaggregated_params",), "refused", "TensorRT-LLM",
            "names a peer to dial, and sets the cached count"),
    Control("field", ("bootstrap_host", "bootstrap_port", "bootstrap_room"), "refused", "SGLang",
            "names a peer to dial"),
    Control("field", ("supernode_peer",), "dropped", "SGLang", "names a peer to dial"),
    Control("header", ("x-sgl-supernode-peer",), "dropped", "SGLang", "names a peer to dial"),
    Control("header", ("x-prefiller-host-port", "x-encoder-hosts-ports", "x-kv-cache-source-host-port",
                       "x-data-parallel-host-port"), "dropped", "llm-d's proxy", "names a peer to dial"),
    # Whose request is aborted
    Control("field", ("rid", "request_id"), "dropped", "SGLang, vLLM",
            "sets the id by which requests are aborted"),
    Control("header", ("x-override-*",), "dropped", "SGLang", "sets the id, priority, worker or peer"),
)
# fmt: on

# Fields whose members an engine, or a proxy in its pod, reads as options.
CONTAINERS = frozenset(("vllm_xargs", "sampling_params", "custom_params", "extra_body"))
MAX_CONTAINER_DEPTH = 3
# How clients write an option that is not set. Dropping one is harmless, whatever its row says.
_EMPTY_VALUES = (b"null", b"false", b'""', b"[]", b"{}")


@cache
def _by_name(place: Place, dialect: str = "") -> dict[str, Control]:
    return {
        name: control
        for control in CONTROLS
        if control.place == place and (dialect in control.only_dialects or not control.only_dialects)
        for name in control.names
    }


@cache
def _watched_keys(dialect: str) -> frozenset[str]:
    return CONTAINERS.union(name.partition(".")[0] for name in _by_name("field", dialect))


_HEADERS = _by_name("header")
_HEADER_PREFIXES = tuple(name.removesuffix("*") for name in _HEADERS if name.endswith("*"))
_QUERY = _by_name("query")


class SentControl(NamedTuple):
    """A control that a request carries: its `name` in the table, and the `path` where the client put it."""

    place: Place
    name: str
    path: tuple[str, ...]
    action: Action
    effect: str

    @property
    def is_priority(self) -> bool:
        return self.path[0].endswith("priority")

    def is_among(self, names: Collection[str]) -> bool:
        return self.name in names or self.path[-1] in names

    def refusal(self) -> Refusal:
        message = f"This gateway does not take `{'.'.join(self.path)}`: it {self.effect}."
        return Refusal(400, "engine_field_not_allowed", message)


def is_control(name: str) -> bool:
    return name.startswith(_HEADER_PREFIXES) or any(name in control.names for control in CONTROLS)


def find_in_head(target: str, header_names: Iterable[str]) -> list[SentControl]:
    """In a request's query and headers, whose names are in lower case."""
    query = target.partition("?")[2]
    parameters = dict(parse_qsl(query)) if query else {}
    sent = [_QUERY[name].sent_as(name, (name,)) for name in parameters if name in _QUERY]
    for name in header_names:
        if name in _HEADERS:
            sent.append(_HEADERS[name].sent_as(name, (name,)))
        elif name.startswith(_HEADER_PREFIXES):
            pattern = next(prefix for prefix in _HEADER_PREFIXES if name.startswith(prefix)) + "*"
            sent.append(_HEADERS[pattern].sent_as(pattern, (name,)))
    return sent


def find_in_body(found: Mapping[str, Raw], dialect: str) -> tuple[SentControl, ...]:
    """`found` is the body's top-level values. Of repeated keys it has the last, as the engines do."""
    if _watched_keys(dialect).isdisjoint(found):
        return ()
    return tuple(_find_in_object(found, dialect, ()))


def drop_fields(body: bytes, paths: Collection[tuple[str, ...]]) -> bytes:
    """Takes out every occurrence of each. Raises InvalidJson if the body is too irregular to splice."""
    if not paths:
        return body
    for container in {path[0] for path in paths if len(path) > 1}:
        inner_paths = [path[1:] for path in paths if path[0] == container]
        body = set_member(body, container, drop_fields(bytes(fields(body)[container]), inner_paths))
    return remove_members(body, *(path[0] for path in paths if len(path) == 1))


def _find_in_object(found: Mapping[str, Raw], dialect: str, outer: tuple[str, ...]) -> Iterator[SentControl]:
    for key in sorted(_watched_keys(dialect).intersection(found)):
        path = (*outer, key)
        if control := _by_name("field", dialect).get(key):
            if not control.is_harmless(found[key]):
                yield _sent_field(control, key, path, found[key])
        elif len(path) <= MAX_CONTAINER_DEPTH:
            try:
                yield from _find_in_container(bytes(found[key]), dialect, path)
            except InvalidJson:
                yield SentControl("field", key, path, "refused", "is too large or irregular to check")


def _find_in_container(value: bytes, dialect: str, path: tuple[str, ...]) -> Iterator[SentControl]:
    key = path[-1]
    if value.startswith(b"{") and key in CONTAINERS:
        yield from _find_in_object(fields(value), dialect, path)
    elif value.startswith(b"{"):  # a template's arguments, which pass but for the table's dotted names
        for inner, inner_value in fields(value).items():
            if control := _by_name("field", dialect).get(name := f"{key}.{inner}"):
                yield _sent_field(control, name, (*path, inner), inner_value)
    elif value.startswith(b"[") and key in CONTAINERS:  # SGLang takes options for each prompt
        if len(value) > MAX_SMALL_VALUE_BYTES:
            raise InvalidJson
        for item in map(bytes, decode(value, list[Raw])):
            if item.startswith(b"{"):
                # A path cannot lead into a list, so what is found there cannot be dropped.
                for sent in _find_in_object(fields(item), dialect, path):
                    yield sent._replace(action="refused")


def _sent_field(control: Control, name: str, path: tuple[str, ...], value: Raw) -> SentControl:
    sent = control.sent_as(name, path)
    is_empty = len(value) <= len(b"false") and bytes(value) in _EMPTY_VALUES
    return sent._replace(action="dropped") if is_empty else sent
