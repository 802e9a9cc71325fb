"""What `hotseat up` prints: each model's progress, a request to try, and then the turns."""

import json
import shlex
import time

from rich.console import Console
from rich.status import Status
from rich.text import Text

from hotseat_operator.api.overview import ModelOverview, Overview
from hotseat_operator.cli.keys import ExampleKey
from hotseat_operator.cli.tables import title
from hotseat_operator.policy.lifecycle.status import UNDER_WAY
from hotseat_shared.sizes import format_size

# Outside a terminal there is no spinner, and a download gets a line this often.
_LINE_SECONDS = 3.0


class Progress:
    """Remembers what it has printed of each model and GPU, and prints only what is new in an overview."""

    def __init__(self, console: Console, spinner: Status, url: str, key: ExampleKey | None) -> None:
        self._key = key
        self._console = console
        self._spinner = spinner
        self._url = url
        self._said: dict[str, tuple[str, float]] = {}
        self._turns: dict[str, int] = {}
        self._invited = False

    def show(self, overview: Overview) -> None:
        if not self._turns:
            devices = ", ".join(f"{gpu.name} ({format_size(gpu.capacity_bytes)})" for gpu in overview.gpus)
            self._say(f"Hotseat is at {self._url}, on {devices}. Ctrl-C stops it.")
            for gpu in (gpu for gpu in overview.gpus if gpu.cordoned):
                advice = gpu.remedy or f"`hotseat uncordon {gpu.name}` puts it back."
                self._say(f"{gpu.name} is cordoned: {gpu.message}. {advice}", "red")
        for model in overview.models:
            self._tell_of(model)
        for gpu in overview.gpus:
            if self._invited and gpu.transitions != self._turns.get(gpu.name):
                self._say(f"{gpu.name}: turn {gpu.transitions} goes to {gpu.holder}")
            self._turns[gpu.name] = gpu.transitions
        starting = [model for model in overview.models if not model.ready and model.reason in UNDER_WAY]
        if starting:
            self._spinner.update(Text("; ".join(f"{title(model)}: {model.message}" for model in starting)))
        elif not self._invited:
            self._spinner.stop()
            self._invite(overview.models)

    def _tell_of(self, model: ModelOverview) -> None:
        news = f"ready, for up to {model.max_model_len} tokens" if model.reason == "Ready" else model.message
        said, when = self._said.get(title(model), ("", 0.0))
        more_download = news.startswith("downloading") and said.startswith("downloading")
        hold_back = more_download and (self._console.is_terminal or time.monotonic() < when + _LINE_SECONDS)
        if news != said and not hold_back:
            self._said[title(model)] = (news, time.monotonic())
            self._say(f"{title(model)}: {news}", None if model.ready or model.reason in UNDER_WAY else "red")

    def _invite(self, models: list[ModelOverview]) -> None:
        if names := [title(model) for model in models if model.ready]:
            self._invited = True
            reach = self._key.namespaces if self._key else None
            reached = (title(model) for model in models if model.ready and model.namespace in (reach or ()))
            body = {
                "model": next(reached, names[0]),
                "messages": [{"role": "user", "content": "Hello!"}],
                "max_tokens": 64,
            }
            self._say(f"\nReady: {', '.join(names)}. Try:\n", "green")
            header = "-H 'Content-Type: application/json'"
            header += f' -H "Authorization: Bearer {self._key.expression}"' if self._key else ""
            self._say(f"  curl {self._url}/v1/chat/completions {header} -d {shlex.quote(json.dumps(body))}\n")
            self._say(f"Or open {self._url}/ in a browser.\n")

    def _say(self, line: str, style: str | None = None) -> None:
        self._console.print(Text(line), style=style, soft_wrap=True)
