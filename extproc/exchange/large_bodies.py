"""Other streams are served between one pass over a large body and the next."""

import asyncio

from extproc.config.tuning import MIB

# Each pass over a body of this size takes a millisecond or more.
LARGE_BODY_BYTES = 2 * MIB


async def let_others_run() -> None:
    """For as many turns of the loop as a chunk needs to be read, answered and written."""
    for _ in range(4):
        await asyncio.sleep(0)
