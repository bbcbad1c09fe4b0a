"""RMSNorm, alone and fused with the residual add."""

import torch
from torch import Tensor


def rms_norm_twin(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    scale = wide.square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    return torch.mul(wide, scale).mul_(weight).to(x.dtype)


def add_rms_norm_twin(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm_twin(residual.add_(x), weight, eps)
