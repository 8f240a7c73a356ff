"""The one table from method and path to an API. Content type plays no part: servers ignore it too."""

import posixpath
import re
from typing import Literal
from urllib.parse import unquote

from msgspec import Struct

from extproc.formats.dialect import Dialect
from extproc.formats.dialects.chat import CHAT, COMPLETIONS, PLAIN
from extproc.formats.dialects.messages import MESSAGES
from extproc.formats.dialects.responses import RESPONSES


class Api(Struct, frozen=True):
    """What the gateway does with the requests of one route."""

    operation: str  # its name in metrics and the ledger
    dialect: Dialect
    kind: Literal["inference", "count_tokens", "stored_response", "models", "unknown"] = "inference"
    provider_api: str | None = None  # its name in a provider's `apis`, if a provider can serve it

    @property
    def takes_json(self) -> bool:
        return self.kind in ("inference", "count_tokens")

    @property
    def generates_text(self) -> bool:
        return self.kind == "inference" and self.dialect.generates_text

    @property
    def counts_as_request(self) -> bool:
        """Against a limit on requests. Agents count tokens before most of their turns."""
        return self.kind != "count_tokens"

    @property
    def billed(self) -> bool:
        return self.kind in ("inference", "unknown")


UNKNOWN = Api("other", PLAIN, "unknown")
_RERANK = Api("rerank", PLAIN, provider_api="rerank")
_MODELS = Api("other", PLAIN, "models")
_STORED_RESPONSE = Api("other", RESPONSES, "stored_response", provider_api="responses")

# Each path is also served with `/v1` before it.
_FIXED_PATHS = {
    ("POST", "/chat/completions"): Api("chat", CHAT, provider_api="chat"),
    ("POST", "/completions"): Api("text_completion", COMPLETIONS, provider_api="completions"),
    ("POST", "/responses"): Api("responses", RESPONSES, provider_api="responses"),
    ("POST", "/embeddings"): Api("embeddings", PLAIN, provider_api="embeddings"),
    ("POST", "/rerank"): _RERANK,
    ("POST", "/reranking"): _RERANK,
    ("POST", "/v2/rerank"): _RERANK,
    ("POST", "/messages"): Api("chat", MESSAGES, provider_api="messages"),
    ("POST", "/messages/count_tokens"): Api("other", MESSAGES, "count_tokens", provider_api="messages"),
    ("GET", "/models"): _MODELS,
}
_PATHS_WITH_AN_ID = (
    ("GET", re.compile(r"/models/(.+)"), _MODELS),
    ("GET", re.compile(r"/responses/([^/]+)(?:/input_items)?"), _STORED_RESPONSE),
    ("DELETE", re.compile(r"/responses/([^/]+)"), _STORED_RESPONSE),
    ("POST", re.compile(r"/responses/([^/]+)/cancel"), _STORED_RESPONSE),
)

# Every spelling of the paths that run a model.
INFERENCE_PATHS = tuple(
    prefix + path
    for prefix in ("/v1", "")
    for (_, path), api in _FIXED_PATHS.items()
    if api.kind == "inference" and not (prefix and path.startswith("/v2/"))
)
# By the name that a `Request` carries.
DIALECTS = {api.dialect.name: api.dialect for api in _FIXED_PATHS.values()}


def canonical_path(target: str) -> str:
    """The path as a server will see it, so that no other spelling gets round the table."""
    return posixpath.normpath("/" + unquote(target.partition("?")[0]).lstrip("/"))


def find_api(method: str, path: str) -> tuple[Api, str]:
    """The API of a canonical path, and the id in that path if it has one."""
    if path.startswith("/v1/"):
        path = path[3:]
    if api := _FIXED_PATHS.get((method, path)):
        return api, ""
    for its_method, pattern, api in _PATHS_WITH_AN_ID:
        if method == its_method and (match := pattern.fullmatch(path)):
            return api, match[1]
    return UNKNOWN, ""
