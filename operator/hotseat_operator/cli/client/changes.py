"""`hotseat apply` and `delete`. They print what kubectl would."""

from contextlib import AbstractAsyncContextManager

from hotseat_operator.api.fields import GROUP
from hotseat_operator.api.model_deployment import ModelDeployment
from hotseat_operator.api.views.changes import Change
from hotseat_operator.cli.client.up_client import Missing, UpClient
from hotseat_operator.cli.console import fail, note
from hotseat_operator.cli.engine_args import judge_args

_KIND = f"modeldeployment.{GROUP}"
_KINDS = {_KIND, f"modeldeployments.{GROUP}", "modeldeployment", "modeldeployments", "hsmd"}


async def apply(reaching: AbstractAsyncContextManager[UpClient], models: list[ModelDeployment]) -> None:
    """As in a cluster, a bad flag is accepted and its rollout sticks. Here the author is warned at once."""
    async with reaching as up:
        _show(await up.apply(models))
    for model in (each for each in models if each.spec.args):
        for fault in judge_args(model.spec)[0]:
            note(f"warning: no replica of {model.key} can start with these args: {fault}")


async def delete(
    reaching: AbstractAsyncContextManager[UpClient], names: list[tuple[str, str | None]], *, may_be_gone: bool
) -> None:
    """Deletes each that exists, and then fails for the others. A name comes with its namespace, if known."""
    missing = []
    async with reaching as up:
        for name, namespace in dict.fromkeys(names):
            try:
                _show(await up.delete(name, namespace))
            except Missing as error:
                missing.append(str(error))
    if missing and not may_be_gone:
        fail(*missing)


def without_kind(arguments: list[str]) -> list[str]:
    """kubectl's users write `KIND NAME` or `KIND/NAME`, and `apply` prints the latter."""
    if len(arguments) > 1 and arguments[0].lower() in _KINDS:
        return arguments[1:]
    parts = (argument.partition("/") for argument in arguments)
    return [name if name and kind.lower() in _KINDS else kind + slash + name for kind, slash, name in parts]


def _show(changes: list[Change]) -> None:
    for change in changes:
        where = "" if change.namespace == "default" else f" in namespace {change.namespace}"
        print(f"{_KIND}/{change.name} {change.outcome}{where}")
