"""`extproc doctor`."""

import asyncio
from collections import Counter
from typing import Annotated

import typer

from extproc.cli.common import AdminToken, option
from extproc.doctor.findings import Finding

_COLOURS = {"ok": "green", "not checked": "yellow", "warning": "yellow", "problem": "red"}


def doctor(
    invocation: typer.Context,
    kubeconfig: Annotated[str | None, typer.Option(help="In place of KUBECONFIG.", metavar="FILE")] = None,
    context: Annotated[str | None, typer.Option(help="In place of the kubeconfig's current one.")] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Only the sidecars here.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="A gateway to send a one-token chat request through.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="The request's Host header.")] = None,
    api_key: Annotated[str | None, option("api-key", "A tenant's key, for the request.", "KEY")] = None,
    model: Annotated[str | None, typer.Option(help="In place of the first that the gateway lists.")] = None,
    requests: Annotated[int, typer.Option(min=1, max=100, help="One may reach the pick by chance.")] = 1,
    admin_url: Annotated[str | None, option("admin-url", "A sidecar's admin port, to ask it.", "URL")] = None,
    admin_token: AdminToken = None,
) -> None:
    """Say what is wrong with an installation, and how to fix it. Exits with 1 if anything is.

    It examines the cluster and asks the sidecars that run there. With --url it sends a request instead,
    and with --admin-url it asks that sidecar. Any cluster option brings the cluster in as well.
    """
    findings: list[Finding] = []
    # EXTPROC_ADMIN_URL may be set for other commands, and so does not take the cluster's place.
    source = invocation.get_parameter_source("admin_url")
    is_asked_alone = source is not None and source.name == "COMMANDLINE"
    if not (url or is_asked_alone) or kubeconfig or context or namespace:
        from extproc.doctor.cluster_checks import examine_cluster

        findings += asyncio.run(examine_cluster(kubeconfig, context, namespace))
    if url:
        from extproc.doctor.probe_request import ProbeRequest

        probe = ProbeRequest(url, host, api_key, model, admin_url, admin_token)
        findings += asyncio.run(probe.run(requests))
    if admin_url:
        from extproc.doctor.admin_port import examine_admin_port

        findings += asyncio.run(examine_admin_port(admin_url, admin_token))
    for verdict, colour in _COLOURS.items():
        for finding in (each for each in findings if each.verdict == verdict):
            typer.echo(f"{typer.style(verdict, colour)}: {_plain(f'{finding.subject}: {finding.text}')}")
            if finding.fix:
                typer.echo(f"    fix: {_plain(finding.fix)}")
    counts = Counter(finding.verdict for finding in findings)
    typer.echo(f"\nProblems: {counts['problem'] or 'none'}. Not checked: {counts['not checked'] or 'none'}.")
    raise typer.Exit(1 if counts["problem"] else 0)


def _plain(text: str) -> str:
    """Blanks control characters, so that a server's or a controller's message cannot steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
