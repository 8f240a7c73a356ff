"""What of a body is worth keeping and safe to show."""

import re

MIN_MEDIA_BYTES = 1024

# Where base64 begins: in a data URL, in Anthropic's and OpenAI's inline media, and in an encoded embedding.
_MEDIA = re.compile(
    rb'(?:;base64,|"(?:data|file_data|b64_json|embedding)"\s*:\s*")(?=[A-Za-z0-9+/\\]{%d})' % MIN_MEDIA_BYTES
)
# Remote tools are given their credentials in the body.
_CREDENTIAL = re.compile(
    rb'("(?:authorization(?:_token)?|(?:x-)?api[_-]?key|cookie)"\s*:\s*")(?:[^"\\]++|\\.)++', re.IGNORECASE
)
# Every match has one of these, and they are far quicker to look for.
_CREDENTIAL_WORDS = (b"authorization", b'key"', b'cookie"')


def without_media(body: bytes, limit: int) -> bytes:
    """At most `limit` bytes. Media gives way to a note of its size, to leave room for later text."""
    kept, position = bytearray(), 0
    while len(kept) < limit and (match := _MEDIA.search(body, position, position + limit + MIN_MEDIA_BYTES)):
        end = body.find(b'"', match.end())
        end = len(body) if end < 0 else end - (body[end - 1 : end] == b"\\")
        kept += body[position : match.end()] + b"[%d bytes cut]" % (end - match.end())
        position = end
    kept += body[position : position + limit]
    return bytes(kept[:limit])


def without_credentials(body: bytes) -> bytes:
    lowered = body.lower()
    if not any(word in lowered for word in _CREDENTIAL_WORDS):
        return body
    return _CREDENTIAL.sub(rb"\1[hidden]", body)
