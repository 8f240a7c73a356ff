"""HOST:PORT, read and written in one place so that IPv6 is always bracketed."""

from urllib.parse import urlsplit


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Accepts HOST:PORT or an http:// URL, with or without the /v1 that SDKs want."""
    text = address.strip()
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        port = 80 if url.scheme and url.port is None else url.port
    except ValueError:
        raise ValueError(f"`{address}` is not HOST:PORT") from None
    if url.username is not None:
        raise ValueError("an address cannot hold credentials; use `upstreamApiKey`")
    if url.scheme not in ("", "http"):
        raise ValueError(f"`{address}`: only plain http is supported")
    if not url.hostname or port is None or url.path.strip("/") not in ("", "v1") or " " in text:
        raise ValueError(f"`{address}` is not HOST:PORT or http://HOST:PORT")
    return url.hostname, port
