"""Errors in OpenAI's shape."""

from msgspec.json import encode
from starlette.responses import Response

from twinpool.coordinator.request import RequestError


def error_body(error: RequestError) -> bytes:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return encode(
        {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
    )


def error_response(error: RequestError) -> Response:
    seconds = min(max(round(error.retry_after_s), 1), 60)
    headers = {"retry-after": str(seconds)} if error.status in (429, 503) else None
    return Response(error_body(error), error.status, headers, "application/json")
