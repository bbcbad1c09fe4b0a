"""The routes under /v1."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from twinpool.coordinator.api.body import read_body
from twinpool.coordinator.api.openai_replies import ChatDialect, CompletionDialect
from twinpool.coordinator.api.openai_requests import ChatRequest, Common, CompletionRequest
from twinpool.coordinator.api.reply import Reply
from twinpool.coordinator.generation import Generation, Generator
from twinpool.coordinator.request import RequestError


def openai_routes(generator: Generator, model_name: str) -> APIRouter:
    router, codec, created = APIRouter(prefix="/v1"), generator.codec, int(time.time())

    def check_model(name: str | None) -> None:
        if name not in (None, model_name):
            message = f"the model `{name}` does not exist; this server has `{model_name}`"
            raise RequestError(404, message, "model", "model_not_found")

    def reply(body: Common, generation: Generation, dialect: type[CompletionDialect]) -> Reply:
        return Reply(
            generator, generation, dialect(generation, model_name, body), bool(body.stream)
        )

    def model_card() -> dict[str, Any]:
        card = {"id": model_name, "object": "model", "created": created, "owned_by": "twinpool"}
        return card | {"max_model_len": generator.max_len}

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionRequest)
        check_model(body.model)
        generation = await generator.start(
            lambda: [
                codec.encode(each) if isinstance(each, str) else each for each in body.prompts()
            ],
            body.options(body.max_tokens, request),
        )
        return reply(body, generation, CompletionDialect)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatRequest)
        check_model(body.model)
        generation = await generator.start(
            lambda: [codec.encode_chat([each.for_template() for each in body.messages])],
            body.options(body.max_completion_tokens or body.max_tokens, request),
        )
        return reply(body, generation, ChatDialect)

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card()]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_model(name)
        return model_card()

    return router
