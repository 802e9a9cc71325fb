"""Tells from a model's chat template and vocabulary how it writes tool calls and reasoning."""

import json
import re
from dataclasses import dataclass

from hotseat_engine.front.chat.history import Accepts
from hotseat_engine.front.chat.probe import FUNCTION, conversation, rendered
from hotseat_engine.front.outputs.events import ToolArguments
from hotseat_engine.front.outputs.parsers.formats import (
    ALSO_READ,
    CALL_FORMATS,
    DETECTED_REASONING,
    FOREIGN_CALLS,
    HARMONY_REASONING_PARSER,
    HARMONY_TOOL_PARSER,
    REASONING_FORMATS,
)
from hotseat_engine.front.outputs.parsers.harmony import CHANNEL, MESSAGE
from hotseat_engine.front.outputs.parsers.interface import CallFormat
from hotseat_engine.front.outputs.parsers.json_calls import FUNCTOOLS, PHI_4
from hotseat_engine.front.outputs.parsers.reasoning import ReasoningFormat
from hotseat_engine.front.outputs.parsers.reply import MarkedReply
from hotseat_engine.front.requests.request import ToolUse
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_shared.http.refusal import Refusal

_HERMES = CALL_FORMATS["hermes"]
_ARGUMENTS = conversation("u c")[1]["tool_calls"][0]["function"]["arguments"]


@dataclass(frozen=True)
class Calls:
    """How a model calls tools."""

    # The formats that are read. The first is the one that the model is told of, and that a grammar holds.
    formats: tuple[CallFormat, ...]
    # The markers of other formats that the model knows, with the formats' names.
    foreign: dict[str, str]
    # The name of the template's own format, if that has no parser.
    unparsable: str | None = None


def speaks_harmony(tokenizer: Tokenizer, tool_parser: str | None, reasoning_parser: str | None) -> bool:
    flagged = tool_parser == HARMONY_TOOL_PARSER or reasoning_parser == HARMONY_REASONING_PARSER
    return flagged or all(marker in tokenizer.template_text for marker in (CHANNEL, MESSAGE))


def calls_of(tokenizer: Tokenizer, accepts: Accepts, parser: str | None) -> Calls:
    """`parser` is the value of --tool-call-parser, which comes before what the template suggests."""
    offer = rendered(tokenizer, conversation("u"), [FUNCTION], accepts) if accepts.tools else ""
    sample = _sample_call(tokenizer, accepts) if accepts.calls else ""
    own = _phis_format(tokenizer, offer) or _own_format(sample)
    named = [] if own else _foreign_markers(sample + offer + tokenizer.template_text)
    tokens = [marker for marker in FOREIGN_CALLS if tokenizer.marker_id(marker) is not None]
    foreign = {marker: FOREIGN_CALLS[marker] for marker in (*named, *tokens)}
    if not (parser or own) and (named or sample):
        return _without_parser(sample, named, foreign)
    first = CALL_FORMATS[parser] if parser else own or _suggested(tokenizer, offer)
    formats = (each for each in (first, own, ALSO_READ.get(first)) if each)
    return Calls(tuple(dict.fromkeys(formats)), foreign)


def _phis_format(tokenizer: Tokenizer, offer: str) -> CallFormat | None:
    """The templates for Phi-4-mini show no calls, or show them otherwise than they ask for them."""
    if FUNCTOOLS.openers[0] in offer:
        return FUNCTOOLS
    return PHI_4 if any(each in tokenizer.template_text for each in ("<|/tool|>", PHI_4.closer)) else None


def _own_format(sample: str) -> CallFormat | None:
    """The format that reads a call as the template writes it."""
    if _foreign_markers(sample):
        return None
    readers = [each for each in CALL_FORMATS.values() if _reads(each, sample)]
    # GLM's two spellings are read alike, and only their writers differ.
    writers = [each for each in readers if each.written([(FUNCTION.name, _ARGUMENTS)]) in sample]
    return next(iter(writers + readers), None)


