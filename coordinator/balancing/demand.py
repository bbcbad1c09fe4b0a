"""How much work the cluster has been asked for lately, from running totals.

Workers' counters cover every coordinator's requests, but only those that were served. This
coordinator's own totals also cover what it queued or refused.
"""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from twinpool.coordinator.dispatcher import Dispatcher
from twinpool.coordinator.view import WorkerView


class Demand(NamedTuple):
    prefill: float = 0.0  # Seconds of prompt work that arrive each second.
    prefill_variance_s: float = 0.0  # How much that work varies over a second: its burstiness.
    backlog_s: float = 0.0  # Prompt work that is waiting now.
    queued: int = 0
    placed_per_s: float = 0.0
    unplaced_per_s: float = 0.0  # Refused, or added to the queue.
    tokens_per_s: float = 0.0  # Generated.
    rows: float = 0.0  # The mean in all batches, less their waits for local prompts.
    row_context: float = 0.0
    row_peak_context: float = 0.0
    row_blocks: float = 0.0


@dataclass(slots=True)
class Interval:
    seconds: float
    offered_s: float
    arrived: float
    unplaced: float
    computed_s: float = 0.0
    tokens: float = 0.0
    decoding_row_s: float = 0.0
    rows: int = 0
    context: int = 0
    peak_context: int = 0
    blocks: int = 0


class Meter:
    def __init__(self, dispatcher: Dispatcher, now_s: float) -> None:
        self._dispatcher, self._read_s = dispatcher, now_s
        self._totals = self._own_totals()
        self._counters: dict[WorkerView, tuple[int, int, float]] = {}
        self._intervals: deque[Interval] = deque()

    def read(self, now_s: float, window_s: float) -> Demand:
        self._intervals.append(self._interval(now_s))
        while sum(each.seconds for each in self._intervals) > window_s + self._intervals[0].seconds:
            self._intervals.popleft()

        def total(name: str) -> float:
            return sum(getattr(each, name) for each in self._intervals)

        seconds, rows = total("seconds"), max(total("rows"), 1)
        work = max("offered_s", "computed_s", key=total)
        # Differences between neighbours, so that a trend does not pass for bursts.
        jumps = sum(
            (getattr(b, work) - getattr(a, work)) ** 2 for a, b in pairwise(self._intervals)
        )
        queue, workers = self._dispatcher.queue, self._dispatcher.roster.workers.values()
        return Demand(
            prefill=total(work) / seconds,
            prefill_variance_s=jumps / 2 / seconds,
            backlog_s=sum(each.prefill_s for each in queue) + sum(w.backlog_s for w in workers),
            queued=len(queue),
            placed_per_s=(total("arrived") - total("unplaced")) / seconds,
            unplaced_per_s=total("unplaced") / seconds,
            tokens_per_s=total("tokens") / seconds,
            rows=total("decoding_row_s") / seconds,
            row_context=total("context") / rows,
            row_peak_context=total("peak_context") / rows,
            row_blocks=total("blocks") / rows,
        )

    def _own_totals(self) -> tuple[float, int, int]:
        dispatcher, stats = self._dispatcher, self._dispatcher.stats
        arrived = stats.outcomes.total() + len(dispatcher.queue) + len(dispatcher.attempts)
        return stats.prefill_offered_s, arrived, stats.outcomes["refused"] + len(dispatcher.queue)

    def _interval(self, now_s: float) -> Interval:
        before, self._totals = self._totals, self._own_totals()
        offered_s, arrived, unplaced = (b - a for a, b in zip(before, self._totals, strict=True))
        interval = Interval(now_s - self._read_s, offered_s, arrived, unplaced)
        earlier, self._counters, self._read_s = self._counters, {}, now_s
        for worker in self._dispatcher.roster.workers.values():
            if worker.reports_seen:
                self._add(interval, worker, earlier.get(worker))
        return interval

    def _add(
        self, interval: Interval, worker: WorkerView, earlier: tuple[int, int, float] | None
    ) -> None:
        load, counters, chunk = worker.load, worker.load.counters, worker.cost.buckets[-1]
        now = counters.prefill_tokens, counters.decode_tokens, counters.step_seconds
        self._counters[worker] = now
        prefilled, decoded, busy_s = (b - a for a, b in zip(earlier or now, now, strict=True))
        prefill_s = prefilled * worker.cost.prefill_s(0, chunk) / chunk
        if not decoded:  # Then the time is known, and includes the attention of long prompts.
            prefill_s = max(prefill_s, busy_s)
        interval.computed_s += prefill_s
        interval.tokens += decoded
        if load.rows:
            interval.decoding_row_s += load.rows * max(0.0, interval.seconds - prefill_s)
            interval.rows += load.rows
            interval.context += load.context
            interval.peak_context += load.peak_context
            interval.blocks += load.blocks_held
