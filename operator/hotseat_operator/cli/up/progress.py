"""What `hotseat up` prints: each model's progress, a request to try, and then the turns."""

import json
import shlex
import time

from rich.console import Console
from rich.status import Status
from rich.text import Text

from hotseat_engine.contract import AdapterState
from hotseat_operator.api.views.overview import ModelOverview, Overview
from hotseat_operator.cli.keys import ExampleKey
from hotseat_operator.cli.tables import title
from hotseat_operator.local.start_queue import QUEUED
from hotseat_operator.policy.lifecycle.status import ADAPTER_FAILURE, UNDER_WAY
from hotseat_shared.sizes import format_size

# Outside a terminal there is no spinner, and a download gets a line this often.
_LINE_SECONDS = 3.0
_PASSING = {*UNDER_WAY, "Unreconciled"}
# A request to try, for each task.
_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64},
    ),
    "embed": ("/v1/embeddings", {"input": "Hello!"}),
    "rerank": ("/v1/rerank", {"query": "What is a GPU?", "documents": ["A fruit.", "A graphics processor."]}),
}


class Progress:
    """Remembers what it has printed of each model and GPU, and prints only what is new in an overview."""

    def __init__(self, console: Console, spinner: Status, url: str, key: ExampleKey | None) -> None:
        self._key = key
        self._console = console
        self._spinner = spinner
        self._url = url
        # The last line about each model, with its time, and about each adapter.
        self._model_lines: dict[str, tuple[str, float]] = {}
        self._adapter_lines: dict[str, str] = {}
        self._turns: dict[str, int] = {}
        self._examples_shown = False

    def show(self, overview: Overview) -> None:
        if not self._turns:
            devices = ", ".join(f"{gpu.name} ({format_size(gpu.capacity_bytes)})" for gpu in overview.gpus)
            self._print(f"Hotseat is at {self._url}, on {devices}. Ctrl-C stops it.")
            for gpu in (gpu for gpu in overview.gpus if gpu.cordoned):
                advice = gpu.remedy or f"`hotseat uncordon {gpu.name}` puts it back."
                self._print(f"{gpu.name} is cordoned: {gpu.message}. {advice}", "red")
            if not overview.models:
                self._print(f"It has no models yet. Add some with `hotseat apply -f FILE --url {self._url}`.")
        for gone in sorted(self._model_lines.keys() - set(map(title, overview.models))):
            del self._model_lines[gone]
            self._adapter_lines = {
                who: news for who, news in self._adapter_lines.items() if not who.startswith(f"{gone}: ")
            }
            self._print(f"{gone}: deleted")
        for model in (each for each in overview.models if each.reason != "Unreconciled"):
            self._show_model(model)
        for gpu in overview.gpus:
            if self._examples_shown and gpu.transitions != self._turns.get(gpu.name):
                self._print(f"{gpu.name}: turn {gpu.transitions} goes to {gpu.holder}")
            self._turns[gpu.name] = gpu.transitions
        starting = [model for model in overview.models if not model.ready and model.reason in _PASSING]
        adapting = [model for model in overview.models if model.ready and _loading(model)]
        if starting or adapting:
            active = [model for model in starting if model.message != QUEUED.message]
            doing = [f"{title(model)}: {model.message}" for model in active]
            doing += [f"{title(model)}: loading {_loading(model)} of its adapters" for model in adapting]
            doing += [f"{len(starting) - len(active)} more to start"] if active != starting else []
            self._spinner.update(Text("; ".join(doing)))
            self._spinner.start()
        else:
            self._spinner.stop()
            if not self._examples_shown:
                self._show_examples(overview.models)

    def _show_model(self, model: ModelOverview) -> None:
        # An adapter that has failed gets a line of its own.
        sound = model.reason in ("Ready", ADAPTER_FAILURE)
        news = f"ready, for up to {model.max_model_len} tokens" if sound else model.message
        if sound and model.rollout == "Progressing":
            news = "rolling out a change"
        elif model.reason == "Idle":
            news = model.message
        elif model.ready and model.rollout == "Stuck":
            news = f"its change is stuck, and the last working revision serves: {model.message}"
        said, when = self._model_lines.get(title(model), ("", 0.0))
        more_download = news.startswith("downloading") and said.startswith("downloading")
        hold_back = more_download and (self._console.is_terminal or time.monotonic() < when + _LINE_SECONDS)
        if news != said and not hold_back:
            self._model_lines[title(model)] = (news, time.monotonic())
            is_well = (model.ready and model.rollout != "Stuck") or model.reason in _PASSING
            self._print(f"{title(model)}: {news}", None if is_well else "red")
        for adapter in model.adapters:
            who = f"{title(model)}: adapter {adapter.name}"
            news = adapter.cause or adapter.state.lower()
            is_settled = adapter.message or adapter.state == AdapterState.READY
            if is_settled and news != self._adapter_lines.get(who):
                self._adapter_lines[who] = news
                self._print(f"{who}: {news}", "red" if adapter.message else None)

    def _show_examples(self, models: list[ModelOverview]) -> None:
        if ready := [model for model in models if model.ready]:
            self._examples_shown = True
            reach = self._key.namespaces if self._key else None
            reached = [model for model in ready if model.namespace in (reach or ())] or ready
            self._print(f"\nReady: {', '.join(map(title, ready))}. Try:\n", "green")
            header = "-H 'Content-Type: application/json'"
            header += f' -H "Authorization: Bearer {self._key.expression}"' if self._key else ""
            for task, (path, fields) in _EXAMPLES.items():
                if model := next((each for each in reached if (each.task or "generate") == task), None):
                    body = json.dumps({"model": title(model)} | fields)
                    self._print(f"  curl {self._url}{path} {header} -d {shlex.quote(body)}\n")
            self._print(f"Or open {self._url}/ in a browser.\n")

    def _print(self, line: str, style: str | None = None) -> None:
        self._console.print(Text(line), style=style, soft_wrap=True)


def _loading(model: ModelOverview) -> int:
    return sum(adapter.state == AdapterState.LOADING for adapter in model.adapters)
