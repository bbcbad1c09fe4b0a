"""The GPU launcher's buckets and ring of buffers, with CUDA's calls stood in for on the CPU."""

import time

import pytest
import torch

from tests.support.driving import Driver, build_engine
from tests.support.models import random_prompt
from twinpool.engine.launchers import CudaLauncher
from twinpool.engine.warm_up import warm_up


class Event:
    def __init__(self, **_):
        self.at_s = None

    def record(self):
        self.at_s = time.perf_counter()

    def synchronize(self):
        time.sleep(0.001)  # So that the next launch comes before this step is read.

    def elapsed_time(self, later):
        return (later.at_s - self.at_s) * 1e3


@pytest.mark.parametrize(("rows", "tokens"), [(1, 16), (5, 40), (20, 20), (27, 300)])
def test_every_step_has_a_prepared_shape(tiny_model, reference, monkeypatch, rows, tokens):
    for name in ("Stream", "set_device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    engine = build_engine(tiny_model, padded=True, max_num_seqs=rows, max_num_batched_tokens=tokens)
    engine.launcher = CudaLauncher(engine.runner, graphs=False)
    warm_up(engine)
    prompts = [random_prompt(3 + 17 * (index % 3), seed=index % 3) for index in range(rows)]
    expected = [reference.greedy(prompt, 30) for prompt in prompts[:3]]
    assert Driver(engine).generate(prompts, 30) == (expected * rows)[:rows]
