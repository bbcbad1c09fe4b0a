"""A worker's one door for KV: it serves its pool to readers, and keeps a link to each source."""

from collections.abc import Iterable

from torch import Tensor

from twinpool.kv_transfer.door import Door
from twinpool.kv_transfer.link import Link, Notify
from twinpool.kv_transfer.pulls import Pull, PullDone
from twinpool.kv_transfer.services import Services
from twinpool.kv_transfer.threads import use_device
from twinpool.kv_transfer.transport import TransferError
from twinpool.protocol.control import PeerCard
from twinpool.protocol.errors import SetupError
from twinpool.protocol.messages import WorkerId
from twinpool.protocol.settings import KvTransport, TransferSettings

__all__ = ["Door", "Endpoint"]


class Endpoint:
    """Every method returns at once. Results reach `notify` from any thread, the caller's too."""

    def __init__(
        self, door: Door, pool: Tensor, probe_block: int, settings: TransferSettings, notify: Notify
    ) -> None:
        self._notify = notify
        self._services = Services(door, pool, probe_block, settings)
        self._links: dict[WorkerId, Link] = {}
        if settings.transport != KvTransport.AUTO:
            try:
                use_device(pool.device)
                self._services.transports[settings.transport].get()
            except TransferError as error:
                raise SetupError(f"--kv-transport {settings.transport} {error}") from None
        door.open(self._services.serve)

    def set_peers(self, cards: Iterable[PeerCard]) -> None:
        wanted = {card.id: card for card in cards}
        for peer in self._links.keys() - wanted.keys():
            self._links.pop(peer).close()
        for peer in wanted.keys() - self._links.keys():
            self._links[peer] = Link(self._services, wanted[peer], self._notify)

    def pull(self, pull: Pull) -> None:
        if link := self._links.get(pull.peer):
            link.pull(pull)
        else:
            self._notify(PullDone(pull.id, pull.peer, ok=False))
