"""The one table from method and path to an API. Content type plays no part: servers ignore it too."""

import posixpath
import re
from functools import cached_property
from typing import Literal
from urllib.parse import unquote

from msgspec import Struct

from extproc.formats.dialect import Dialect
from extproc.formats.dialects.chat import CHAT, COMPLETIONS, PLAIN
from extproc.formats.dialects.messages import MESSAGES
from extproc.formats.dialects.responses import RESPONSES
from extproc.formats.dialects.transcripts import TRANSCRIPTS

Kind = Literal[
    "inference",  # runs a model, and is billed whether or not its server reports usage
    "unmetered",  # runs a model whose servers report no usage, and whose output we cannot measure
    "count_tokens",  # runs only a tokenizer
    "stored_response",
    "models",
    "health",
    "unknown",
]


class Api(Struct, frozen=True, dict=True):
    """What the gateway does with the requests of one route."""

    operation: str  # its name in metrics and the ledger
    dialect: Dialect
    kind: Kind = "inference"
    provider_api: str | None = None  # its name in a provider's `apis`, if a provider can serve it
    takes_forms: bool = False  # its body may be multipart
    # Its clients often name a model that the server ignores, such as `whisper-1`. So where unknown routes are
    # open, a request for a model that nobody lists goes on as theirs do, and so does an unreadable one.
    is_lenient: bool = False

    @cached_property
    def names_model(self) -> bool:
        """Whether its body's `model` says where it goes, and may be an alias."""
        return self.kind in ("inference", "unmetered", "count_tokens")

    @cached_property
    def runs_model(self) -> bool:
        return self.kind in ("inference", "unmetered")

    @cached_property
    def generates_text(self) -> bool:
        return self.kind == "inference" and self.dialect.generates_text

    @cached_property
    def counts_as_request(self) -> bool:
        """Against a limit on requests. Agents count tokens before most of their turns."""
        return self.kind != "count_tokens"

    @cached_property
    def may_go_uncounted(self) -> bool:
        """Whether it is billed only if its reply happens to have usage."""
        return self.kind in ("unmetered", "unknown")

    @cached_property
    def billed(self) -> bool:
        return self.kind == "inference" or self.may_go_uncounted


UNKNOWN = Api("other", PLAIN, "unknown")
_RERANK = Api("rerank", PLAIN, provider_api="rerank")
_SCORE = Api("score", PLAIN, is_lenient=True)
_TOKENIZER = Api("other", PLAIN, "count_tokens", is_lenient=True)
_IMAGES = Api("images", PLAIN, "unmetered", takes_forms=True, is_lenient=True)
_MODELS = Api("other", PLAIN, "models")
_HEALTH = Api("other", PLAIN, "health")
_STORED_RESPONSE = Api("other", RESPONSES, "stored_response", provider_api="responses")

# Each path as most servers spell it. We take it both with and without `/v1`.
_POSTS = {
    "/v1/chat/completions": Api("chat", CHAT, provider_api="chat"),
    "/v1/completions": Api("text_completion", COMPLETIONS, provider_api="completions"),
    "/v1/responses": Api("responses", RESPONSES, provider_api="responses"),
    "/v1/messages": Api("chat", MESSAGES, provider_api="messages"),
    "/v1/embeddings": Api("embeddings", PLAIN, provider_api="embeddings"),
    "/v1/rerank": _RERANK,
    "/v1/reranking": _RERANK,
    "/v2/rerank": _RERANK,
    "/v1/score": _SCORE,
    "/generative_scoring": _SCORE,
    "/classify": Api("classify", PLAIN, is_lenient=True),
    "/pooling": Api("pooling", PLAIN, is_lenient=True),
    "/v1/audio/transcriptions": Api("transcription", TRANSCRIPTS, takes_forms=True, is_lenient=True),
    "/v1/audio/translations": Api("translation", TRANSCRIPTS, takes_forms=True, is_lenient=True),
    "/v1/audio/speech": Api("speech", PLAIN, "unmetered", takes_forms=True, is_lenient=True),
    "/v1/images/generations": _IMAGES,
    "/v1/images/edits": _IMAGES,
    "/v1/images/variations": _IMAGES,
    "/tokenize": _TOKENIZER,
    "/detokenize": _TOKENIZER,
    "/v1/messages/count_tokens": Api("other", MESSAGES, "count_tokens", provider_api="messages"),
    "/v1/responses/input_tokens": Api("other", RESPONSES, "count_tokens", "responses", is_lenient=True),
    "/v1/chat/completions/input_tokens": Api("other", CHAT, "count_tokens", is_lenient=True),
}
_USUAL_SPELLINGS = {path.removeprefix("/v1"): path for path in _POSTS}
_FIXED_PATHS = {
    **{("POST", bare): _POSTS[path] for bare, path in _USUAL_SPELLINGS.items()},
    ("GET", "/models"): _MODELS,
    ("GET", "/health"): _HEALTH,
    ("HEAD", "/health"): _HEALTH,
}
_PATHS_WITH_AN_ID = (
    ("GET", re.compile(r"/models/(.+)"), _MODELS),
    ("GET", re.compile(r"/responses/([^/]+)(?:/input_items)?"), _STORED_RESPONSE),
    ("DELETE", re.compile(r"/responses/([^/]+)"), _STORED_RESPONSE),
    ("POST", re.compile(r"/responses/([^/]+)/cancel"), _STORED_RESPONSE),
)

# Every spelling of the paths that run a model.
INFERENCE_PATHS = tuple(
    prefix + bare
    for prefix in ("/v1", "")
    for bare, path in _USUAL_SPELLINGS.items()
    if _POSTS[path].runs_model and not (prefix and bare.startswith("/v2/"))
)
# By the name that a `Request` carries.
DIALECTS = {api.dialect.name: api.dialect for api in _FIXED_PATHS.values()}
BILLED_APIS = frozenset(api for api in (*_POSTS.values(), UNKNOWN) if api.billed)


def canonical_path(target: str) -> str:
    """The path as a server will see it, so that no other spelling gets round the table."""
    if target in _POSTS:
        return target
    return posixpath.normpath("/" + unquote(target.partition("?")[0]).lstrip("/"))


def find_api(method: str, path: str) -> tuple[Api, str]:
    """The API of a canonical path, and the id in that path if it has one."""
    if method == "POST" and path in _POSTS:
        return _POSTS[path], ""
    path = _without_v1(path)
    if api := _FIXED_PATHS.get((method, path)):
        return api, ""
    for its_method, pattern, api in _PATHS_WITH_AN_ID:
        if method == its_method and (match := pattern.fullmatch(path)):
            return api, match[1]
    return UNKNOWN, ""


def usual_spelling(api: Api, path: str) -> str:
    """A canonical path of this API, with or without `/v1` as most servers want it."""
    if path in _POSTS:
        return path
    bare = _without_v1(path)
    if api.kind == "stored_response":
        return f"/v1{bare}"
    return _USUAL_SPELLINGS[bare] if api.names_model else path


def _without_v1(path: str) -> str:
    return path[3:] if path.startswith("/v1/") else path
