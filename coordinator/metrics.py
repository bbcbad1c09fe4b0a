"""The coordinator's numbers, and those that workers report, in Prometheus's terms."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from twinpool.coordinator.dispatcher import Dispatcher
from twinpool.coordinator.stats import Histogram
from twinpool.coordinator.view import WorkerView
from twinpool.protocol.control import WorkerState
from twinpool.protocol.messages import Role

WORKER_GAUGES: dict[str, tuple[str, Callable[[WorkerView], float]]] = {
    "blocks": ("Blocks in the KV pool.", lambda worker: worker.capacity.blocks),
    "blocks_held": ("Blocks in use, not merely cached.", lambda worker: worker.load.blocks_held),
    "blocks_quarantined": (
        "Blocks that an abandoned pull may still write.",
        lambda worker: worker.load.blocks_quarantined,
    ),
    "leases": ("Open leases.", lambda worker: worker.load.leases),
    "pulls": ("Pulls waiting or open.", lambda worker: worker.load.pulls),
    "rows": ("Requests that generate here.", lambda worker: worker.load.rows),
    "prompts": ("Prompts waiting or running.", lambda worker: len(worker.load.prompts)),
}
WORKER_COUNTERS = {
    "steps": "Steps launched.",
    "step_seconds": "Time that the device spent in steps.",
    "prefill_tokens": "Prompt tokens computed.",
    "decode_tokens": "Decode rows computed.",
    "preemptions": "Requests given back for lack of memory.",
    "kv_bytes_received": "KV bytes pulled.",
    "pull_seconds": "Time with a pull open, summed over peers.",
    "hand_off_seconds": "Time from each prompt's last chunk until it could decode.",
    "pulls_failed": "Transfers that failed, timed out or were not confirmed.",
    "kv_mismatches": "Pulls whose checksums differed from the source's.",
    "leases_expired": "Leases that ran out before their reader finished.",
}


class ClusterCollector(Collector):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._workers()
        yield self._links()

    def _requests(self) -> Iterator[Metric]:
        dispatcher, stats = self._dispatcher, self._dispatcher.stats
        yield GaugeMetricFamily("twinpool_requests_queued", "Not placed.", len(dispatcher.queue))
        yield GaugeMetricFamily("twinpool_requests_running", "Placed.", len(dispatcher.attempts))
        yield by_label("twinpool_requests", "Ended requests.", "outcome", stats.outcomes)
        yield by_label("twinpool_retries", "Attempts started again.", "cause", stats.retries)
        for name, meaning, value in (
            ("prompt", "Prompt tokens.", stats.prompt_tokens),
            ("cached", "Prompt tokens that a cache supplied.", stats.cached_tokens),
            ("generated", "Tokens committed.", stats.generated_tokens),
        ):
            yield CounterMetricFamily(f"twinpool_{name}_tokens", meaning, value)
        yield histogram("twinpool_ttft_seconds", "Arrival to first token.", stats.ttft_s)
        yield histogram("twinpool_itl_seconds", "Gaps between tokens.", stats.itl_s)
        yield histogram("twinpool_request_seconds", "Arrival to end.", stats.request_s)

    def _workers(self) -> Iterator[Metric]:
        workers = list(self._dispatcher.roster.workers.values())
        counts = Counter((worker.role, worker.state) for worker in workers)
        pools = GaugeMetricFamily("twinpool_workers", "Workers.", labels=["pool", "state"])
        for role in Role:
            for state in WorkerState:
                pools.add_metric([role, state], counts[role, state])
        yield pools
        labels = ["pool", "worker"]
        for name, (meaning, read) in WORKER_GAUGES.items():
            gauge = GaugeMetricFamily(f"twinpool_worker_{name}", meaning, labels=labels)
            for worker in workers:
                gauge.add_metric([worker.role, worker.id], read(worker))
            yield gauge
        for name, meaning in WORKER_COUNTERS.items():
            counter = CounterMetricFamily(f"twinpool_worker_{name}", meaning, labels=labels)
            for worker in workers:
                counter.add_metric([worker.role, worker.id], getattr(worker.load.counters, name))
            yield counter

    def _links(self) -> Metric:
        meaning, labels = (
            "Each pair's measured speed; 0 if it is down.",
            ["worker", "peer", "transport"],
        )
        speeds = GaugeMetricFamily("twinpool_link_gb_per_second", meaning, labels=labels)
        for worker in self._dispatcher.roster.workers.values():
            for link in worker.links.values():
                speeds.add_metric([worker.id, link.peer, link.transport or "none"], link.gb_per_s)
        return speeds


def by_label(name: str, meaning: str, label: str, counts: Counter[str]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def histogram(name: str, meaning: str, source: Histogram) -> Metric:
    bounds = [*map(str, source.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(source.counts), strict=True))
    return HistogramMetricFamily(name, meaning, buckets, source.total)
