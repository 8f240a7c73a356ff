"""Takes config changes straight from the Kubernetes API, since the kubelet needs a minute to deliver them."""

import asyncio

import msgspec

from extproc.app.context import AppContext
from extproc.config import Config, LiveConfig
from extproc.config.live import FileVersion
from extproc.fleet.watch import Freshness, Watch

CONFIG_MAPS = "/api/v1/namespaces/{}/configmaps"
# Helm writes the ConfigMap before the routes. Envoy Gateway then needs a moment to pass those on.
ROUTE_SECONDS = 2
DISCOVERY_SECONDS = 1


class _ConfigMap(msgspec.Struct):
    data: dict[str, str] = {}


class ConfigMapFollower:
    """Reloads from whichever is newer: the ConfigMap as watched, or the file that is mounted from it.

    The file lags, so it counts only until the API first answers, or when the watch is broken and the file
    moves on from the very text that we have.
    """

    def __init__(self, config: LiveConfig, name: str, key: str) -> None:
        self._config = config
        self._key = key
        self._freshness = Freshness()
        self._watch = Watch(
            CONFIG_MAPS,
            None,
            {"fieldSelector": f"metadata.name={name}"},
            self._text_in,
            self._on_watched,
            self._freshness,
            {"config_map": name},
            config.current.kubernetes.strict_certificates,
        )
        self._newest: FileVersion | None = None  # None until the API has given one
        self._changed = asyncio.Event()
        self._has_answered = False

    def why_unready(self) -> str:
        """A new pod's file may be stale, so it waits for the API's answer, or for its refusal."""
        return "" if self._has_answered or self._freshness.problem else "reading its ConfigMap"

    async def watch(self) -> None:
        await self._watch.run()

    async def reload_on_change(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            if self._newest is not None:
                await self._config.reload(self._newest, self._introduce_additions)
            self._has_answered = True

    async def follow_file(self) -> None:
        previous: FileVersion | None = None
        async for version in self._config.file_versions():
            if self._newest is None:
                await self._config.reload(version)
            elif self._freshness.problem and self._newest == previous:
                self._newest = version
                self._changed.set()
            previous = version

    async def _introduce_additions(self, new: Config) -> None:
        """Gives Envoy time to get the new routes, and us to probe the new pools, before traffic moves.

        Not if a pool goes as well: its route goes at once, so waiting would only fail more requests.
        """
        if _route_names(self._config.current) < _route_names(new):
            await asyncio.sleep(ROUTE_SECONDS)
            self._config.replace(msgspec.structs.replace(self._config.current, pools=new.pools))
            await asyncio.sleep(DISCOVERY_SECONDS)

    def _text_in(self, item: msgspec.Raw) -> bytes | None:
        text = msgspec.json.decode(item, type=_ConfigMap).data.get(self._key)
        return None if text is None else text.encode()

    def _on_watched(self, texts: list[bytes]) -> None:
        if texts:  # a ConfigMap that is deleted leaves the config as it is
            self._newest = texts[0]
        self._changed.set()


def _route_names(config: Config) -> set[str]:
    return {*config.pools_by_name, *(provider.route_name for provider in config.providers)}


def add_config_reloading(context: AppContext) -> None:
    config = context.config
    if not (config.path and config.current.config_map):
        context.lifecycle.spawn(config.follow_file)
        return
    follower = ConfigMapFollower(config, config.current.config_map, key=config.path.name)
    context.lifecycle.add_readiness_check(follower.why_unready)
    for job in (follower.watch, follower.reload_on_change, follower.follow_file):
        context.lifecycle.spawn(job)
