"""The one table from method and path to an API. Content type plays no part: servers ignore it too."""

import posixpath
import re
from typing import Literal
from urllib.parse import unquote

from msgspec import Struct

from extproc.domain.values import Dialect, Operation


class Api(Struct, frozen=True):
    operation: Operation
    dialect: Dialect
    kind: Literal["inference", "count_tokens", "stored_response", "models", "unknown"] = "inference"

    @property
    def takes_json(self) -> bool:
        return self.kind in ("inference", "count_tokens")

    @property
    def generates_text(self) -> bool:
        return self.kind == "inference" and self.dialect != "plain"

    @property
    def billed(self) -> bool:
        return self.kind in ("inference", "unknown")


UNKNOWN = Api("other", "plain", "unknown")
_RERANK = Api("rerank", "plain")
_MODELS = Api("other", "plain", "models")
_STORED_RESPONSE = Api("other", "responses", "stored_response")

_FIXED_PATHS = {
    ("POST", "/chat/completions"): Api("chat", "chat"),
    ("POST", "/completions"): Api("text_completion", "completions"),
    ("POST", "/responses"): Api("responses", "responses"),
    ("POST", "/embeddings"): Api("embeddings", "plain"),
    ("POST", "/rerank"): _RERANK,
    ("POST", "/reranking"): _RERANK,
    ("POST", "/v2/rerank"): _RERANK,
    ("POST", "/messages"): Api("chat", "messages"),
    ("POST", "/messages/count_tokens"): Api("other", "messages", "count_tokens"),
    ("GET", "/models"): _MODELS,
}
_PATHS_WITH_AN_ID = (
    ("GET", re.compile(r"/models/(.+)"), _MODELS),
    ("GET", re.compile(r"/responses/([^/]+)(?:/input_items)?"), _STORED_RESPONSE),
    ("DELETE", re.compile(r"/responses/([^/]+)"), _STORED_RESPONSE),
    ("POST", re.compile(r"/responses/([^/]+)/cancel"), _STORED_RESPONSE),
)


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
