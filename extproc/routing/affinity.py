"""Who made each stored response, and where."""

from collections import OrderedDict

from msgspec import Struct

MAX_RESPONSES = 200_000


class Home(Struct, frozen=True, gc=False):
    tenant: str
    endpoint_key: str
    pool: str


class ResponseHomes:
    def __init__(self) -> None:
        self._homes: OrderedDict[str, Home] = OrderedDict()

    def remember(self, response_id: str, home: Home) -> None:
        # The first claim stands, so that nobody takes over an id by making a server repeat it.
        self._homes.setdefault(response_id, home)
        if len(self._homes) > MAX_RESPONSES:
            self._homes.popitem(last=False)

    def find(self, response_id: str) -> Home | None:
        return self._homes.get(response_id)
