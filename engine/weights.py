"""Fills a model's tensors from safetensors files, one tensor at a time, or with random values."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from twinpool.protocol.errors import SetupError


def load_weights(targets: Mapping[str, Tensor], files: Iterable[Path]) -> None:
    missing = set(targets)
    for path in files:
        try:
            with safe_open(path, framework="pt") as shard:
                for name in missing.intersection(shard.keys()):
                    _fill(name, targets[name], shard.get_tensor(name))
                    missing.remove(name)
        except (SafetensorError, OSError) as error:
            raise SetupError(f"cannot read {path}: {error}") from None
    if missing:
        raise SetupError(f"the checkpoint lacks {min(missing)} ({len(missing)} tensors in all)")


def _fill(name: str, target: Tensor, stored: Tensor) -> None:
    if stored.shape != target.shape:
        raise SetupError(
            f"{name} has shape {list(stored.shape)}, but config.json implies {list(target.shape)}"
        )
    target.copy_(stored)


def randomise_weights(targets: Mapping[str, Tensor], device: torch.device) -> None:
    """The seed is fixed, so that every worker makes the same model."""
    generator = torch.Generator(device).manual_seed(0)
    for target in targets.values():
        if target.dim() == 1:
            target.fill_(1.0)
        else:
            target.normal_(std=0.02, generator=generator)


def weights_digest(targets: Mapping[str, Tensor]) -> str:
    """Hashes row and column sums of the bits, taken on the device: every byte, at memory speed."""
    digest = sha256()
    for target in targets.values():
        words = torch.atleast_2d(target).view(torch.int32)
        sums = [words.sum(dim, dtype=torch.int32) for dim in (0, 1)]
        digest.update(torch.cat(sums).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
