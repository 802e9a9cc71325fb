"""The flag with which `hotseat up` and `hotseat gateway` turn CORS on."""

from typing import Annotated

import typer

from hotseat_shared.cors import parse_origin


def _parsed(text: str) -> str:
    try:
        return parse_origin(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


AllowedOrigins = Annotated[
    list[str] | None,
    typer.Option(parser=_parsed, metavar="ORIGIN", help="Its web pages may call the API. * means any."),
]
