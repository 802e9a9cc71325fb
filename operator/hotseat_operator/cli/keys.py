"""The API keys of `hotseat up`, as flags of that command and of the commands that talk to it."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from hotseat_operator.cli.console import fail

if TYPE_CHECKING:
    from hotseat_operator.gateway.keys import Keys

KEY_VARIABLE = "HOTSEAT_API_KEY"

ServerKeys = Annotated[
    list[str] | None,
    typer.Option(
        help="Ask clients for this key, which ` namespaces=A,B` after it limits; may be repeated. "
        f"Default: the lines of ${KEY_VARIABLE}."
    ),
]
ClientKey = Annotated[str | None, typer.Option(envvar=KEY_VARIABLE, help="A key of that `hotseat up`.")]


def server_keys(flags: list[str] | None) -> "Keys | None":
    """Reads the keys, and removes their variable from the environment so that engines do not inherit it."""
    from hotseat_operator.gateway.keys import Key

    variable, source = os.environ.pop(KEY_VARIABLE, None), "--api-key" if flags else KEY_VARIABLE
    values = [os.fsencode(value.strip()) for value in flags or ([] if variable is None else [variable])]
    if not values:
        return None
    if not all(values):
        fail(f"{source} is empty; to serve without a key, leave it out")
    try:
        keys = [Key.parse(line.strip()) for value in values for line in value.splitlines() if line.strip()]
    except ValueError as error:
        fail(f"{source} {error}")
    # Engines would demand this key, and a gateway that has keys of its own does not pass one on.
    os.environ.pop("VLLM_API_KEY", None)
    return lambda: keys
