"""`twinpool check`, and what `--pools` means for the workers that `serve` starts with."""

from pathlib import Path
from typing import Annotated

import typer

from twinpool.protocol.messages import Role
from twinpool.protocol.pools import load_pools, pool_path


def check(
    folder: Annotated[Path, typer.Argument(help="Holds prefill.yaml and decode.yaml.")],
) -> None:
    """Check the pool files without starting anything."""
    for role, pool in load_pools(folder).items():
        measure = "TTFT" if role is Role.PREFILL else "ITL"
        print(
            f"{pool_path(folder, role).name}: p{pool.percentile:g} {measure} within "
            f"{pool.target_s * 1000:g} ms, on {pool.min_replicas} to {pool.max_replicas} replicas"
        )


def first_counts(folder: str, prefill: int | None, decode: int | None) -> tuple[int, int]:
    pools = load_pools(folder)
    return (
        pools[Role.PREFILL].min_replicas if prefill is None else prefill,
        pools[Role.DECODE].min_replicas if decode is None else decode,
    )
