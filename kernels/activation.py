"""The gated activation between an MLP's two matrix products."""

import torch.nn.functional as F
from torch import Tensor


def silu_mul_twin(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate.float()).mul_(up).to(gate_up.dtype)
