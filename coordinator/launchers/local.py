"""Runs workers as child processes of this one."""

import asyncio
import os
import sys
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from twinpool.coordinator.launchers.gpus import Gpu, memory_share
from twinpool.protocol.errors import SetupError
from twinpool.protocol.settings import Device, WorkerSettings


@dataclass(slots=True, eq=False)
class Child:
    settings: WorkerSettings
    process: asyncio.subprocess.Process


class LocalLauncher:
    def __init__(self, gpus: list[Gpu], workers: int) -> None:
        """`workers` is how many will share the GPUs, or the cores."""
        self._gpus, self._workers = gpus, workers
        self.children: list[Child] = []

    async def start(self, settings: WorkerSettings) -> Child:
        """Settings go through the child's standard input, whose end also tells it that we died."""
        settings, environment = self._place(settings, len(self.children))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "twinpool.child", settings.role),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C reaches only us, and we stop them in order.
        )
        assert process.stdin
        process.stdin.write(msgspec.json.encode(settings) + b"\n")
        self.children.append(Child(settings, process))
        return self.children[-1]

    async def failure(self, child: Child) -> SetupError:
        """Waits for the child to exit, and says why it did."""
        assert child.process.stdout
        said = (await child.process.stdout.read()).decode(errors="replace").strip()
        status = await child.process.wait()
        exited = f"the {child.settings.role} worker exited with status {status}"
        return SetupError(said.rpartition("\n")[2] or exited)

    async def stop(self) -> None:
        running = [child.process for child in self.children if child.process.returncode is None]
        for process in running:
            process.kill()
        await asyncio.gather(*(process.wait() for process in running))

    def _place(self, settings: WorkerSettings, slot: int) -> tuple[WorkerSettings, dict[str, str]]:
        engine = settings.engine
        environment = {"OPENBLAS_NUM_THREADS": "1"}
        if self._gpus:
            index = slot % len(self._gpus)
            gpu, sharing = self._gpus[index], len(range(index, self._workers, len(self._gpus)))
            share = memory_share(gpu, engine.gpu_memory_utilization, sharing)
            engine = replace(engine, device=Device.CUDA, gpu=gpu.name, gpu_memory_utilization=share)
        else:
            threads = engine.threads or max(1, len(os.sched_getaffinity(0)) // self._workers)
            engine = replace(engine, device=Device.CPU, threads=threads)
        return replace(settings, engine=engine), environment
