"""The routes for operators."""

from typing import Any

from fastapi import APIRouter, Response
from msgspec import json
from msgspec.structs import asdict

from twinpool.coordinator.dispatcher import Dispatcher
from twinpool.coordinator.view import WorkerView


def admin_routes(dispatcher: Dispatcher) -> APIRouter:
    router = APIRouter(prefix="/admin")

    @router.get("/cluster")
    async def cluster() -> Response:
        workers = [_describe(worker) for worker in dispatcher.roster.workers.values()]
        requests = {"queued": len(dispatcher.queue), "running": len(dispatcher.attempts)}
        return Response(
            json.encode({"workers": workers, **requests}), media_type="application/json"
        )

    return router


def _describe(worker: WorkerView) -> dict[str, Any]:
    load = worker.load
    return {
        "id": worker.id,
        "role": worker.role,
        "state": worker.state,
        "pid": worker.pid,
        "host": worker.card.host,
        "device": worker.device,
        "blocks": worker.capacity.blocks,
        "block_size": worker.capacity.block_size,
        "block_bytes": worker.capacity.block_bytes,
        "blocks_held": load.blocks_held,
        "blocks_cached": len(worker.cached),
        "blocks_quarantined": load.blocks_quarantined,
        "leases": load.leases,
        "pulls": load.pulls,
        "requests": worker.capacity.rows - load.free_rows,
        **asdict(load.counters),
        "cost_model_error": worker.cost.error,
        "links": list(worker.links.values()),
    }
