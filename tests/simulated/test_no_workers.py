from tests.support.simulated import Simulated
from twinpool.bench.simulation.nodes import SimWorker
from twinpool.protocol.messages import Role


def test_with_no_worker_a_request_waits_a_bounded_time_for_a_503():
    sim = Simulated(0, 0, no_worker_wait_s=30, ttft_s=0.1)
    answer = sim.ask(10)
    sim.finish(answer)
    assert answer.error.status == 503 and 30 <= sim.clock.now_s <= 31


def test_a_stream_waits_for_the_next_worker_when_all_have_died():
    sim = Simulated()
    answer = sim.ask(10, 30)
    sim.run_until(lambda: len(answer.tokens) == 5)
    for worker in sim.world.workers.values():
        worker.kill()
    sim.run(20)
    SimWorker(sim.world, Role.PREFILL)
    sim.finish(answer)
    assert answer.same
