"""Asks one running sidecar, at the URL of its admin port."""

from extproc.doctor.findings import Finding, not_checked, problem
from extproc.doctor.http import base_url, call
from extproc.doctor.objects import dig
from extproc.doctor.symptoms import ask_sidecar


async def examine_admin_port(url: str, token: str | None) -> list[Finding]:
    async def read_page() -> str:
        return str((await call(f"{base_url(url)}/metrics", None, {})).body)

    return [*await ask_sidecar("the sidecar at --admin-url", read_page), *await billing_gaps(url, token)]


async def billing_gaps(url: str, token: str | None) -> list[Finding]:
    """The prices and limits that can never apply, each with its fix. The metrics only name them."""
    subject = "prices and limits"
    try:
        reply = await call(f"{base_url(url)}/billing-gaps", token, {})
    except OSError as error:
        return [not_checked(subject, f"The admin listener gave {error}")]
    gaps = dig(reply.body, "data")
    if not isinstance(gaps, list):
        return [not_checked(subject, f"The admin listener answered {reply}")]
    return [problem(subject, str(dig(gap, "text")), str(dig(gap, "fix"))) for gap in gaps]
