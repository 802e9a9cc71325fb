"""The values of `--lora-modules`."""

import argparse
from collections import Counter

import msgspec

from hotseat_engine.contract import MOST_ADAPTERS, Adapter


class _Module(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's JSON form. An engine has one model, so `base_model_name` says nothing new."""

    name: str
    path: str
    base_model_name: str | None = None
    revision: str = "main"


def lora_module(text: str) -> Adapter:
    if text.lstrip().startswith("{"):
        try:
            module = msgspec.json.decode(text, type=_Module)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise argparse.ArgumentTypeError(f"{text!r} is not an adapter: {error}") from None
    else:
        name, _, path = text.partition("=")
        module = _Module(name, path)
    if not module.name.strip() or not module.path or not module.name.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME=PATH nor JSON with a name and a path")
    return Adapter(module.name, module.path, module.revision)


def listing_fault(adapters: list[Adapter], served_names: list[str]) -> str | None:
    """Says what is wrong with the list as a whole, if anything is."""
    if len(adapters) > MOST_ADAPTERS:
        return f"--lora-modules lists {len(adapters)} adapters, and a model may have {MOST_ADAPTERS}"
    uses = Counter([*set(served_names), *(adapter.name for adapter in adapters)])
    if twice := [name for name, count in uses.items() if count > 1]:
        return f"--lora-modules uses the name {twice[0]}, which the model or another adapter has"
    return None
