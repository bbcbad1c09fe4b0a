"""Chooses where a request runs, by predicted time alone."""

import math
from dataclasses import dataclass
from heapq import nsmallest
from operator import attrgetter
from typing import NamedTuple

from twinpool.coordinator.request import Request
from twinpool.coordinator.roster import Roster
from twinpool.coordinator.view import Claim, Prompt, WorkerView
from twinpool.protocol.cost import Work, decode_work, tightest
from twinpool.protocol.hashing import BlockHash, blocks_for, reserved_blocks, reusable_blocks
from twinpool.protocol.messages import Role
from twinpool.protocol.settings import LocalPrefill

# An answer's length is unknown, so a home's step time is weighed over at most this many tokens.
EXPECTED_OUTPUT = 128
# In a large pool only this many of the least loaded workers are priced, and the best cache.
SHORTLIST = 2


@dataclass(slots=True)
class Option:
    """One worker's terms for one request."""

    worker: WorkerView
    cached_blocks: int
    new_blocks: int
    prompt: Prompt
    ahead_tokens: int
    ahead_s: float
    busy_s: float

    @property
    def ttft_s(self) -> float:
        return self.busy_s + self.ahead_s + self.prompt.prefill_s

    @property
    def starts_soon(self) -> bool:
        """With more than a step's work ahead, a prompt is better kept where it can be rerouted."""
        return self.ahead_tokens <= self.worker.cost.buckets[-1]


class Route(NamedTuple):
    home: Option
    source: Option | None
    ttft_s: float
    total_s: float

    def claims(self, request: Request) -> list[tuple[WorkerView, Claim]]:
        home, source = self.home, self.source
        prompt = None if source else home.prompt
        claim = Claim(home.new_blocks, len(request.tokens), _likely_len(request), prompt)
        claims = [(home.worker, claim)]
        if source:
            claims.append((source.worker, Claim(source.new_blocks, 0, 0, source.prompt)))
        return claims


class Router:
    def __init__(self, roster: Roster, local_prefill: LocalPrefill) -> None:
        self._roster, self._local_prefill = roster, local_prefill

    def route(self, request: Request, now_s: float) -> Route | None:
        """None if the request should stay in the queue for now."""
        pool = [] if request.avoid_transfer else self._roster.ready[Role.PREFILL]
        homes = self._roster.homes()
        if max(len(homes), len(pool)) > 2 * SHORTLIST:
            most = reusable_blocks(len(request.tokens), self._roster.block_size)
            hashes = request.hashes[:most]
            likely = _shortlist(homes, hashes, "context"), _shortlist(pool, hashes, "backlog_s")
            if route := self._best(request, *likely, pool, now_s):
                return route
            # Among hundreds of workers with no room, the few that have some are enough.
            homes = [each for each in homes if self._has_room(each, request, 0, True)][:8] or homes
        return self._best(request, homes, nsmallest(8, pool, attrgetter("backlog_s")), pool, now_s)

    def _best(
        self,
        request: Request,
        home_workers: list[WorkerView],
        source_workers: list[WorkerView],
        pool: list[WorkerView],
        now_s: float,
    ) -> Route | None:
        length = len(request.tokens)
        homes = self._options(home_workers, request, True, now_s)
        sources = self._options(source_workers, request, False, now_s) if homes else []
        routes = []
        for home in homes:
            decode_s = _decode_s(home.worker, request)
            pairs = [
                Route(home, source, source.ttft_s, source.ttft_s + wait_s + decode_s)
                for source in sources
                if (wait_s := _transfer_s(home, source, length)) is not None
            ]
            routes += pairs
            stranded = not any(
                length <= source.capacity.max_len and _link_speed(home.worker, source)
                for source in pool
            )
            if stranded or self._local_prefill is LocalPrefill.AUTO:
                local_s, steps = _local_prefill(home, request)
                if stranded or _may_skip_prefill_pool(steps, pairs):
                    routes.append(Route(home, None, local_s, local_s + decode_s))
        if not any((route.source or route.home).starts_soon for route in routes):
            return None
        return min(routes, key=lambda route: route.total_s)

    def _has_room(self, worker: WorkerView, request: Request, cached: int, as_home: bool) -> bool:
        # A cached block that nobody holds counts as free, which only its worker can tell.
        needed = self._blocks(worker, request, as_home) - (0 if request.was_refused else cached)
        if worker.refusing or worker.free_rows <= 0 or needed > worker.free_blocks:
            return False
        if not as_home:
            return len(request.tokens) <= worker.capacity.max_len
        context = worker.peak_context + _likely_len(request)
        return request.least_context <= worker.capacity.max_len and worker.cost.holds_itl(
            worker.rows + 1, context, request.job.itl_s, worker.load.itl_s
        )

    def _blocks(self, worker: WorkerView, request: Request, as_home: bool) -> int:
        length, block_size = len(request.tokens), self._roster.block_size
        if not as_home:
            return blocks_for(length, block_size)
        return reserved_blocks(
            length, min(request.job.max_len, worker.capacity.max_len), block_size
        )

    def _options(
        self, workers: list[WorkerView], request: Request, as_home: bool, now_s: float
    ) -> list[Option]:
        length, block_size = len(request.tokens), self._roster.block_size
        options = []
        for worker in workers:
            cached = worker.cached_blocks(request.hashes, reusable_blocks(length, block_size))
            if not self._has_room(worker, request, cached, as_home):
                continue
            blocks = self._blocks(worker, request, as_home)
            start = cached * block_size
            prompt = Prompt(request.order, length - start, worker.cost.prefill_s(start, length))
            ahead_tokens, ahead_s = worker.ahead_of(request.order)
            busy_s = max(0.0, worker.free_at_s - now_s)
            options.append(
                Option(worker, cached, blocks - cached, prompt, ahead_tokens, ahead_s, busy_s)
            )
        return options


