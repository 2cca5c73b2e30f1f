"""The HTTP endpoints."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from opgraph import __version__
from opgraph.errors import Error, did_you_mean
from runtime.serve.batcher import Batcher
from runtime.serve.bodies import length_in, receive_body
from runtime.serve.limits import Budget, HttpError, Limits, Ticket
from runtime.serve.metadata import model_config, model_metadata
from runtime.serve.metrics import Metrics
from runtime.serve.model import Model
from runtime.serve.photos import Decoders
from runtime.serve.protocol import JSON_LENGTH, VERSION, read_request, write_response
from runtime.serve.tensors import brief

T = TypeVar("T")
EXTENSIONS = ("binary_tensor_data", "model_configuration")
MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
LONG_JSON = 1 << 15  # bytes of JSON, or of outputs to write as JSON, from which a thread takes the work
LONG_ANSWER = 1 << 16  # bytes, from which an answer may have to wait for the client to read it


class Service:
    """The ASGI app. Inference requests go around Starlette, to save the CPU time of its layers."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._budget = limits, Budget(limits)
        self._metrics = Metrics(self._budget)
        self._batchers: Mapping[str, Batcher] | None = None
        self._infer_paths: Mapping[str, Batcher] = {}
        # More threads would only take turns at the GIL, each with its own lists of Python numbers.
        self._json_thread = ThreadPoolExecutor(1, "opgraph-json")
        self._decoders = Decoders(())
        routes = [
            *(Route(f"{model}/infer", self._infer_unknown, methods=["POST"]) for model in MODEL_PATHS),
            *(Route(model, self._model_metadata) for model in MODEL_PATHS),
            *(Route(f"{model}/ready", self._model_ready) for model in MODEL_PATHS),
            *(Route(f"{model}/config", self._model_config) for model in MODEL_PATHS),
            *(Route(path, self._server_metadata) for path in ("/v2", "/v2/")),
            Route("/v2/health/live", self._live),
            Route("/v2/health/ready", self._ready),
            Route("/v2/repository/index", self._index, methods=["POST"]),
            Route("/metrics", self._prometheus),
        ]
        handlers: dict[Any, Any] = {HttpError: _refuse, 404: _no_route, 405: _no_route}
        self._starlette = Starlette(routes=routes, exception_handlers=handlers)

    def add(self, models: Sequence[Model]) -> None:
        """Names all the models, which need not be ready yet. Any thread may call it, once."""
        self._decoders = Decoders(frame for model in models for frame in model.frames.values())
        batchers = {model.name: Batcher(model, self._limits.max_delay, self._metrics) for model in models}
        self._infer_paths = {
            f"{path}/infer".format(name=name, version=VERSION): batcher
            for path in MODEL_PATHS
            for name, batcher in batchers.items()
        }
        self._batchers = batchers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or (batcher := self._infer_paths.get(scope["path"])) is None:
            return await self._starlette(scope, receive, send)
        start, name, ticket = time.monotonic(), batcher.model.name, Ticket(self._budget)
        try:
            try:
                status, (body, json_length) = 200, await self._infer(batcher, ticket, scope, receive)
                self._metrics.request_seconds(name).observe(time.monotonic() - start)
            except Exception as error:
                status, body, json_length = *_failure(error), None
            self._metrics.requests(name, status).inc()
            await _answer(send, status, body, json_length)
        finally:
            ticket.give_back()

    async def _infer(
        self, batcher: Batcher, ticket: Ticket, scope: Scope, receive: Receive
    ) -> tuple[bytes, int | None]:
        model, headers = batcher.model, dict(scope["headers"])
        if model.engine is None:
            raise HttpError(503, f"{model.name} is not ready yet")
        ticket.admit()
        json_length = length_in(headers, JSON_LENGTH)
        body = await receive_body(receive, headers, ticket, self._limits.max_request_bytes)
        binary_length = 0 if json_length is None else len(body) - json_length
        if len(body) - binary_length > LONG_JSON:
            header, inputs, photos = await _on(self._json_thread, read_request, model, body, json_length)
        else:
            header, inputs, photos = read_request(model, body, json_length)
        sizing = header.sizing
        ticket.take(sizing.input_bytes - (0 if photos else binary_length) + sizing.output_bytes)
        if photos:
            inputs |= await self._decoders.decoded(photos, model.frames)
        outputs = await batcher.run(model.job(inputs, sizing), scope["state"]["is_closed"])
        if sizing.output_bytes > LONG_JSON and not all(header.outputs.values()):
            return await _on(self._json_thread, write_response, model, header, outputs)
        return write_response(model, header, outputs)

    async def _infer_unknown(self, request: Request) -> Response:
        """An inference request gets this far only if its model or version is not there."""
        try:
            name = self._find(request.scope).model.name
            raise HttpError(503, f"{name} is not ready yet")  # it was added just now
        except HttpError as error:
            self._metrics.requests("", error.status).inc()
            raise

    def _find(self, scope: Scope) -> Batcher:
        name, version = scope["path_params"]["name"], scope["path_params"].get("version", VERSION)
        if self._batchers is None:
            raise HttpError(503, "the models are still being read")
        if name not in self._batchers:
            hint = did_you_mean(name[:200], self._batchers) or f"the models are {', '.join(self._batchers)}"
            raise HttpError(404, f"there is no model {brief(name)}\nhint: {hint}")
        if version != VERSION:
            raise HttpError(404, f"{name} has no version {brief(version)}, only {VERSION}")
        return self._batchers[name]

    def _models(self) -> list[Model]:
        return [batcher.model for batcher in (self._batchers or {}).values()]

    async def _live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, _: Request) -> Response:
        is_ready = self._batchers is not None and all(model.engine for model in self._models())
        return JSONResponse({"ready": is_ready}, 200 if is_ready else 503)

    async def _server_metadata(self, _: Request) -> Response:
        return JSONResponse({"name": "opgraph", "version": __version__, "extensions": EXTENSIONS})

    async def _model_ready(self, request: Request) -> Response:
        model = self._find(request.scope).model
        return JSONResponse({"name": model.name, "ready": bool(model.engine)}, 200 if model.engine else 503)

    async def _model_metadata(self, request: Request) -> Response:
        return JSONResponse(model_metadata(self._find(request.scope).model))

    async def _model_config(self, request: Request) -> Response:
        return JSONResponse(model_config(self._find(request.scope).model, self._limits.max_delay))

    async def _index(self, _: Request) -> Response:
        states = {model.name: "READY" if model.engine else "LOADING" for model in self._models()}
        return JSONResponse([{"name": name, "version": VERSION, "state": states[name]} for name in states])

    async def _prometheus(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), headers={"content-type": content_type})


