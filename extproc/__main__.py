"""The `extproc` program."""

import os
import signal


def main() -> None:
    # The kernel drops a signal that a container's first process does not handle, and our imports are slow.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda number, _frame: os._exit(128 + number))
    from extproc import cli

    cli.main()


if __name__ == "__main__":
    main()
