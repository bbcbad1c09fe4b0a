from contextlib import contextmanager
from itertools import count

from twinpool.bench.showdown.__main__ import SITTING_S, sit
from twinpool.bench.showdown.parts import Part, all_parts
from twinpool.bench.showdown.rig import Server
from twinpool.bench.showdown.table import table_rows
from twinpool.protocol.errors import SetupError


class TimedRig:
    def __init__(self, results):
        self.results, self.now_s = results, 0.0

    @contextmanager
    def serving(self, server):
        self.now_s += server.start_s if server else 0
        yield


def taking_its_time(part, ran):
    def measure(rig):
        rig.now_s += part.seconds
        ran.append(part.name)
        return {"goodput": 1.0}

    return part._replace(measure=measure)


def test_sittings_stay_short_and_between_them_run_every_part_once(tmp_path):
    ran = []
    parts = [taking_its_time(part, ran) for part in all_parts()]
    for sitting in count():
        rig = TimedRig(tmp_path)
        saved = sit(rig, parts, lambda rig=rig: rig.now_s)
        assert rig.now_s <= SITTING_S and sitting < len(parts)
        if len(saved.parts) == len(parts):
            break
    assert sorted(ran) == sorted(part.name for part in parts)


def test_a_failed_part_stays_owed_and_the_next_still_runs(tmp_path):
    def fail(rig):
        raise SetupError("no")

    parts = [Part("first", Server(True), 1, fail), Part("second", None, 1, lambda rig: {"x": 1.0})]
    assert list(sit(TimedRig(tmp_path), parts).parts) == ["second"]


def test_the_table_takes_the_peers_best_chunk_for_each_workload():
    results = {"ours latency": {"token_ms": 6.0}, "ours idle": {"percent": 4.0}}
    for workload, ours, peers in (
        ("chat", 16, (8, 4, 2)),
        ("rag", 4, (1, 2, 1)),
        ("agent", 6, (0, 1, 3)),
    ):
        results[f"ours {workload} 15"] = {"goodput": ours}
        for chunk, goodput in zip((256, 384, 512), peers, strict=True):
            results[f"vllm-{chunk} {workload} 15"] = {"goodput": goodput}
    rows = {row[0]: row[3:] for row in table_rows(results)}
    assert rows["Goodput at 15 ms over vLLM's"] == ("2.00", "goal met")
    assert rows["Goodput at 50 ms over vLLM's"] == ("", "not measured")
    assert rows["One stream, ms a token"] == ("6.00", "bar met")
    assert rows["GPU idle in steady decode, %"] == ("4.00", "missed")
