"""Sizes a cluster on a trace's busiest window, and checks the answer on the whole trace."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from twinpool.bench.planning.balanced import Balanced
from twinpool.bench.planning.limits import explained, hopeless
from twinpool.bench.planning.search import Search
from twinpool.bench.planning.window import busiest_window
from twinpool.bench.simulation.replay import Split
from twinpool.bench.traces import TraceRequest
from twinpool.protocol.cost import Targets
from twinpool.protocol.errors import SetupError
from twinpool.protocol.profile_file import Origin, ProfileFile

# A cluster that holds the busiest window is seldom far from holding the rest.
LAST_GROWTH = 1.1


class Window(Struct):
    start_s: float
    end_s: float
    requests: int
    attainment: float


class Colocated(Struct):
    gpus: int
    attainment: float  # In the window.
    wins: bool


class Plan(Struct, kw_only=True):
    """This is the JSON format."""

    version: int = 1
    prefill: int
    decode: int
    gpus: int
    attainment: float
    gpu_hours: float
    requests: int
    targets: Targets
    profile: str
    profile_origin: Origin
    window: Window
    colocated: Colocated | None
    balanced: Balanced | None = None


def make_plan(
    trace: Sequence[TraceRequest],
    profile: ProfileFile,
    targets: Targets,
    goal: float,
    most_gpus: int,
    say: Callable[[str], None],
) -> Plan:
    unreachable = f"no cluster reaches {goal * 100:g}% attainment"
    causes = hopeless(trace, profile, targets)
    if causes.count(None) / len(trace) < goal:
        raise SetupError(f"{unreachable}: even on idle workers, {explained(causes)}")
    part = busiest_window(trace, profile.cost, targets.ttft_s)
    window = trace[part]
    # The window may hold more than its share of hopeless requests, which no size would cure.
    possible = causes[part].count(None) / len(window) * len(trace) / causes.count(None)
    search = Search(window, profile, targets, goal * min(possible, 1.0), most_gpus, say)

    start_s, end_s = window[0].arrival_s, window[-1].arrival_s
    say(f"Searching on {len(window):,} requests, from {start_s:,.0f} s to {end_s:,.0f} s")
    guess = search.guess()
    split = search.smallest(guess) if most_gpus > 1 else None
    alone = search.smallest(Split(0, (split or guess).gpus))
    if not (found := split or alone):
        raise SetupError(f"{unreachable}: {search.obstacle}")

    whole = search
    if len(window) < len(trace):
        say(f"Checking on all {len(trace):,} requests")
        whole = Search(trace, profile, targets, goal, most_gpus, say)
    if not (answer := whole.grown(found, LAST_GROWTH)):
        raise SetupError(f"{unreachable}: {whole.obstacle}")
    search.holds(answer)
    wins = bool(alone and (not split or alone.gpus < split.gpus))
    return Plan(
        prefill=answer.prefill,
        decode=answer.decode,
        gpus=answer.gpus,
        attainment=whole.attainment[answer],
        gpu_hours=answer.gpus * (trace[-1].arrival_s - trace[0].arrival_s) / 3600,
        requests=len(trace),
        targets=targets,
        profile=profile.description,
        profile_origin=profile.origin,
        window=Window(start_s, end_s, len(window), search.attainment[answer]),
        colocated=Colocated(alone.gpus, search.attainment[alone], wins) if alone else None,
    )
