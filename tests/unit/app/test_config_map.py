"""Which of the watched ConfigMap and the mounted file is in force, with the watch played by the test."""

import asyncio
from pathlib import Path

import pytest
import yaml

from extproc.app import config_map
from extproc.config import Config, LiveConfig


class Pod:
    """A follower, whose two sources a test feeds by hand."""

    def __init__(self, monkeypatch):
        self.config = LiveConfig(Config(), Path("config.yaml"))
        self.history = []
        self.config.subscribe(lambda: self.history.append(self.config.current))
        self._files = asyncio.Queue()
        monkeypatch.setattr(self.config, "file_versions", self._file_versions)
        monkeypatch.setattr(config_map, "Watch", self._take_watch)
        monkeypatch.setattr(config_map, "ROUTE_SECONDS", 0)
        monkeypatch.setattr(config_map, "DISCOVERY_SECONDS", 0)
        monkeypatch.setattr(asyncio, "to_thread", _in_place)
        self.follower = config_map.ConfigMapFollower(self.config, "llm", "config.yaml")

    async def watched(self, **settings):
        self.freshness.problem = ""
        self._publish([yaml.safe_dump(settings).encode()] if settings else [])
        await _settle()

    async def mounted(self, **settings):
        self._files.put_nowait(yaml.safe_dump(settings).encode())
        await _settle()

    def _take_watch(self, _collection, _namespace, _query, _keep, publish, freshness, *_):
        self._publish = publish
        self.freshness = freshness

    async def _file_versions(self):
        while True:
            yield await self._files.get()


async def _in_place(function, *arguments):
    return function(*arguments)


async def _settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture
async def pod(monkeypatch):
    pod = Pod(monkeypatch)
    tasks = [asyncio.create_task(job()) for job in (pod.follower.reload_on_change, pod.follower.follow_file)]
    yield pod
    for task in tasks:
        task.cancel()


@pytest.mark.parametrize("problem", ["", "No connection"])
async def test_a_late_file_never_undoes_what_the_watch_gave(pod, problem):
    await pod.mounted(currency="aaa")
    await pod.watched(currency="bbb")
    await pod.watched(currency="ccc")
    pod.freshness.problem = problem
    await pod.mounted(currency="bbb")
    assert [each.currency for each in pod.history] == ["aaa", "bbb", "ccc"]


async def test_the_file_takes_over_while_the_watch_is_broken(pod):
    await pod.watched(currency="aaa")
    await pod.mounted(currency="aaa")
    pod.freshness.problem = "No connection"
    await pod.mounted(currency="bbb")
    await pod.mounted(currency="ccc")
    await pod.watched(currency="ddd")
    assert [each.currency for each in pod.history] == ["aaa", "bbb", "ccc", "ddd"]


async def test_a_deleted_or_invalid_config_map_leaves_the_config_in_force(pod):
    await pod.watched(currency="aaa")
    await pod.watched()
    await pod.watched(curency="bbb")
    assert (pod.config.current.currency, pod.config.last_reload_ok) == ("aaa", False)


async def test_a_pod_is_ready_once_the_api_has_answered_or_refused(pod):
    assert pod.follower.why_unready()
    pod.freshness.problem = "RBAC does not allow this"
    assert not pod.follower.why_unready()
    await pod.watched(currency="aaa")
    assert not pod.follower.why_unready()


@pytest.mark.parametrize(
    ("pools", "steps"), [(["old", "new"], [(2, "old"), (2, "new")]), (["new"], [(1, "new")])]
)
async def test_an_alias_moves_after_its_pool_is_added_but_at_once_if_the_old_one_goes(pod, pools, steps):
    async def upgrade(names, target):
        alias = {"name": "chat", "targets": [{"model": target}]}
        await pod.watched(pools=[{"name": name, "endpoints": []} for name in names], models=[alias])

    await upgrade(["old"], "old")
    pod.history.clear()
    await upgrade(pools, "new")
    assert [(len(each.pools_by_name), each.aliases["chat"].targets[0].model) for each in pod.history] == steps
