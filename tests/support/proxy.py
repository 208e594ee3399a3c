"""A TCP proxy on loopback whose connections a test can cut, freeze, or make lossy or slow."""

import asyncio
from contextlib import suppress

from resay.cli.servers import free_port


class Proxy:
    def __init__(self, target_port):
        self.port = free_port()
        self.loses = lambda data: False  # is asked about each block on its way to the target
        self.bytes_per_s = None  # of each connection
        self._target_port = target_port
        self._writers = set()
        self._flows = asyncio.Event()
        self.freeze, self.thaw = self._flows.clear, self._flows.set
        self.thaw()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", self.port)
        return self

    async def __aexit__(self, *error):
        self._server.close()
        self.thaw()
        self.cut()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()
        self._writers.clear()

    async def _connect(self, reader, writer):
        with suppress(OSError):
            back, forth = await asyncio.open_connection("127.0.0.1", self._target_port)
            self._writers |= {writer, forth}
            await asyncio.gather(self._pump(reader, forth, lossy=True), self._pump(back, writer))
        writer.close()

    async def _pump(self, reader, writer, lossy=False):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                await self._flows.wait()
                if not (lossy and self.loses(data)):
                    writer.write(data)
                    await writer.drain()
                if self.bytes_per_s:
                    await asyncio.sleep(len(data) / self.bytes_per_s)
        writer.close()
