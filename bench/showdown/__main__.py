"""Runs the parts that are still owed, for as long as fits in one sitting, and prints the table."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from twinpool.bench.showdown.parts import Figures, Part, all_parts
from twinpool.bench.showdown.rig import Rig
from twinpool.bench.showdown.table import goodput_rows, table_rows
from twinpool.bench.tables import print_table

SITTING_S, GRACE_S = 540.0, 30.0


class Saved(msgspec.Struct):
    version: int = 1
    parts: dict[str, Figures] = {}


@contextmanager
def _left_owed() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # GPU time is scarce: whatever broke, measure the rest.
        print(f"Failed, and still owed: {error!r}", flush=True)


def sit(rig: Rig, parts: list[Part], clock: Callable[[], float] = time.monotonic) -> Saved:
    """Saves after every part. One that fails stays owed, and does not hold up the rest."""
    path, end_s = rig.results / "figures.json", clock() + SITTING_S
    saved = msgspec.json.decode(path.read_bytes(), type=Saved) if path.exists() else Saved()

    def measure(part: Part) -> None:
        if clock() + part.seconds <= end_s:
            print(f"Measuring: {part.name}", flush=True)
            saved.parts[part.name] = part.measure(rig)
            path.write_bytes(msgspec.json.format(msgspec.json.encode(saved)))

    rig.deadline_s = end_s + GRACE_S
    owed = [part for part in parts if part.name not in saved.parts]
    for server, members in groupby(owed, key=lambda part: part.server):
        group = list(members)
        if clock() + (server.start_s if server else 0) + group[0].seconds > end_s:
            break
        with _left_owed(), rig.serving(server):
            for part in group:
                with _left_owed():
                    measure(part)
    return saved


def main(
    referee: Annotated[Path, typer.Argument(exists=True, file_okay=False, resolve_path=True)],
    results: Annotated[Path, typer.Argument(resolve_path=True)],
    only: Annotated[str, typer.Option(help="Run only the parts whose names contain this.")] = "",
) -> None:
    results.mkdir(parents=True, exist_ok=True)
    parts = all_parts()
    saved = sit(Rig(referee, results), [part for part in parts if only in part.name])
    print_table(("Measure", "Bar", "Goal", "Measured", ""), table_rows(saved.parts))
    print_table(
        ("Goodput, requests/s", "Ours", "vLLM's best", "Chunks tried", "Ratio"),
        goodput_rows(saved.parts),
    )
    if owed := [part.name for part in parts if part.name not in saved.parts]:
        print(f"{len(owed)} parts are still owed; run it again. Next: {owed[0]}")


if __name__ == "__main__":
    typer.run(main)
