"""Attention of decode tokens to a prefix that they share. The launcher is in `attention`.

A tile's rows are the queries of several tokens, so the prefix is read once for all of them. The
kernel only stores pieces: the decode kernel, which runs next, merges them with its own.

Bytes moved: each prefix's keys and values, once for every tile of its tokens.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import triton
import triton.language as tl

from twinpool.kernels.attention_tile import (
    accumulate,
    head_mask,
    head_offsets,
    load_kv,
    new_softmax,
    store_piece,
)
from twinpool.kernels.batch import Batch
from twinpool.kernels.launch import await_inputs

PREFIX_WORDS = 6
_WORDS = tl.constexpr(PREFIX_WORDS)


@dataclass(slots=True)
class Sharing:
    """The decode tokens that share a prefix, group after group, with each group's size and
    prefix length."""

    tokens: np.ndarray
    sizes: np.ndarray
    lengths: np.ndarray

    @property
    def saved_positions(self) -> int:
        return int((self.sizes - 1) @ self.lengths)


def find_sharing(batch: Batch, table_rows: int, block_size: int, keys: int) -> Sharing:
    """The groups with at least two decode tokens, their prefixes cut to whole tiles of `keys`."""
    blocks, members = zip(*batch.prefix_groups, strict=True)
    token_of = np.full(table_rows, -1)
    token_of[batch.rows[: batch.decode_count]] = np.arange(batch.decode_count)
    tokens = token_of[np.fromiter(chain.from_iterable(members), np.int64)]
    group = np.arange(len(blocks)).repeat(np.fromiter(map(len, members), np.int64))
    lengths = np.array(blocks) * block_size // keys * keys
    # The decode kernel does the merging, so a token needs a position beyond the prefix.
    present = (tokens >= 0) & (batch.positions[tokens] >= lengths[group])
    sizes = np.bincount(group[present], minlength=len(blocks))
    kept = (sizes > 1) & (lengths > 0)
    return Sharing(tokens[present & kept[group]], sizes[kept], lengths[kept])


def plan_prefixes(
    sharing: Sharing,
    rows: np.ndarray,
    tile_tokens: int,
    keys: int,
    programs: int,
    items: np.ndarray,
) -> tuple[int, np.ndarray]:
    """Write the work items, and return their number and each group's number of pieces.

    An item is one piece of a prefix for one tile of its tokens.
    """
    sizes, steps = sharing.sizes, sharing.lengths // keys
    tiles = (sizes + (tile_tokens - 1)) // tile_tokens
    pieces = np.minimum(np.maximum(steps * programs // int(tiles @ steps), 1), steps)
    counts = tiles * pieces
    group = np.arange(len(sizes)).repeat(counts)
    cuts, steps = pieces[group], steps[group]
    tile, piece = np.divmod(np.arange(len(group)) - (counts.cumsum() - counts)[group], cuts)
    skipped = tile * tile_tokens
    first_member = (sizes.cumsum() - sizes)[group] + skipped
    fields = items[: len(group)].T
    fields[0] = first_member
    fields[1] = np.minimum(sizes[group] - skipped, tile_tokens)
    fields[2] = rows[sharing.tokens[first_member]]
    fields[3] = steps * piece // cuts * keys
    fields[4] = steps * (piece + 1) // cuts * keys
    fields[5] = piece
    return len(group), pieces


@triton.jit(do_not_specialize=["count_ptr", "items_ptr", "members_ptr", "layer"])
def prefix_kernel(
    q_ptr: tl.tensor,
    kv_ptr: tl.tensor,
    table_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    layer: tl.tensor,
    stride_q: tl.tensor,
    count_ptr: tl.tensor,
    items_ptr: tl.tensor,
    members_ptr: tl.tensor,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`members_ptr` holds a (token, first slot) pair for each token that shares a prefix."""
    await_inputs(EARLY)
    for item in range(tl.program_id(1), tl.load(count_ptr), tl.num_programs(1)):
        fields_ptr = items_ptr + item * _WORDS
        first_member, size = tl.load(fields_ptr), tl.load(fields_ptr + 1)
        blocks_ptr = table_ptr + tl.load(fields_ptr + 2) * L.stride_table
        begin, end = tl.load(fields_ptr + 3), tl.load(fields_ptr + 4)
        nth, member = tl.arange(0, ROWS) // L.group, tl.arange(0, ROWS) % L.group
        valid = nth < size
        pair_ptrs = members_ptr + 2 * (first_member + nth)
        token = tl.load(pair_ptrs, valid, other=0)
        slot = tl.load(pair_ptrs + 1, valid, other=0) + tl.load(fields_ptr + 5)
        q_ptrs = q_ptr + head_offsets(token, member, stride_q, L)
        q = tl.load(q_ptrs, head_mask(valid, L), other=0.0)
        top, total, acc = new_softmax(ROWS, L)
        for start in range(begin, end, KEYS):
            k, v = load_kv(kv_ptr, blocks_ptr, layer, start, None, L, KEYS)
            top, total, acc = accumulate(top, total, acc, q, k, v, None, L)
        result, lse = acc / total[:, None], top + tl.log2(total)
        store_piece(pieces_ptr, lse_ptr, slot, member, valid, result, lse, L, L.padded_group)
