"""What a check has to say."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One line of doctor's report. A problem comes with its fix."""

    verdict: Literal["ok", "warning", "problem", "not checked"]
    subject: str
    text: str
    fix: str = ""


def problem(subject: str, text: str, fix: str) -> Finding:
    return Finding("problem", subject, text, fix)


def warning(subject: str, text: str, fix: str) -> Finding:
    """A risk that its owner may have chosen to take. It does not change the exit status."""
    return Finding("warning", subject, text, fix)


def not_checked(subject: str, text: str) -> Finding:
    return Finding("not checked", subject, text)
