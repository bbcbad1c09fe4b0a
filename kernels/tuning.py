"""The shipped kernel configurations, by GPU architecture.

They are stated for 16-bit heads of 128 dimensions. `twinpool bench kernels --tune` prints an
entry for the card that it runs on. An architecture with no entry takes sm_80's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Tiles:
    """How one attention kernel cuts its work.

    A program multiplies `rows` (token, query head) pairs by `keys` positions at a time. `per_sm`
    programs fit on a multiprocessor together. Triton spends half of the `stages` on the block
    table lookup, so it takes 3 to load one tile ahead and 5 to load two.
    """

    rows: int
    keys: int
    warps: int
    stages: int
    per_sm: int
    tma: bool = False

    def fitted(self, group: int, dim: int, itemsize: int) -> "Tiles":
        """Shrunk until wider heads or float32 fit. `group` and `dim` are powers of two."""
        tiles = self
        if itemsize == 4:
            tiles = Tiles(min(self.rows, 32), 32 if dim <= 128 else 16, 4, 1, self.per_sm)
        elif dim > 128:
            rows = min(self.rows, 16 * self.warps)
            tiles = Tiles(rows, 32, max(self.warps, 4), min(self.stages, 3), self.per_sm)
        return replace(tiles, rows=max(tiles.rows, group))


@dataclass(frozen=True, slots=True)
class Tuning:
    decode: Tiles
    prefix: Tiles
    short_prefill: Tiles
    """For steps with about one program per multiprocessor, or fewer."""
    long_prefill: Tiles
    early_launch: bool
    """Programmatic dependent launch, which needs sm_90."""
    min_prefill_piece: int = 1024
    """Positions. A shorter piece of a prefill tile's context would not repay its merge."""
    min_sharing_rows: int = 8
    """Smaller steps leave out the shared-prefix kernel, and so a launch in every layer."""
    min_shared_bytes: int = 16 << 20
    """The reads that sharing must save in a layer to repay the extra pass."""


TUNINGS: Mapping[int, Tuning] = {
    80: Tuning(
        decode=Tiles(rows=16, keys=64, warps=2, stages=2, per_sm=4),
        prefix=Tiles(rows=64, keys=64, warps=4, stages=3, per_sm=2),
        short_prefill=Tiles(rows=64, keys=64, warps=4, stages=3, per_sm=2),
        long_prefill=Tiles(rows=128, keys=64, warps=8, stages=5, per_sm=1),
        early_launch=False,
    ),
    90: Tuning(
        decode=Tiles(rows=16, keys=64, warps=2, stages=2, per_sm=4),
        prefix=Tiles(rows=64, keys=64, warps=4, stages=5, per_sm=2),
        short_prefill=Tiles(rows=128, keys=64, warps=8, stages=5, per_sm=1),
        long_prefill=Tiles(rows=128, keys=64, warps=4, stages=2, per_sm=2, tma=True),
        early_launch=True,
    ),
}
