"""Sweep the attention kernels' tiles on a GPU, for the table in `kernels/tuning.py`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import partial

import torch
from triton.runtime.errors import OutOfResources

from twinpool.bench import kernel_attention as cases
from twinpool.bench.kernel_attention import LLAMA_8B, MAX_ROWS, Case, Workload
from twinpool.bench.kernel_timing import time_us
from twinpool.kernels.attention import TritonAttention
from twinpool.kernels.launch import gpu_of
from twinpool.kernels.tuning import Tiles, Tuning

# A candidate must beat the shipped tiles by more than two timings of the same tiles differ.
MIN_GAIN = 1.01

DECODE_TILES = tuple(
    Tiles(16, keys, warps, stages, per_sm)
    for keys, warps, stages, most in [(64, 2, 2, 4), (64, 4, 2, 3), (64, 4, 5, 3), (32, 2, 5, 4)]
    for per_sm in (2, most)
)
PREFIX_TILES = (
    Tiles(32, 64, 4, 3, 3),
    Tiles(64, 64, 4, 3, 2),
    Tiles(64, 64, 4, 5, 2),
    Tiles(128, 64, 8, 5, 1),
)
PREFILL_TILES = (
    Tiles(64, 64, 4, 3, 2),
    Tiles(64, 64, 4, 5, 2),
    Tiles(128, 32, 4, 5, 2),
    Tiles(128, 64, 4, 2, 2),
    Tiles(128, 64, 8, 5, 1),
    Tiles(128, 128, 8, 3, 1),
    Tiles(64, 64, 4, 2, 2, tma=True),
    Tiles(128, 64, 4, 2, 2, tma=True),
    Tiles(128, 64, 4, 3, 2, tma=True),
    Tiles(128, 64, 8, 5, 1, tma=True),
)

Measure = Callable[[Tuning, Sequence[Case]], float]


def sweep(shipped: Tuning, measure: Measure, *, has_tma: bool) -> Tuning:
    """Improve one kernel's tiles at a time, each on the cases that it serves."""
    prefill = [tiles for tiles in PREFILL_TILES if has_tma or not tiles.tma]

    def fastest(options: Sequence[Tuning], timed_on: Sequence[Case], current: Tuning) -> Tuning:
        times = {option: measure(option, timed_on) * MIN_GAIN for option in options}
        times[current] = measure(current, timed_on)
        return min(times, key=times.__getitem__)

    best = shipped
    best = fastest([replace(best, decode=t) for t in DECODE_TILES], cases.DECODE_CASES, best)
    best = fastest([replace(best, prefix=t) for t in PREFIX_TILES], cases.SHARED_CASES, best)
    best = fastest([replace(best, long_prefill=t) for t in prefill], cases.LONG_PREFILL_CASES, best)
    return fastest(
        [replace(best, short_prefill=t) for t in prefill], cases.SHORT_PREFILL_CASES, best
    )


def table_entry(arch: int, tuning: Tuning) -> str:
    lines = [f"        {field.name}={getattr(tuning, field.name)!r}," for field in fields(tuning)]
    return "\n".join([f"    {arch}: Tuning(", *lines, "    ),"])


def tuned_entry(device: torch.device) -> str:
    if device.type != "cuda":
        raise ValueError("tuning needs a GPU")
    major, minor = torch.cuda.get_device_capability(device)
    best = sweep(gpu_of(device).tuning, partial(_mean_time_us, device), has_tma=major >= 9)
    return table_entry(10 * major + minor, best)


def _mean_time_us(device: torch.device, tuning: Tuning, timed_on: Sequence[Case]) -> float:
    """The geometric mean, or infinity for tiles that do not fit on this GPU."""
    gpu, product = replace(gpu_of(device), tuning=tuning), 1.0
    for case in timed_on:
        work = Workload(case, LLAMA_8B, device)
        attention = TritonAttention(work.kv, work.table, LLAMA_8B.heads, MAX_ROWS, gpu)
        try:
            product *= time_us(work.ours(attention), work.copies, device)
        except OutOfResources:
            return math.inf
    return product ** (1 / len(timed_on))
