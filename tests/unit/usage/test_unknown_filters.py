"""A filter that a report cannot apply is refused, and never ignored."""

from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from extproc.config import LiveConfig
from extproc.config.schema import Config
from extproc.tenants.directory import TenantDirectory
from extproc.web.errors import refusals_as_json
from extproc.web.usage import UsageApi

COSTS = "/v1/organization/costs?start_time=1&"


async def get(path):
    """The reply's status and text, and the filters of each query that reached the ledger."""
    filters = []

    async def usage(query):
        filters.append(query.only)
        return []

    config = LiveConfig(Config())
    app = web.Application(middlewares=[refusals_as_json])
    app.add_routes(UsageApi(config, SimpleNamespace(usage=usage), TenantDirectory(config)).routes())
    async with TestClient(TestServer(app)) as client:
        reply = await client.get(path)
        return reply.status, await reply.text(), filters


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (COSTS + "models[]=m", "models[]"),
        (COSTS + "model_families=llama", "model_families"),
        (COSTS + "api_source=agents_api", "api_source"),
        ("/v1/organization/usage/completions?start_time=1&project_id=a", "project_id"),
        ("/usage?tenants=a", "tenants"),
    ],
)
async def test_an_unknown_filter_is_a_400_that_names_it(path, name):
    status, text, filters = await get(path)
    assert (status, filters) == (400, [])
    assert f"`{name}`" in text


async def test_the_filters_of_costs_reach_the_ledger():
    status, _, filters = await get(COSTS + "project_ids[]=a&line_items[]=m&api_source=unlabeled")
    assert (status, filters) == (200, [{"tenant": ["a"], "model": ["m"]}])
