"""A TCP relay to a test's own PostgreSQL, which can hang, lose the answer to a commit, or move."""

import asyncio
from contextlib import suppress

from testkit.pods import in_background


class Relay:
    def __init__(self, url):
        self.hanging = False
        self.commits_to_lose = 0  # of transactions that wrote usage
        self.port = int(url.rpartition(":")[2].partition("/")[0])  # where new connections go
        self._server = in_background(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.url = url.replace(f":{self.port}/", f":{self._server.sockets[0].getsockname()[1]}/")

    def close(self):
        self.hanging = False
        self._server.get_loop().call_soon_threadsafe(self._server.close)

    async def _serve(self, from_client, to_client):
        try:
            from_server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        except ConnectionError:
            to_client.close()
            return
        wrote_usage = False

        async def copy(reader, writer):
            nonlocal wrote_usage
            with suppress(ConnectionError):
                while data := await reader.read(65536):
                    while self.hanging:
                        await asyncio.sleep(0.02)
                    wrote_usage |= b"reported" in data
                    if reader is from_server and b"COMMIT" in data and wrote_usage:
                        wrote_usage = False
                        if self.commits_to_lose:
                            self.commits_to_lose -= 1
                            break
                    writer.write(data)
            to_client.close()
            to_server.close()

        await asyncio.gather(copy(from_client, to_server), copy(from_server, to_client))
