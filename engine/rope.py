"""The table of rotary angles."""

import math

import torch
from torch import Tensor

from twinpool.protocol.model_config import ModelConfig, Rope


def cos_sin_table(config: ModelConfig, positions: int, device: torch.device) -> Tensor:
    """[position, head_dim] in float32: the cosines, then the sines."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = _scaled(1.0 / config.rope.rope_theta**exponents, config.rope).to(device)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32, device=device), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _scaled(frequencies: Tensor, rope: Rope) -> Tensor:
    if rope.rope_type == "default":
        return frequencies
    slowed = frequencies / rope.factor
    if rope.rope_type == "linear":
        return slowed
    # llama3 slows the dimensions that turn few times in the original context, and keeps the rest.
    turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(slowed, frequencies, kept.clamp(0, 1))
