"""A report holds up nothing else, and stops when its caller leaves. These reports would never end."""

import asyncio
import threading

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from extproc.domain.batches import Page
from extproc.store.database import READERS, REPORTERS, opened
from extproc.store.files import SqlFiles
from extproc.web.availability import while_caller_waits
from extproc.web.errors import refusals_as_json
from testkit.waiting import wait_for

ENDLESS = (
    "WITH RECURSIVE endless(n) AS (SELECT 1 UNION ALL SELECT n FROM endless) SELECT count(*) FROM endless"
)
ASLEEP = "SELECT pg_sleep(600) AS endless"
RUNNING = f"SELECT 1 FROM pg_stat_activity WHERE state = 'active' AND query = '{ASLEEP}'"


async def test_files_are_read_beside_reports_and_a_report_stops_when_its_caller_hangs_up(store):
    begun = threading.Semaphore(0)
    arrived = []

    def endless(db):
        begun.release()
        db.exec_driver_sql(ASLEEP if store.url else ENDLESS)

    async def report(request):
        arrived.append(request)
        await while_caller_waits(request, database.report(endless))

    app = web.Application(middlewares=[refusals_as_json])
    app.add_routes([web.get("/", report)])
    server = TestServer(app)
    async with opened(store.driver()) as database, TestClient(server) as client, asyncio.timeout(30):
        server.runner.server.handler_cancellation = False  # as in the sidecar
        callers = [asyncio.ensure_future(client.get("/")) for _ in range(READERS + REPORTERS)]
        await asyncio.to_thread(wait_for, lambda: len(arrived) == len(callers))
        for _ in range(REPORTERS):
            await asyncio.to_thread(begun.acquire)
        if store.url:
            await asyncio.to_thread(wait_for, lambda: len(store.sql(RUNNING)) == REPORTERS)
        assert await SqlFiles(database).newest("t", "", Page(1)) == []
        for caller in callers:
            caller.cancel()
        assert await database.report(lambda db: db.exec_driver_sql("SELECT 7").scalar()) == 7
        if store.url:
            await asyncio.to_thread(wait_for, lambda: not store.sql(RUNNING))
        assert database.errors == 0
