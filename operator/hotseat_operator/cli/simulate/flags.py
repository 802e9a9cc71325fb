"""How `hotseat simulate` reads its flags' values. A flag may be repeated only if it says the same again."""

import copy
import re
import unicodedata
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import typer
from pydantic import TypeAdapter, ValidationError
from typer.core import TyperCommand

from hotseat_operator.api.fields import Duration, seconds
from hotseat_operator.api.model_deployment import Sharing
from hotseat_operator.cli.console import fail
from hotseat_shared.sizes import parse_size

# Among a flag's values by model, this is the key of the one for all models.
ALL = ""


class NoConflicts(TyperCommand):
    """A command that refuses two different values of one flag, where Typer would take the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [param for param in self.params if param.param_type_name == "option" and not param.multiple]
        twin = copy.copy(self)
        twin.params = list(map(copy.copy, self.params))
        for param in twin.params:
            param.multiple = param.param_type_name == "option"
        given, _, _ = twin.make_parser(ctx).parse_args(list(args))
        rest = super().parse_args(ctx, args)
        for param in single:
            first, *later = given.get(param.name or "") or [None]
            for other in later:
                if param.process_value(ctx, other) != param.process_value(ctx, first):
                    if isinstance(first, bool):
                        fail(f"{param.opts[0]} and {param.secondary_opts[0]} conflict; give one", status=2)
                    fail(f"{param.opts[0]} is given as {first!r} and as {other!r}; give one", status=2)
        return rest


def any_seconds(text: str) -> float:
    """Parses a duration as a manifest writes it, or a plain number of seconds."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?s?|0ms", text):
        return float(text.rstrip("ms"))
    try:
        return round(seconds(TypeAdapter(Duration).validate_python(text)), 12)
    except ValidationError:
        raise typer.BadParameter(f"{text!r} is not a duration; write it like 500ms, 5s or 30m") from None


def some_seconds(text: str) -> float:
    if (duration := any_seconds(text)) < 1e-6:
        raise typer.BadParameter(f"{text!r} is too short; it must be above zero")
    return duration


def max_wait_seconds(text: str) -> float:
    try:
        return seconds(Sharing.model_validate({"maxWait": f"{some_seconds(text):f}s"}).max_wait)
    except (typer.BadParameter, ValidationError):
        raise typer.BadParameter("write it like 5s or batch=30m, from 1ms to 240h") from None


def any_size(text: str) -> int:
    return 0 if re.fullmatch(r"0+([KMGT]i|[kMGT])?B?", text) else some_size(text)


def some_size(text: str) -> int:
    try:
        if text[-1:].isalpha() and (size := parse_size(text.removesuffix("B"))):
            return size
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is not a size above zero with a unit; write it like 128Ki or 79Gi")


def count_from(least: int, most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,15}", text) or not least <= int(text) <= most:
            raise typer.BadParameter(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return count


def share(text: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)%|(0?\.\d+|1\.0+)", text):
        value = float(Decimal(match[1]) / 100 if match[1] else match[2])
        if 0 < value <= 1:
            return value
    raise typer.BadParameter(f"{text!r} is not a share of the requests; write it like 99.5% or 0.995")


_PARSERS: dict[str, Callable[[str], float]] = {
    "max_wait": max_wait_seconds,
    "weights": some_size,
    "context": some_size,
    "activations": any_size,
    "min_kv": some_size,
    "kv_per_token": some_size,
    "kv_offloading_size": any_size,
    "max_model_len": count_from(2, 2**30),
    "max_num_seqs": count_from(1, 10**6),
    "decode_step": some_seconds,
    "prefill_rate": count_from(1, 10**12),
}


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def by_model(params: Mapping[str, Any], resolve: Callable[[str], str] = str) -> dict[str, dict[str, Any]]:
    """Reads the flags that take `[MODEL=]VALUE`, among a command's `params`. Returns each model's settings.

    `resolve` gives the model that a name means, since a manifest's model may have several.
    """
    settings: dict[str, dict[str, Any]] = {ALL: {}}
    for setting, parse in _PARSERS.items():
        texts: dict[str, str] = {}
        for text in params[setting] or ():
            name, _, written = (part.strip() for part in text.rpartition("="))
            try:
                value = parse(written)
            except typer.BadParameter as error:
                fail(f"{flag_of(setting)} is {text!r}; {error.message}", status=2)
            model = name and resolve(unicodedata.normalize("NFC", name))
            first = texts.setdefault(model, text)
            if settings.setdefault(model, {}).setdefault(setting, value) != value:
                fail(f"{flag_of(setting)} is given as {first!r} and as {text!r}; give one", status=2)
    return settings
