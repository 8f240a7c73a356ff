import time


def wait_for(condition, timeout=30, what=None):
    """Polls until the condition gives something true, and returns that."""
    give_up_at = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up_at, (
            f"timed out waiting for {what() if callable(what) else what or condition}"
        )
        time.sleep(0.02)
    return result