def _shortlist(pool: list[WorkerView], hashes: list[BlockHash], load: str) -> list[WorkerView]:
    """The least loaded workers, and the least loaded of those with the longest cached prefix."""
    if len(pool) <= 2 * SHORTLIST:
        return pool
    holders: list[WorkerView] = []
    low, high = 0, len(hashes)
    depth = 0  # The first block rules most workers out, and often all.
    while low < high:
        block_hash = hashes[depth]
        if deeper := [each for each in holders or pool if block_hash in each.cached]:
            holders, low = deeper, depth + 1
        else:
            high = depth
        depth = (low + high) // 2
    chosen = nsmallest(SHORTLIST, pool, attrgetter(load)) + nsmallest(1, holders, attrgetter(load))
    return list(dict.fromkeys(chosen))


def _may_skip_prefill_pool(steps: float, pairs: list[Route]) -> bool:
    """A prompt that needs several steps' slack stays local only if the prefill pool is busy."""
    if math.isinf(steps):
        return False
    return steps <= 1 or all(pair.source and pair.source.ahead_tokens for pair in pairs)


def _likely_len(request: Request) -> int:
    return request.job.likely_len or request.job.max_len


def _link_speed(reader: WorkerView, source: WorkerView) -> float:
    link = reader.links.get(source.id)
    return link.gb_per_s * 1e9 if link else 0.0


def _transfer_s(home: Option, source: Option, length: int) -> float | None:
    """What the decode worker waits after the first token. Earlier chunks move meanwhile."""
    speed = _link_speed(home.worker, source.worker)
    if not speed:
        return None
    capacity = home.worker.capacity
    blocks = blocks_for(length, capacity.block_size) - home.cached_blocks
    last_chunk = blocks_for(source.worker.cost.buckets[-1], capacity.block_size)
    block_s = capacity.block_bytes / speed
    return max(min(blocks, last_chunk) * block_s, blocks * block_s - source.prompt.prefill_s)


def _decode_s(worker: WorkerView, request: Request) -> float:
    work = decode_work(worker.rows + 1, worker.context + len(request.tokens))
    return worker.cost.step_s(work) * min(
        request.job.max_len - len(request.tokens), EXPECTED_OUTPUT
    )


def _local_prefill(home: Option, request: Request) -> tuple[float, float]:
    """The TTFT, and the steps it takes, in the slack under the worker's ITL target."""
    worker, cost = home.worker, home.worker.cost
    decoding = decode_work(worker.rows, worker.context) if worker.rows else Work()
    budget_s = cost.step_budget_s(decoding, tightest(request.job.itl_s, worker.load.itl_s))
    tokens = home.ahead_tokens + home.prompt.tokens
    depth = max(0, len(request.tokens) - min(home.prompt.tokens, tokens) // 2 - 1)
    chunk = cost.largest_chunk(decoding, depth, tokens, budget_s)
    if not worker.rows:
        return home.ttft_s, tokens / max(chunk, 1)
    if not chunk:
        return home.busy_s + tokens * budget_s, math.inf
    steps = tokens / chunk
    return home.busy_s + steps * cost.step_s(decoding.with_chunk(depth, chunk)), steps
