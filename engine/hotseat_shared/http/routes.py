"""The routes that a model serves, and how each one writes an error.

`MODEL_ROUTES` is all that the gateway knows of an API. Every such route takes a POST of a JSON object, whose
`model` names the model.
"""

import re
from dataclasses import dataclass

from hotseat_shared.http.error_formats import AnthropicErrors, ErrorFormat, OpenAiErrors, ResponsesErrors
from hotseat_shared.http.refusal import Refusal


@dataclass(frozen=True)
class ModelRoute:
    errors: ErrorFormat
    # Whether `"stream": true` asks for a stream, which carries failover marks and can be resumed.
    streams: bool = False
    # The task of the models that serve it. None means any.
    task: str | None = None

    @property
    def runs_model(self) -> bool:
        """False for a route that only reads or counts tokens. Every route that generates can stream."""
        return self.streams or self.task not in (None, "generate")


_OPENAI, _ANTHROPIC = OpenAiErrors(), AnthropicErrors()
MODEL_ROUTES = {
    "/v1/chat/completions": ModelRoute(_OPENAI, streams=True, task="generate"),
    "/v1/completions": ModelRoute(_OPENAI, streams=True, task="generate"),
    "/v1/responses": ModelRoute(ResponsesErrors(), streams=True, task="generate"),
    "/v1/messages": ModelRoute(_ANTHROPIC, streams=True, task="generate"),
    "/v1/messages/count_tokens": ModelRoute(_ANTHROPIC, task="generate"),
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
    """The format of errors on this path. One that is no API's own uses OpenAI's."""
    if route := MODEL_ROUTES.get(path):
        return route.errors
    return _ANTHROPIC if path.startswith("/v1/messages/") else _OPENAI
