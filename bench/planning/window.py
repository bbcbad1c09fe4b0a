"""Cuts a trace down to what decides a cluster's size."""

from collections.abc import Sequence
from itertools import accumulate

from twinpool.bench.traces import TraceRequest
from twinpool.protocol.cost import CostProfile

LEAST_REQUESTS, MOST_REQUESTS = 1000, 4000
# In a shorter window, queues could swallow an overload that a longer one would show.
LEAST_TTFT_TARGETS = 15


def sped_up(trace: Sequence[TraceRequest], speedup: float) -> list[TraceRequest]:
    """It starts at zero."""
    first_s = trace[0].arrival_s
    return [each._replace(arrival_s=(each.arrival_s - first_s) / speedup) for each in trace]


def prefill_work_s(request: TraceRequest, cost: CostProfile) -> float:
    """In full steps, and with nothing cached."""
    tokens = request.prompt_tokens
    return tokens * (cost.bucket_s[-1] / cost.buckets[-1] + tokens / 2 * cost.attention_s)


def decode_work_s(request: TraceRequest, cost: CostProfile) -> float:
    """What its row adds to the steps that it is in."""
    context = request.prompt_tokens + request.output_tokens / 2
    return request.output_tokens * (cost.row_s + context * cost.context_s)


def busiest_window(trace: Sequence[TraceRequest], cost: CostProfile, ttft_s: float) -> slice:
    """The run of requests that brings the most work per second. A short trace is kept whole."""
    rate = len(trace) / max(trace[-1].arrival_s - trace[0].arrival_s, 1e-9)
    count = int(min(max(LEAST_REQUESTS, rate * LEAST_TTFT_TARGETS * ttft_s), MOST_REQUESTS))
    if 2 * count > len(trace):
        return slice(0, len(trace))
    work_s = [0.0, *accumulate(prefill_work_s(r, cost) + decode_work_s(r, cost) for r in trace)]

    def load(first: int) -> float:
        span_s = trace[first + count - 1].arrival_s - trace[first].arrival_s
        return (work_s[first + count] - work_s[first]) / (span_s + ttft_s)

    first = max(range(len(trace) - count + 1), key=load)
    return slice(first, first + count)
