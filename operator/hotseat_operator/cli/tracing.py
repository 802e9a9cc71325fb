"""The flag with which `hotseat up` and `hotseat gateway` turn tracing on."""

from typing import Annotated

import typer

from hotseat_shared.tracing import ENDPOINT_VARIABLE, parse_endpoint


def _parsed(text: str) -> str:
    try:
        return parse_endpoint(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


TracesEndpoint = Annotated[
    str | None,
    typer.Option(
        parser=_parsed,
        envvar=ENDPOINT_VARIABLE,
        metavar="URL",
        help="Send each request's spans to this OpenTelemetry collector, over HTTP.",
    ),
]
