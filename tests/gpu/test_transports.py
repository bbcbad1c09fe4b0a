"""Every transport between two processes with GPU pools. Run with -s to see the speeds."""

import random
import time
from functools import partial

import pytest
import torch

from tests.kv_transfer.peers import BLOCKS, peers
from twinpool.kv_transfer.pulls import PullDone

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
WORDS = (1 << 19) + 4  # About 2 MiB, so that a pull fills every staging buffer several times.
EVERY = range(BLOCKS)
SHUFFLED = random.Random(0).sample(EVERY, BLOCKS)


@pytest.fixture(scope="module")
def source():
    with peers() as start:
        yield start("source", 1, device="cuda:0", words=WORDS)


@pytest.fixture
def start():
    with peers() as start:
        yield partial(start, device=f"cuda:{torch.cuda.device_count() - 1}", words=WORDS)


def timed_pull(node):
    started_s = time.perf_counter()
    node.pull(0, "source", SHUFFLED, EVERY)
    done = node.next_event(PullDone)
    return done, BLOCKS * WORDS * 4 / (time.perf_counter() - started_s) / 1e9


@pytest.mark.parametrize("transport", ["cuda-ipc", "tcp", "nixl", "nccl"])
def test_exact_bytes_arrive(source, start, transport):
    reader = start(transport, 2, transport)
    status = reader.link_to(source)
    assert status.transport == transport, status.warning
    assert reader.fetch(source, range(10, 30), range(1, 21)).ok
    assert reader.holds(range(1, 21), 1, range(10, 30)) and reader.holds([0, 21], 2, [0, 21])
    done, gb_per_s = reader.run(timed_pull)
    assert done.ok and reader.holds(EVERY, 1, SHUFFLED)
    print(f"\n{transport}: {gb_per_s:.1f} GB/s scattered, {status.gb_per_s:.1f} in the probe")


def test_auto_verifies_on_the_device_and_outlives_its_source(start):
    source, reader = start("source", 1), start("reader", 2, verify=True)
    status = reader.link_to(source)
    assert (status.transport, status.warning) == ("cuda-ipc", "")
    assert reader.fetch(source, SHUFFLED[:9], range(9))[2:] == (True, False)
    source.kill()
    assert reader.status().transport is None
    assert reader.holds(range(9), 1, SHUFFLED[:9])
