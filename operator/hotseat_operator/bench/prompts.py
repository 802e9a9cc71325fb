"""What `bench serve` asks: random words, or the lines of a JSONL file."""

import json
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from hotseat_operator.bench.client import Failure, Messages

# These words are common enough to be one token each in most vocabularies.
_WORDS = (
    "time year people way day man thing life child world school state family group country problem hand part "
    "place case week company system program question work number night point home water room mother area "
    "money story fact month right study book eye job word business issue side kind head house service friend"
)
_Count = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    max_tokens: int | None = None


class _Line(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    messages: Annotated[Messages, msgspec.Meta(min_length=1)] | None = None
    # OpenAI's two APIs and vLLM's data sets each have their own name for this limit.
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    output_tokens: _Count | None = None


def random_prompts(words: int, rng: random.Random) -> Iterator[Prompt]:
    vocabulary = _WORDS.split()
    while True:
        yield Prompt(" ".join(rng.choices(vocabulary, k=words)))


def read_prompts(path: Path, *, chat: bool) -> list[Prompt]:
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        lines = content.decode(json.detect_encoding(content)).encode().splitlines()
    except OSError as error:
        raise Failure(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise Failure(f"{path} is not Unicode text; save it as UTF-8") from None
    prompts = []
    for number, line in enumerate(lines, 1):
        try:
            prompts += [_prompt(msgspec.json.decode(line), chat=chat)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            shape = 'one JSON object, like {"prompt": "Hello"} or {"messages": [...]}'
            raise Failure(f"{path}, line {number}: {error}. Each line is {shape}.") from None
    if not prompts:
        raise Failure(f"{path} holds no prompt")
    return prompts


def _prompt(value: Any, *, chat: bool) -> Prompt:
    # A line of OpenAI's batch format has the request under `body`.
    fields = value.get("body", value) if isinstance(value, dict) else value
    line = msgspec.convert({"prompt": fields} if isinstance(fields, str) else fields, _Line, strict=False)
    content = line.messages or line.prompt
    if not content or (line.messages and line.prompt):
        raise ValueError("it needs either prompt or messages")
    if line.messages and not chat:
        raise ValueError("messages cannot be sent with --completions")
    return Prompt(content, line.max_completion_tokens or line.max_tokens or line.output_tokens)
