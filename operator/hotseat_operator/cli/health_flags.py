"""`--health`, for the commands that watch GPUs."""

from typing import Annotated

import typer
from pydantic import ValidationError

from hotseat_operator.api.gpu_health import HealthSettings
from hotseat_operator.cli.console import fail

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
