"""Reads the values of the flags in `options.py`. Each function is an argparse `type`."""

import argparse
import contextlib
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from hotseat_engine.checkpoint.quantization import INSTEAD, METHODS
from hotseat_engine.config.speculation import Speculation, speculation_from
from hotseat_engine.contract import MOST_ADAPTERS
from hotseat_shared.http.cors import parse_origin
from hotseat_shared.sizes import parse_size
from hotseat_shared.tracing import parse_endpoint

_MOST_RANKS = 64
SAMPLING_KEYS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "max_tokens",
    "max_new_tokens",
)
_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
# The engine sets these variables of a chat template itself.
_OWN_VARIABLES = {"chat_template", "conversation", "messages", "tokenize", "tools"}


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def token_count(text: str) -> int:
    """As in vLLM, 4k is 4,000 and 4K is 4,096."""
    short = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kKmM])", text)
    return count(str(int(Decimal(short[1]) * _MULTIPLES[short[2]])) if short else text)


def model_length(text: str) -> int | None:
    return None if text in ("auto", "-1") else token_count(text)


def quantization(text: str) -> str | None:
    if text.lower() not in (*METHODS, "none"):
        raise argparse.ArgumentTypeError(f"{text} is not supported. {INSTEAD.removesuffix('.')}")
    return text.lower() if text.lower() in METHODS else None


def kv_dtype(text: str) -> str:
    if text not in ("auto", "fp8", "fp8_e4m3", "bfloat16", "float16", "float32"):
        raise argparse.ArgumentTypeError(
            f"{text} is not supported; use auto, or fp8, which is e4m3 and runs on every GPU and on the CPU"
        )
    return text.removesuffix("_e4m3")


def api_key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("a key is empty; leave the flag out to serve without one")
    return text.strip()


def json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")


def sampling_defaults(text: str) -> dict[str, Any]:
    if unknown := (given := json_object(text)).keys() - SAMPLING_KEYS:
        raise argparse.ArgumentTypeError(f"it has {min(unknown)}, and takes: {', '.join(SAMPLING_KEYS)}")
    return given


def template_variables(text: str) -> dict[str, Any]:
    if taken := (given := json_object(text)).keys() & _OWN_VARIABLES:
        raise argparse.ArgumentTypeError(f"it has {min(taken)}, which the engine sets itself; leave that out")
    return given


def origins(text: str) -> list[str]:
    listed = None
    with contextlib.suppress(ValueError):
        listed = json.loads(text)
    if not isinstance(listed, list):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON list, like '["https://example.com"]'""")
    with _explained():
        return [parse_origin(str(origin)) for origin in listed]


def endpoint(text: str) -> str:
    with _explained():
        return parse_endpoint(text)


def speculation(text: str) -> Speculation:
    with _explained():
        return speculation_from(json_object(text))


def rank_count(text: str) -> int:
    if count(text) > _MOST_RANKS:
        raise argparse.ArgumentTypeError(
            f"a replica runs on one machine, and on at most {_MOST_RANKS} devices"
        )
    return int(text)


def slot_count(text: str) -> int:
    if count(text) > MOST_ADAPTERS:
        raise argparse.ArgumentTypeError(f"a model has at most {MOST_ADAPTERS} adapters")
    return int(text)


def port(text: str) -> int:
    if count(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text} is not a port")
    return int(text)


def positive(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or float(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def share(text: str) -> float:
    if positive(text) > 1:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1")
    return float(text)


def gibibytes(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 2**20:
            return int(float(text) * 2**30)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of GiB; write it like 4 or 0.5")


def size(text: str) -> int:
    with _explained():
        return parse_size(text)


def devices(text: str) -> list[str]:
    names = text.split(",")
    for name in names:
        if name.startswith("cpu:"):
            size(name.removeprefix("cpu:"))
        elif not re.fullmatch(r"cpu|cuda(:\d+)?|GPU-[0-9a-fA-F-]{36}", name):
            raise argparse.ArgumentTypeError(f"{name!r} is not cuda:N, a GPU's UUID or cpu:SIZE")
    return names


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """argparse would replace the message of a `ValueError` with "invalid value"."""
    try:
        yield
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
