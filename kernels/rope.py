"""Rotary position embedding, fused with the write of K and V into the pool."""

import torch
from torch import Tensor


def rope_write_kv_twin(
    qkv: Tensor,
    cos_sin: Tensor,
    rows: Tensor,
    positions: Tensor,
    table: Tensor,
    kv: Tensor,
    layer: int,
) -> Tensor:
    _, kv_heads, _, _, block_size, dim = kv.shape
    heads = qkv.unflatten(1, (-1, dim))
    cos, sin = cos_sin.index_select(0, positions).unsqueeze(1).chunk(2, dim=-1)
    low, high = heads[:, :-kv_heads].chunk(2, dim=-1)
    new_low = torch.addcmul(low * cos, high, sin, value=-1)
    high.copy_(torch.addcmul(high * cos, low, sin))
    low.copy_(new_low)
    new_kv = heads[:, -2 * kv_heads :].unflatten(1, (2, kv_heads)).transpose(1, 2)
    kv[table[rows, positions // block_size], :, layer, :, positions % block_size] = new_kv
    return heads[:, : -2 * kv_heads]
