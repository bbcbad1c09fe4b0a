"""A worker's one door for KV: it serves its pool to readers, and keeps a link to each source."""

import logging
import queue
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress

from msgspec import Struct
from torch import Tensor

from twinpool.kv_transfer.nixl import NixlTransport
from twinpool.kv_transfer.probe import Probe
from twinpool.kv_transfer.pulls import Pull, PullDone
from twinpool.kv_transfer.transport import Channel, Reader, TransferError, merge_runs
from twinpool.protocol.control import LinkStatus, PeerCard
from twinpool.protocol.errors import SetupError
from twinpool.protocol.messages import WorkerId
from twinpool.protocol.network import is_loopback, is_wildcard, join_address, listen, split_address
from twinpool.protocol.settings import TransferSettings

log = logging.getLogger(__name__)

RETRY_S = 2.0
Notify = Callable[[PullDone | LinkStatus], None]


class Greeting(Struct):
    id: WorkerId
    probe_block: int


class Door:
    """The listening socket, opened before the model loads so that a wrong address fails early."""

    def __init__(self, worker_id: WorkerId, settings: TransferSettings) -> None:
        self.listener = listen(settings.host, settings.port)
        bound_port = self.listener.getsockname()[1]
        host, port = settings.host, bound_port
        if settings.advertise:
            host, port = split_address(settings.advertise, bound_port)
        if is_wildcard(host):
            raise SetupError(f"peers cannot dial {host}; give this host's address with --advertise")
        self.card = PeerCard(worker_id, host, port)
        try:
            socket.create_connection((host, port), settings.timeout_s).close()
        except OSError as error:
            address = join_address(host, port)
            raise SetupError(f"nothing answers at the advertised {address}: {error}") from None


class Endpoint:
    """Every method returns at once. Results reach `notify` from other threads."""

    def __init__(
        self, door: Door, pool: Tensor, probe_block: int, settings: TransferSettings, notify: Notify
    ) -> None:
        self.notify, self.settings = notify, settings
        self.probe = Probe(pool, probe_block)
        self.transport = NixlTransport(pool, is_loopback(door.card.host))
        self._door = door
        self._links: dict[WorkerId, Link] = {}
        threading.Thread(target=self._accept, name="kv-accept", daemon=True).start()

    def set_peers(self, cards: Iterable[PeerCard]) -> None:
        wanted = {card.id: card for card in cards}
        for peer in self._links.keys() - wanted.keys():
            self._links.pop(peer).close()
        for peer in wanted.keys() - self._links.keys():
            self._links[peer] = Link(self, wanted[peer])

    def pull(self, pull: Pull) -> None:
        if link := self._links.get(pull.peer):
            link.pulls.put(pull)
        else:
            self.notify(PullDone(pull.id, pull.peer, ok=False))

    def _accept(self) -> None:
        while True:
            connection, _ = self._door.listener.accept()
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(TransferError, OSError):
            channel = Channel(connection)
            channel.send(Greeting(self._door.card.id, self.probe.first_block))
            self.transport.serve(channel)


class Link:
    """One source, and the thread that connects to it and reads from it."""

    def __init__(self, endpoint: Endpoint, card: PeerCard) -> None:
        self._endpoint, self._card = endpoint, card
        self.pulls: queue.SimpleQueue[Pull | None] = queue.SimpleQueue()
        self._closed = False
        threading.Thread(target=self._run, name=f"kv-{card.id}", daemon=True).start()

    def close(self) -> None:
        self.pulls.put(None)

    def _run(self) -> None:
        card = self._card
        while not self._closed:
            try:
                self._connect_and_read()
            except (TransferError, OSError) as error:
                cause = f"cannot pull KV from {join_address(card.host, card.port)}: {error}"
                self._endpoint.notify(LinkStatus(card.id, None, warning=cause))
                with suppress(queue.Empty):
                    while pull := self._next_pull(RETRY_S):
                        self._endpoint.notify(PullDone(pull.id, pull.peer, ok=False))

    def _connect_and_read(self) -> None:
        card, endpoint = self._card, self._endpoint
        with socket.create_connection((card.host, card.port), endpoint.settings.timeout_s) as sock:
            channel = Channel(sock)
            greeting = channel.receive(Greeting)
            if greeting.id != card.id:
                raise TransferError("another worker answers there")
            with closing(endpoint.transport.open(channel)) as reader:
                speed = endpoint.probe.gb_per_s(reader, greeting.probe_block)
                endpoint.notify(LinkStatus(card.id, "nixl", speed))
                while pull := self._next_pull(None):
                    self._read(reader, pull)

    def _read(self, reader: Reader, pull: Pull) -> None:
        ok = False
        try:
            reader.read(merge_runs(pull.source, pull.target))
            ok = True
        finally:
            self._endpoint.notify(PullDone(pull.id, pull.peer, ok))

    def _next_pull(self, timeout_s: float | None) -> Pull | None:
        pull = self.pulls.get(timeout=timeout_s)
        self._closed = pull is None
        return pull
