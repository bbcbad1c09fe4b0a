"""Starts either server, and runs the referee against it."""

import json
import math
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from twinpool.bench.served import ready_url, running
from twinpool.protocol.errors import SetupError

# Where the referee's script finds vLLM's parts, unpacks them, and starts it.
VLLM_PARTS, VLLM_FOLDER, VLLM_PORT = Path("/tmp/parts"), Path("/tmp/peer"), 8000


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
    deadline_s: float = math.inf  # When the sitting must be over.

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
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", VLLM_PORT)) == 0:
                    raise SetupError(f"port {VLLM_PORT} is taken, perhaps by an earlier vLLM")
            self._unpack_vllm()
            try:
                self._vllm("up", "vllm", *server.flags)
                self.url = f"http://127.0.0.1:{VLLM_PORT}"
                yield
            finally:
                self._vllm("down", check=False)
        else:
            flags = ("--load-format", "dummy", "--port", "0", *server.flags)
            with running("serve", str(model), *flags) as process:
                self.url = ready_url(process)
                yield

    def search(self, workload: str, itl_ms: int, high: float) -> float:
        flags = ("--itl-ms", itl_ms, "--high", high, "--steps", 6, "--url", self.url)
        said = self._goodput("search", workload, *map(str, flags))
        return float(re.findall(r"goodput at .* ms: (\S+) req/s", said)[-1])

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
        said = subprocess.check_output(command, text=True, timeout=self._left_s())
        print(said, end="", flush=True)
        return said

    def run(self, command: list[str], beside_vllm: bool) -> str:
        path = [os.environ.get("PYTHONPATH", "")]
        if beside_vllm:
            self._unpack_vllm()
            path.append(str(VLLM_FOLDER))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
        return subprocess.check_output(command, env=environment, text=True, timeout=self._left_s())

    def _left_s(self) -> float:
        return min(self.deadline_s - time.monotonic(), 3600)

    def _unpack_vllm(self) -> None:
        if VLLM_PARTS.exists():
            self._vllm("true")
        elif not (VLLM_FOLDER / "vllm").exists() and not find_spec("vllm"):
            raise SetupError(f"vLLM is neither installed nor packed in {VLLM_PARTS}")

    def _vllm(self, *words: str, check: bool = True) -> None:
        script = ["bash", "-c", 'script=$1; shift; . "$script"; "$@"', "bash"]
        environment = os.environ | {"RESULTS": str(self.results)}
        command = [*script, str(self.referee / "vllm.sh"), *words]
        # From another folder, so that none of ours shadows one of vLLM's imports.
        subprocess.run(command, env=environment, cwd=self.results, check=check)