async def _answer(send: Send, status: int, body: bytes, json_length: int | None) -> None:
    headers = [
        (b"content-length", b"%d" % len(body)),
        (b"content-type", b"application/json" if json_length is None else b"application/octet-stream"),
    ]
    if json_length is not None:
        headers.append((JSON_LENGTH.lower().encode(), b"%d" % json_length))
    if status in (429, 503):
        headers.append((b"retry-after", b"1"))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": len(body) > LONG_ANSWER})
    if len(body) > LONG_ANSWER:  # this waits for the client to read, so the answer counts as queued till then
        await send({"type": "http.response.body"})


async def _on(threads: ThreadPoolExecutor, function: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)


def _failure(error: Exception) -> tuple[int, bytes]:
    """The status and body to answer with."""
    if isinstance(error, HttpError | Error):
        status, message = error.status if isinstance(error, HttpError) else 400, str(error)
    else:
        logging.getLogger("opgraph").error("a bug in opgraph itself", exc_info=error)
        status, message = 500, f"a bug in opgraph itself: {error!r}"
    return status, json.dumps({"error": message}).encode()


async def _refuse(_: Request, error: Exception) -> Response:
    status, body = _failure(error)
    return Response(body, status, media_type="application/json")


async def _no_route(request: Request, error: Any) -> Response:
    message = f"there is no endpoint {request.method} {brief(request.scope['path'])}"
    return JSONResponse({"error": message}, error.status_code, error.headers)
