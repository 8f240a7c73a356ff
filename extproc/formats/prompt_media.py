"""A prompt's images, clips and files, kept until it is known whether a server has counted them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from extproc.formats.jsonbytes import small_value

# They set how finely vLLM reads media, and so how many tokens that takes.
_OPTION_KEYS = ("mm_processor_kwargs", "media_io_kwargs")


@dataclass(frozen=True, eq=False)
class PromptMedia:
    parts: list[dict[str, Any]]
    size_bytes: int
    options: dict[str, Any]

    def as_chat(self) -> dict[str, Any]:
        """The fields of a chat request that has nothing but this media."""
        return {"messages": [{"role": "user", "content": [*map(_as_chat_part, self.parts)]}], **self.options}


def media_options(found: Mapping[str, Raw]) -> dict[str, Any]:
    return {key: small_value(found[key]) for key in _OPTION_KEYS if key in found}


def _as_chat_part(part: dict[str, Any]) -> dict[str, Any]:
    """An image of Responses or Messages is respelt. Any other part goes as it is."""
    if part.get("type") == "input_image" and isinstance(url := part.get("image_url"), str):
        return {"type": "image_url", "image_url": {"url": url}}
    source = part.get("source")
    if part.get("type") != "image" or not isinstance(source, dict):
        return part
    url = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
    return {"type": "image_url", "image_url": {"url": url}}
