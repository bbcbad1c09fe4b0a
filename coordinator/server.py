"""One coordinator: its links to workers and its HTTP server, on one event loop."""

import asyncio
import gc
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from twinpool.coordinator.api.app import build_app
from twinpool.coordinator.api.connection import connection_class
from twinpool.coordinator.balancing.service import Balancing
from twinpool.coordinator.cluster import Cluster
from twinpool.coordinator.generation import Generator
from twinpool.coordinator.launchers.launcher import Launcher
from twinpool.coordinator.links import WorkerLinks
from twinpool.coordinator.text import Codec
from twinpool.protocol.checkpoint import Checkpoint
from twinpool.protocol.settings import CoordinatorSettings


class HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process decides what a signal means, since it may have workers to stop too.


class Coordinator:
    def __init__(self, settings: CoordinatorSettings, checkpoint: Checkpoint) -> None:
        self.settings = settings
        self.model_name = settings.served_model_name or settings.model.name
        self.cluster = Cluster(checkpoint.fingerprint, settings.routing)
        self.roster, self.dispatcher = self.cluster.roster, self.cluster.dispatcher
        self.links = WorkerLinks(self.cluster, settings)
        self.answering = asyncio.Event()
        self.balancing: Balancing | None = None
        self._checkpoint = checkpoint

    async def run(self, listener: socket.socket, launcher: Launcher | None) -> None:
        """Until cancelled. Call once the links have started."""
        balancing = [self.balancing.run()] if self.balancing else []
        await asyncio.gather(self.links.run(), self._serve_http(listener, launcher), *balancing)

    async def _serve_http(self, listener: socket.socket, launcher: Launcher | None) -> None:
        self.codec = await asyncio.to_thread(Codec, self._checkpoint)
        generator = Generator(self._checkpoint, self.codec, self.links)
        config = uvicorn.Config(
            build_app(generator, self.links, launcher, self.balancing, self.model_name),
            http=connection_class(),
            ws="none",
            lifespan="off",
            access_log=False,
            log_config=None,
            proxy_headers=False,
            backlog=4096,
            timeout_keep_alive=75,  # Longer than a proxy's, so that it is never us who close.
        )
        gc.freeze()  # A full collection over the imported libraries would stall every stream.
        self.answering.set()
        await HttpServer(config).serve([listener])
