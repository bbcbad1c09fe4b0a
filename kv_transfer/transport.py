"""What a transport provides, and the socket over which a pair of workers sets one up."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from twinpool.protocol.messages import BlockId

Body = TypeVar("Body")
LARGEST_MESSAGE = 4 << 20


class TransferError(Exception):
    """The link is unusable. The message names the cause."""


class Run(NamedTuple):
    """Blocks that are adjacent on both sides, and so one descriptor."""

    source: BlockId
    target: BlockId
    blocks: int


def merge_runs(source: Sequence[BlockId], target: Sequence[BlockId]) -> list[Run]:
    runs: list[Run] = []
    for theirs, ours in zip(source, target, strict=True):
        if runs and theirs - runs[-1].source == ours - runs[-1].target == runs[-1].blocks:
            runs[-1] = runs[-1]._replace(blocks=runs[-1].blocks + 1)
        else:
            runs.append(Run(theirs, ours, 1))
    return runs


class Channel:
    """Length-prefixed msgpack over TCP. Its closing is how each side learns that the other left."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection

    def send(self, message: object) -> None:
        body = msgspec.msgpack.encode(message)
        self.socket.sendall(len(body).to_bytes(4) + body)

    def receive(self, kind: type[Body]) -> Body:
        size = int.from_bytes(self._read(4))
        if size > LARGEST_MESSAGE:
            raise TransferError("the peer does not speak this protocol")
        try:
            return msgspec.msgpack.decode(self._read(size), type=kind)
        except msgspec.DecodeError as error:
            raise TransferError(f"the peer does not speak this protocol: {error}") from None

    def read_into(self, buffer: memoryview) -> None:
        while buffer:
            received = self.socket.recv_into(buffer, 0, socket.MSG_WAITALL)
            if not received:
                raise TransferError("the peer closed the connection")
            buffer = buffer[received:]

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        self.read_into(memoryview(buffer))
        return buffer

    def interrupt(self) -> None:
        """Fail whatever another thread is waiting for."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)


class Reader(Protocol):
    def read(self, runs: list[Run]) -> None:
        """Whether it returns or raises, nothing more will be written to the targets."""

    def close(self) -> None: ...


class Transport(Protocol):
    """Built over one pool. Each pair's methods run on that pair's own thread, and may block."""

    def serve(self, channel: Channel) -> None:
        """Be the source for one reader, until it leaves."""

    def open(self, channel: Channel) -> Reader: ...
