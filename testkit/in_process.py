"""The whole sidecar in this process, on the background loop. It starts in a fraction of a process's time."""

import json
from contextlib import AsyncExitStack
from types import SimpleNamespace

from extproc.app.sidecar import running_sidecar
from extproc.config import LiveConfig, parse_config
from testkit.pods import in_background
from testkit.product import ANY_PORT, client_for
from testkit.stores import sdk


class InProcess:
    """`organization` is the official SDK's admin client, with strict validation."""

    def __init__(self, config, store=None):
        overrides = dict.fromkeys(("grpcListen", "apiListen", "adminListen"), ANY_PORT)
        if store:
            overrides |= {"database": store.url} if store.url else {"dataDir": str(store.directory)}
        live = LiveConfig(parse_config(json.dumps(config).encode(), overrides))
        self._stack = AsyncExitStack()
        sidecar = in_background(
            self._stack.enter_async_context(running_sidecar(live, SimpleNamespace(dropped=0)))
        )
        self.context = sidecar.context
        self.api_address = sidecar.api_address
        self.admin = self._stack.enter_context(client_for(sidecar.admin_address))
        self.api = self._stack.enter_context(client_for(sidecar.api_address))
        self.organization = self._stack.enter_context(sdk(sidecar.admin_address)).admin.organization

    def close(self):
        in_background(self._stack.aclose())
