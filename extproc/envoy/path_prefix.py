"""The gateway's `pathPrefix`. Envoy's route takes it off only after we have seen the request."""

from msgspec.structs import replace

from extproc.exchange.forwarding import Forward


def split_prefix(target: str, prefix: str) -> tuple[str, str]:
    """The prefix if the target has it, and the rest."""
    return (prefix, target.removeprefix(prefix)) if target.startswith(f"{prefix}/") else ("", target)


def with_prefix(forward: Forward, prefix: str) -> Forward:
    """Puts the prefix on a path that we have changed, so that it still matches the route."""
    setting = forward.headers.setting
    if not (prefix and ":path" in setting):
        return forward
    return replace(
        forward, headers=replace(forward.headers, setting=setting | {":path": prefix + setting[":path"]})
    )
