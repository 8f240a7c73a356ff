"""A real Chromium."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from testkit.programs import program

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=[*QUIET, "--disable-sync", "--no-first-run"]
        )
