"""Checks for prices and limits that can never apply."""

from collections.abc import Iterator

from extproc.doctor.findings import Finding, not_checked, problem
from extproc.doctor.objects import Installation, title
from extproc.usage.billing_gaps import gaps_in_file


def check_file(installation: Installation) -> Iterator[Finding]:
    """Reports what the config file alone shows. The rest needs the running sidecar's list of models."""
    subject = title(installation.deployment)
    for gap in gaps_in_file(installation.config):
        if gap.is_certain:
            yield problem(subject, gap.text, gap.fix)
        else:
            advice = "Give --admin-url to ask the running sidecar."
            yield not_checked(subject, f"Going by the pools' `models`: {gap.text} {advice}")
