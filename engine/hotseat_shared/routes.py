"""The routes that a model serves, and how each one writes an error.

`MODEL_ROUTES` is all that the gateway knows of an API. Every such route takes a POST of a JSON object, whose
`model` names the model.
"""

import re
from dataclasses import dataclass
from typing import Protocol

import msgspec

from hotseat_shared.events import event
from hotseat_shared.refusal import Refusal


class ErrorFormat(Protocol):
    """How an API spells an error. Reading one back must keep its code, which decides about a failover."""

    def body(self, refusal: Refusal) -> bytes:
        """The body of an error response."""

    def event(self, refusal: Refusal) -> bytes:
        """The server-sent event that ends a stream which has already begun."""

    def read_body(self, status: int, body: bytes) -> Refusal:
        """The refusal in a replica's error response. It accepts any bytes."""

    def read_event(self, status: int, event: bytes) -> Refusal:
        """The refusal in the last event of a replica's stream."""


class _OpenAiError(msgspec.Struct):
    message: str
    type: str
    param: str | None = None
    code: str | None = None


class _OpenAiBody(msgspec.Struct):
    error: _OpenAiError


class OpenAiErrors:
    def body(self, refusal: Refusal) -> bytes:
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        error = _OpenAiError(refusal.message, kind, refusal.param, refusal.code)
        return msgspec.json.encode(_OpenAiBody(error))

    def event(self, refusal: Refusal) -> bytes:
        return event(self.body(refusal))

    def read_body(self, status: int, body: bytes) -> Refusal:
        try:
            error = msgspec.json.decode(body, type=_OpenAiBody).error
        except msgspec.DecodeError:
            return Refusal(status, body.decode(errors="replace")[:200])
        return Refusal(status, error.message, param=error.param, code=error.code)

    def read_event(self, status: int, event: bytes) -> Refusal:
        return self.read_body(status, event.removeprefix(b"data: ").strip())


@dataclass(frozen=True)
class ModelRoute:
    errors: ErrorFormat
    # Whether `"stream": true` asks for a stream, which carries failover marks and can be resumed.
    streams: bool = False
    # The task of the models that serve it. None means any.
    task: str | None = None


_OPENAI = OpenAiErrors()
MODEL_ROUTES = {
    "/v1/chat/completions": ModelRoute(_OPENAI, streams=True, task="generate"),
    "/v1/completions": ModelRoute(_OPENAI, streams=True, task="generate"),
    "/v1/embeddings": ModelRoute(_OPENAI, task="embed"),
    "/v1/rerank": ModelRoute(_OPENAI, task="rerank"),
    "/v2/rerank": ModelRoute(_OPENAI, task="rerank"),
    "/rerank": ModelRoute(_OPENAI, task="rerank"),
    "/v1/score": ModelRoute(_OPENAI, task="rerank"),
    "/score": ModelRoute(_OPENAI, task="rerank"),
    "/tokenize": ModelRoute(_OPENAI),
    "/detokenize": ModelRoute(_OPENAI),
}
# What a model of each task is, and where to call it.
_USES = {
    "generate": "generates text; use /v1/chat/completions or /v1/completions",
    "embed": "makes embeddings; use /v1/embeddings",
    "rerank": "is a reranker; use /v1/rerank or /v1/score",
}
_ONE_MODEL = re.compile(r"/+v1/+models/(/*[^/].*)", re.DOTALL)


def clean_path(path: str) -> str:
    """Drops the stray slashes that come of joining a base URL and a route.

    A model's name keeps its slashes, since it may be the path of a folder.
    """
    if one_model := _ONE_MODEL.fullmatch(path):
        return f"/v1/models/{one_model[1]}"
    return "/" + "/".join(filter(None, path.split("/")))


def check_task(path: str, model: str, task: str | None) -> None:
    """Refuses a route that is for another kind of model. A task that is not known yet passes."""
    route = MODEL_ROUTES.get(path)
    if route and task in _USES and route.task not in (None, task):
        message = f"model {model} does not serve {path}. It {_USES[task]}"
        if (route.task, task) == ("generate", "rerank"):
            message += ". A decoder such as Qwen3-Reranker generates if its engine is given --runner generate"
        raise Refusal(400, message, param="model", code="wrong_task")


def error_format(path: str) -> ErrorFormat:
    """The format of errors on this path. A path that is not a model's route uses OpenAI's."""
    route = MODEL_ROUTES.get(path)
    return route.errors if route else _OPENAI
