"""One-sided reads through NIXL's UCX backend: RDMA, NVLink, CUDA IPC, shared memory or TCP."""

import os
import secrets
import time
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec import Struct
from torch import Tensor

from twinpool.kv_transfer.transport import Channel, Run, TransferError

# With no delay the progress thread spins a core. With one it sleeps until UCX has an event.
PROGRESS_WAKE_US = 100_000
POLL_S = 0.0002


class Region(Struct):
    """What a reader needs to address a source's pool."""

    metadata: bytes
    address: int
    device: int
    on_gpu: bool


class NixlTransport:
    def __init__(self, pool: Tensor, loopback: bool) -> None:
        if loopback:
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        for direction in ("TX", "RX"):  # The default segments hold TCP to a third of this speed.
            os.environ.setdefault(f"UCX_TCP_{direction}_SEG_SIZE", "256k")
        # UCX reads its settings on import. The package's wrapper cannot set the thread's delay.
        from nixl_cu13 import _bindings as nixl

        self.nixl: Any = nixl
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = PROGRESS_WAKE_US
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self.agent = nixl.nixlAgent(secrets.token_hex(8), config)
        self.agent.createBackend("UCX", {})
        self.block_bytes = pool[0].nbytes
        self.region = Region(b"", pool.data_ptr(), pool.device.index or 0, pool.is_cuda)
        whole = [(self.region.address, pool.nbytes, self.region.device, "")]
        self.agent.registerMem(nixl.nixlRegDList(self._memory_kind(self.region), whole), [])
        self.region.metadata = self.agent.getLocalMD()
        self._pool = pool  # Registered memory must outlive the agent.

    def serve(self, channel: Channel) -> None:
        channel.send(self.region)
        channel.receive(bytes)  # Reads need nothing from this thread, so wait for the close.

    def open(self, channel: Channel) -> "NixlReader":
        return NixlReader(self, channel.receive(Region))

    def descriptors(self, region: Region, spans: list[tuple[int, int]]) -> Any:
        table = np.full((len(spans), 3), region.device, dtype=np.uint64)
        table[:, :2] = np.array(spans, dtype=np.uint64) * np.uint64(self.block_bytes)
        table[:, 0] += np.uint64(region.address)
        return self.nixl.nixlXferDList(self._memory_kind(region), table)

    def _memory_kind(self, region: Region) -> Any:
        return self.nixl.VRAM_SEG if region.on_gpu else self.nixl.DRAM_SEG


class NixlReader:
    def __init__(self, transport: NixlTransport, remote: Region) -> None:
        self._transport, self._remote = transport, remote
        try:
            self._peer = transport.agent.loadRemoteMD(remote.metadata)
        except Exception as error:  # NIXL's errors share no base class of their own.
            raise TransferError(f"NIXL cannot reach the peer: {error}") from None

    def read(self, runs: list[Run]) -> None:
        transport = self._transport
        agent, nixl = transport.agent, transport.nixl
        local = transport.descriptors(transport.region, [(run.target, run.blocks) for run in runs])
        remote = transport.descriptors(self._remote, [(run.source, run.blocks) for run in runs])
        try:
            handle = agent.createXferReq(nixl.NIXL_READ, local, remote, self._peer, b"", [])
            try:
                status = agent.postXferReq(handle, b"")
                # A read cannot be cancelled, so this waits however long the peer is frozen.
                while status == nixl.NIXL_IN_PROG:
                    time.sleep(POLL_S)
                    status = agent.getXferStatus(handle)
            finally:
                agent.releaseXferReq(handle)
        except Exception as error:
            raise TransferError(f"the NIXL read failed: {error}") from None

    def close(self) -> None:
        # NIXL forgets a disconnected peer by itself.
        with suppress(self._transport.nixl.nixlNotFoundError):
            self._transport.agent.invalidateRemoteMD(self._peer)
