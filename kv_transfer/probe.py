"""The checked, timed transfer that a pair makes before it is used."""

import threading
import time

import torch
from torch import Tensor

from twinpool.kv_transfer.transport import Reader, Run, TransferError

# Enough for a figure near the link's real speed. Half holds a pattern, and half receives it.
PROBE_AREA_BYTES = 16 << 20
LOCK_WAIT_S = 5.0


class Probe:
    def __init__(self, pool: Tensor, first_block: int) -> None:
        self.blocks = (len(pool) - first_block) // 2
        self.first_block = first_block
        area = pool[first_block : first_block + 2 * self.blocks].view(-1).view(torch.int32)
        self._pattern, self._landing = area.chunk(2)
        torch.arange(1, len(self._pattern) + 1, out=self._pattern)
        self._lock = threading.Lock()
        self._wait_for_device()

    def gb_per_s(self, reader: Reader, source_block: int) -> float:
        # A frozen peer may never let go. Every peer has the same pattern, so sharing is harmless.
        locked = self._lock.acquire(timeout=LOCK_WAIT_S)
        try:
            # The first read also pays for setting the path up.
            return max(self._read(reader, source_block) for _ in range(3))
        finally:
            if locked:
                self._lock.release()

    def _read(self, reader: Reader, source_block: int) -> float:
        self._landing.zero_()
        self._wait_for_device()
        started_s = time.perf_counter()
        reader.read([Run(source_block, self.first_block + self.blocks, self.blocks)])
        seconds = time.perf_counter() - started_s
        if not torch.equal(self._landing, self._pattern):
            raise TransferError("the test transfer delivered wrong bytes")
        return self._landing.nbytes / seconds / 1e9

    def _wait_for_device(self) -> None:
        if self._pattern.is_cuda:
            torch.cuda.current_stream(self._pattern.device).synchronize()
