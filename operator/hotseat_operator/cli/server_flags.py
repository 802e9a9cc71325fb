"""The flags that `hotseat up` shares with a cluster's gateway and agent."""

from collections.abc import Callable
from typing import Annotated

import typer
from pydantic import ValidationError

from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.cli.console import fail
from hotseat_shared.http.cors import parse_origin
from hotseat_shared.tracing import ENDPOINT_VARIABLE, parse_endpoint


def _parser(parse: Callable[[str], str]) -> Callable[[str], str]:
    """Typer shows the message of a `BadParameter`, and not that of a `ValueError`."""

    def parsed(text: str) -> str:
        try:
            return parse(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error

    return parsed


AllowedOrigins = Annotated[
    list[str] | None,
    typer.Option(
        parser=_parser(parse_origin), metavar="ORIGIN", help="Its web pages may call the API. * means any."
    ),
]
TracesEndpoint = Annotated[
    str | None,
    typer.Option(
        parser=_parser(parse_endpoint),
        envvar=ENDPOINT_VARIABLE,
        metavar="URL",
        help="Send each request's spans to this OpenTelemetry collector, over HTTP.",
    ),
]
Health = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="A setting of the health watch, like cleanPeriod=1m."),
]


def health_settings(flags: list[str] | None) -> HealthSettings:
    values = {name: value for name, _, value in (flag.partition("=") for flag in flags or [])}
    known = HealthSettings().dump()
    if unknown := values.keys() - known.keys():
        fail(f"--health {min(unknown)} is not a setting; those are: {', '.join(known)}")
    try:
        return HealthSettings.model_validate(values, strict=False)
    except ValidationError as error:
        fail(
            *(
                f"--health {problem['loc'][0]}: {problem['msg'].removeprefix('Value error, ')}"
                for problem in error.errors()
            )
        )
