"""What one replayed request's client saw."""

import math
from collections.abc import Callable

from twinpool.bench.simulation.clock import Clock
from twinpool.coordinator.request import Finish, RequestError
from twinpool.protocol.cost import Targets

# One gap in a hundred, and at least one, may run over the target, by up to this factor.
STALL_FACTOR = 4


class Outcome:
    def __init__(self, clock: Clock, on_end: Callable[["Outcome"], None]) -> None:
        self._clock, self._on_end = clock, on_end
        self.arrival_s = self._last_s = clock.now_s
        self.ttft_s = math.inf
        self.gaps_s: list[float] = []
        self.served = self.refused = False

    def on_token(self, token: int, finish: Finish | None) -> bool:
        now_s = self._clock.now_s
        if self.ttft_s == math.inf:
            self.ttft_s = now_s - self.arrival_s
        else:
            self.gaps_s.append(now_s - self._last_s)
        self._last_s = now_s
        if finish:
            self.served = True
            self._on_end(self)
        return False

    def on_run(self, first_gap_s: float, later_gaps_s: list[float], last_s: float) -> None:
        self.gaps_s.append(first_gap_s)
        self.gaps_s += later_gaps_s
        self._last_s = last_s

    def on_error(self, error: RequestError) -> None:
        self.refused = True
        self._on_end(self)

    def holds_itl(self, itl_s: float) -> bool:
        worst_s = max(self.gaps_s, default=0.0)
        if worst_s <= itl_s:
            return True
        late = len([gap_s for gap_s in self.gaps_s if gap_s > itl_s])
        return late <= max(1, len(self.gaps_s) // 100) and worst_s <= STALL_FACTOR * itl_s

    def good(self, targets: Targets) -> bool:
        return self.served and self.ttft_s <= targets.ttft_s and self.holds_itl(targets.itl_s)
