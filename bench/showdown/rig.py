"""Starts either server, and runs the referee against it."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from twinpool.bench.served import ready_url, running
from twinpool.protocol.errors import SetupError

# Where the referee's script unpacks vLLM, and where it starts it.
VLLM_FOLDER, VLLM_URL = "/tmp/peer", "http://127.0.0.1:8000"


class Server(NamedTuple):
    peer: bool
    flags: tuple[str, ...] = ()

    @property
    def start_s(self) -> float:
        return 130.0 if self.peer else 40.0


@dataclass(slots=True)
class Rig:
    referee: Path
    results: Path
    url: str = ""
    started_s: float = 0.0

    @contextmanager
    def serving(self, server: Server | None) -> Iterator[None]:
        if server is None:
            yield
            return
        model = self.results / "model"
        if not model.exists():
            self._goodput("model", str(model))
        self.started_s = time.monotonic()
        if server.peer:
            try:
                self._vllm("up", "vllm", *server.flags)
                self.url = VLLM_URL
                yield
            finally:
                self._vllm("down", check=False)
        else:
            flags = ("--load-format", "dummy", "--port", "0", *server.flags)
            with running("serve", str(model), *flags) as process:
                self.url = ready_url(process)
                yield

    def search(self, workload: str, itl_ms: int, low: float, high: float) -> float:
        bounds = ("--low", str(low), "--high", str(high), "--steps", "5")
        said = self._goodput(
            "search", workload, "--itl-ms", str(itl_ms), *bounds, "--url", self.url
        )
        rate = float(re.findall(r"goodput at .* ms: (\S+) req/s", said)[-1])
        return rate or (self.search(workload, itl_ms, 0, low) if low else 0.0)

    def requests(self, *arguments: object) -> list[dict[str, Any]]:
        """Each request's timings in one run, all of them complete."""
        saved = self.results / f"run-{time.time_ns()}.jsonl"
        self._goodput(*map(str, arguments), "--url", self.url, "--save", str(saved))
        results: list[dict[str, Any]] = json.loads(saved.read_text())["results"]
        if failed := sum(each["tokens"] != each["wanted_tokens"] for each in results):
            raise SetupError(f"{failed} of {len(results)} requests failed; see {saved}")
        return results

    def closed(self, clients: int, prompt: int, output: int, rounds: int) -> list[dict[str, Any]]:
        sizes = ("--input", prompt, "--output", output, "--rounds", rounds)
        return self.requests("closed", "--clients", clients, *sizes)

    def _goodput(self, *arguments: str) -> str:
        command = [sys.executable, str(self.referee / "goodput.py"), *arguments]
        said = subprocess.check_output(command, text=True)
        print(said, end="", flush=True)
        return said

    def beside_vllm(self, command: list[str]) -> bytes:
        """Run a command that can import the unpacked vLLM, after everything else."""
        self._vllm("true", check=False)
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), VLLM_FOLDER]))
        return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})

    def _vllm(self, *words: str, check: bool = True) -> None:
        script = ["bash", "-c", 'script=$1; shift; . "$script"; "$@"', "bash"]
        environment = os.environ | {"RESULTS": str(self.results)}
        command = [*script, str(self.referee / "vllm.sh"), *words]
        # From another folder, so that none of ours shadows one of vLLM's imports.
        subprocess.run(command, env=environment, cwd=self.results, check=check)
