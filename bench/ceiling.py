"""What this device can do at best, measured rather than read from a datasheet."""

import msgspec
import torch

from twinpool.bench.kernel_timing import time_us


class Ceiling(msgspec.Struct, frozen=True):
    gb_per_s: float
    """Of a large copy, counting bytes read and bytes written."""
    tflop_per_s: float
    """Of a large matrix product: bfloat16 on a GPU, float32 on a CPU."""


def measure_ceiling(device: str) -> Ceiling:
    where = torch.device(device)
    on_gpu = where.type == "cuda"
    repeats = 4 if on_gpu else 1
    source = torch.rand((1 << 28) if on_gpu else (1 << 25), device=where)
    target = torch.empty_like(source)
    # Not `copy_`: in a CUDA graph that becomes a memcpy node, which need not run as a kernel.
    copy_us = time_us(lambda _: torch.neg(source, out=target), repeats, where)

    side, dtype = (8192, torch.bfloat16) if on_gpu else (1024, torch.float32)
    a, b, product = torch.randn(3, side, side, dtype=dtype, device=where)
    product_us = time_us(lambda _: torch.mm(a, b.T, out=product), repeats, where)
    return Ceiling(2 * source.nbytes / copy_us / 1e3, 2 * side**3 / product_us / 1e6)
