"""Reads a JSON request body into a struct, or raises an error that names the field."""

import re
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from twinpool.coordinator.request import RequestError

Body = TypeVar("Body")
LARGEST_BODY = 16 << 20


async def read_body(request: Request, kind: type[Body]) -> Body:
    raw = bytearray()
    try:
        async for part in request.stream():
            raw += part
            if len(raw) > LARGEST_BODY:
                raise RequestError(413, f"the body is larger than {LARGEST_BODY >> 20} MiB")
    except ClientDisconnect:
        raise RequestError(499, "the client has left") from None
    try:
        return msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise RequestError(400, str(error).replace("`$.", "`"), named and named[1]) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(400, f"the body is not valid JSON: {error}") from None