def _foreign_markers(text: str) -> list[str]:
    return [marker for marker in FOREIGN_CALLS if marker in text]


def _without_parser(sample: str, named: list[str], foreign: dict[str, str]) -> Calls:
    """For a template whose format has no parser. Its name is that of a known marker, or else a quotation."""
    name = foreign[named[0]] if named else _described(sample)
    if not named and (opener := re.match(r"\s*(<[^<>\s=]+[>=]|\[[A-Z_]+\])", sample)):
        foreign = foreign | {opener[1]: name}
    return Calls((_HERMES, ALSO_READ[_HERMES]), foreign, unparsable=name)


def _described(sample: str) -> str:
    kind = "pythonic" if f"{FUNCTION.name}(" in sample else "one of its own"
    return f"{kind}, as in `{' '.join(sample.split())[:120]}`"


def _sample_call(tokenizer: Tokenizer, accepts: Accepts) -> str:
    """The template's text from where a reply with a call begins, up to the call's result."""
    plain, calling = (
        rendered(tokenizer, conversation(each), [FUNCTION], accepts) for each in ("u a", "u c r")
    )
    start = next((at for at, pair in enumerate(zip(plain, calling, strict=False)) if len(set(pair)) > 1), 0)
    # The two replies may begin with different markers whose first characters are the same.
    begun = re.search(r"[<\[][^<>\[\]\s]*\Z", calling[:start])
    return calling[begun.start() if begun else start :].partition("Probed3")[0]


def _reads(format: CallFormat, sample: str) -> bool:
    reply = MarkedReply(calls=(format,), tool_use=ToolUse([FUNCTION], required=False, single=True))
    try:
        events = reply.parser().push(sample, last=True)
    except Refusal:
        return False
    arguments = "".join(event.text for event in events if isinstance(event, ToolArguments))
    return "".join(arguments.split()) == json.dumps(_ARGUMENTS, separators=(",", ":"))


def _suggested(tokenizer: Tokenizer, offer: str) -> CallFormat:
    """For a template that shows no call: the format that it describes, or whose opener is a token."""
    if "<parameter=" in offer:
        return CALL_FORMATS["qwen3_coder"]
    if "<arg_key>" in offer:
        return CALL_FORMATS["glm45" if "</arg_key>\n" in offer else "glm47"]
    for format in CALL_FORMATS.values():
        if format.openers[0] in offer:
            return format
    if tokenizer.marker_id(PHI_4.closer) is not None:
        return PHI_4
    for format in map(CALL_FORMATS.__getitem__, ("granite", "llama3_json", "mistral", "gemma4")):
        if tokenizer.marker_id(format.openers[0]) is not None:
            return format
    return _HERMES


def reasoning_of(tokenizer: Tokenizer, parser: str | None) -> tuple[ReasoningFormat, ...]:
    """The formats whose markers the model knows, and then those of --reasoning-parser."""

    def known(marker: str) -> bool:
        return marker in tokenizer.template_text or tokenizer.marker_id(marker) is not None

    found = [each for each in DETECTED_REASONING if known(each.closer) and all(map(known, each.answer or ()))]
    return tuple(dict.fromkeys([*found, *(REASONING_FORMATS[parser] if parser else ())]))


def begins_with_line_break(tokenizer: Tokenizer, accepts: Accepts) -> bool:
    """Whether the template puts a line break between the end of a prompt and the reply."""
    prompt, chat = (rendered(tokenizer, conversation(each), [], accepts) for each in ("u", "u a"))
    return bool(prompt) and not prompt.endswith("\n") and chat.startswith(prompt + "\n")


def thinking_switch_of(tokenizer: Tokenizer, accepts: Accepts) -> str | None:
    """The variable that turns thinking on, where that is not `enable_thinking`. Granite's is `thinking`."""

    def heeds(variable: str) -> bool:
        prompts = {
            rendered(tokenizer, conversation("u"), [], accepts, **{variable: on}) for on in (False, True)
        }
        return len(prompts) > 1

    return "thinking" if heeds("thinking") and not heeds("enable_thinking") else None
