"""How every connection opens: a greeting, then the reader's choice of what it is for."""

from msgspec import Struct

from twinpool.kv_transfer.transport import Channel, TransferError
from twinpool.protocol.messages import WorkerId

LARGEST_OPENING = 1024  # A stranger can make a worker allocate no more than this.


class Greeting(Struct, frozen=True):
    id: WorkerId
    blocks: int
    block_bytes: int
    probe_block: int
    gpu_host: str | None  # Equal for GPU workers on one host. None on a CPU.


def greet_reader(channel: Channel, own: Greeting) -> str:
    """The source's side. Returns the service that the reader asks for."""
    channel.send(own)
    return channel.receive(str, LARGEST_OPENING)


def greet_source(channel: Channel, own: Greeting, source: WorkerId, service: str) -> Greeting:
    """The reader's side."""
    greeting = channel.receive(Greeting, LARGEST_OPENING)
    if greeting.id != source:
        raise TransferError("another worker answers there")
    if greeting.block_bytes != own.block_bytes:
        raise TransferError(f"its blocks are {greeting.block_bytes} bytes, not {own.block_bytes}")
    channel.send(service)
    return greeting
