"""What every launcher knows about the GPU, and how one kernel follows another."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from twinpool.kernels.tuning import TUNINGS, Tuning


@dataclass(frozen=True, slots=True)
class Gpu:
    processors: int
    tuning: Tuning


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type == "cpu":  # Triton's interpreter.
        return Gpu(4, TUNINGS[80])
    properties = torch.cuda.get_device_properties(device)
    tuning = TUNINGS.get(10 * properties.major + properties.minor, TUNINGS[80])
    return Gpu(properties.multi_processor_count, tuning)


def launch_options(device: torch.device) -> dict[str, Any]:
    """Keyword arguments for a kernel that begins with `await_inputs(EARLY)`."""
    early = gpu_of(device).tuning.early_launch
    return {"EARLY": early, "launch_pdl": early, "enable_fp_fusion": True}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Wait for the kernel before, then let the next one start up behind this one.

    Every program must call this before it touches memory. Stream order then holds as usual,
    and only the launch latency overlaps.
    """
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
