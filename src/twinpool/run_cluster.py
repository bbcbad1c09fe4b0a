"""Runs a coordinator, alone or with workers of its own."""

import asyncio
import json
import logging
import shlex
import signal
import socket
from collections.abc import Coroutine
from typing import Any

import uvloop
from msgspec.structs import replace

from twinpool.coordinator.launchers.gpus import Gpu
from twinpool.coordinator.launchers.local import Child, LocalLauncher
from twinpool.coordinator.server import Coordinator
from twinpool.protocol.checkpoint import open_checkpoint
from twinpool.protocol.errors import SetupError
from twinpool.protocol.network import is_wildcard, join_address, listen
from twinpool.protocol.settings import CoordinatorSettings, LoadFormat, WorkerSettings

log = logging.getLogger(__name__)


def run_cluster(
    settings: CoordinatorSettings, workers: list[WorkerSettings], gpus: list[Gpu]
) -> None:
    listener = listen(settings.host, settings.port)
    weights = any(worker.engine.load_format != LoadFormat.DUMMY for worker in workers)
    checkpoint = open_checkpoint(settings.model, weights=weights)
    # Workers get the folder rather than the name, so that all of them load one revision.
    model = replace(settings.model, name=str(checkpoint.folder), revision=None)
    workers = [replace(worker, model=model) for worker in workers]
    launcher = LocalLauncher(gpus, len(workers))
    coordinator = Coordinator(settings, checkpoint)
    # Not uvloop.run(), which would keep Ctrl-C waiting for the thread that loads the tokenizer.
    loop = uvloop.new_event_loop()
    loop.run_until_complete(_run(coordinator, settings, listener, launcher, workers))


async def _run(
    coordinator: Coordinator,
    settings: CoordinatorSettings,
    listener: socket.socket,
    launcher: LocalLauncher,
    workers: list[WorkerSettings],
) -> None:
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    await coordinator.links.start()
    control = join_address(_dialable(settings.control_host), coordinator.links.control_port)
    log.info("workers join at %s", control)
    try:
        children = [
            await launcher.start(replace(each, coordinators=(control,))) for each in workers
        ]
        url = f"http://{join_address(_dialable(settings.host), listener.getsockname()[1])}"
        await _until_one_ends(
            stop.wait(),
            coordinator.links.run(),
            coordinator.serve_http(listener),
            _announce(coordinator, url, len(workers)),
            *(_watch(launcher, child, coordinator) for child in children),
        )
    finally:
        logging.disable()  # What is cut short now is no news.
        await launcher.stop()


async def _until_one_ends(*coroutines: Coroutine[Any, Any, Any]) -> None:
    tasks = [asyncio.create_task(each) for each in coroutines]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    for task in done:
        task.result()


async def _watch(launcher: LocalLauncher, child: Child, coordinator: Coordinator) -> None:
    failure = await launcher.failure(child)
    if not coordinator.announced or all(each.process.returncode for each in launcher.children):
        raise failure
    log.error("%s", failure)
    await asyncio.Future()


async def _announce(coordinator: Coordinator, url: str, workers: int) -> None:
    await coordinator.answering.wait()
    if not workers:
        log.info("listening on %s, and waiting for workers", url)
    while sum(map(len, coordinator.roster.ready.values())) < max(workers, 1):
        for worker in coordinator.roster.workers.values() if workers else ():
            for link in worker.links.values():
                if not link.transport:
                    raise SetupError(link.warning)
        await asyncio.sleep(0.02)
    coordinator.announced = True
    print(_banner(coordinator, url), flush=True)
    await asyncio.Future()


def _banner(coordinator: Coordinator, url: str) -> str:
    pools = " and ".join(f"{len(pool)} {role}" for role, pool in coordinator.roster.ready.items())
    stated, derived = coordinator.dispatcher.settings, coordinator.roster.homes()[0].cost.derived
    targets = ", ".join(
        f"{name} {(given or default) * 1e3:,.0f} ms ({'stated' if given else 'derived'})"
        for name, given, default in (
            ("TTFT", stated.ttft_s, derived.ttft_s),
            ("ITL", stated.itl_s, derived.itl_s),
        )
    )
    body: dict[str, Any] = {"model": coordinator.model_name, "max_tokens": 64}
    if coordinator.codec.has_chat_template:
        route, body["messages"] = "chat/completions", [{"role": "user", "content": "Hello!"}]
    else:
        route, body["prompt"] = "completions", "Once upon a time"
    return (
        f"\nTwinpool is ready at {url} with {pools} workers.\nTargets: {targets}. Try:\n\n"
        f"  curl {url}/v1/{route} -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )


def _dialable(host: str) -> str:
    return "127.0.0.1" if is_wildcard(host) else host
