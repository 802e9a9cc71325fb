"""An agent's loop through the front's own code, with a script in the place of the model.

The scripts write each format as its models do, and share no code with the product's writers.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import tokenizers

from hotseat_engine.front.apis.interface import ResponseInfo
from hotseat_engine.front.apis.openai.encoder import ChatEncoder
from hotseat_engine.front.apis.openai.parser import parse_chat
from hotseat_engine.front.apis.openai.protocol import ChatRequest
from hotseat_engine.front.chat.format import ChatFormat
from hotseat_engine.front.outputs.choice_decoder import ChoiceDecoder
from hotseat_engine.front.outputs.events import Usage
from hotseat_engine.front.requests.validation import parse
from hotseat_engine.front.tokenizer import Tokenizer
from hotseat_engine.ipc.messages import Token

TEMPLATES = Path(__file__).parent / "templates"
_WEATHER = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "hourly": {"type": "boolean"},
    "near": {"type": "object", "properties": {"at": {"type": "array", "items": {"type": "number"}}}},
    "units": {"type": ["string", "null"]},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": {"type": "object", "properties": _WEATHER}},
    },
    {"type": "function", "function": {"name": "now", "description": "The time."}},
]
MARKERS = """<think> </think> <tool_call> </tool_call> <|tool_call|> <|python_tag|> [TOOL_CALLS] [CALL_ID]
[ARGS] [THINK] [/THINK] <|tool_call> <tool_call|> <|"|> <|channel> <channel|>
<|tool_response> <arg_key> </arg_key> <arg_value> </arg_value>
<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|call|> <|return|>""".split()  # noqa: SIM905


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _objects(calls, key="arguments"):
    return [_json({"name": name, key: arguments}) for name, arguments in calls]


def _xml(name, arguments):
    shown = {
        key: _json(value) if isinstance(value, dict | list) else value for key, value in arguments.items()
    }
    elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in shown.items())
    return f"<tool_call>\n<function={name}>\n{elements}</function>\n</tool_call>"


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(each)}" for key, each in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else _json(value)


def _glm(calls, gap):
    def pair(key, value):
        shown = value if isinstance(value, str) else _json(value)
        return f"<arg_key>{key}</arg_key>{gap}<arg_value>{shown}</arg_value>{gap}"

    return gap.join(
        f"<tool_call>{name}{gap}{''.join(pair(*item) for item in each.items())}</tool_call>"
        for name, each in calls
    )


NEXT_MESSAGE = "<|end|><|start|>assistant"


def _harmony(calls, header):
    """The end token stands for the <|call|> after the last."""
    return NEXT_MESSAGE.join(f"{header.format(name)}<|message|>{_json(each)}" for name, each in calls)


CALLS = {
    "glm 4.5": lambda calls: _glm(calls, "\n"),
    "glm 4.7": lambda calls: _glm(calls, ""),
    "phi": lambda calls: f"<|tool_call|>[{', '.join(_objects(calls))}]<|/tool_call|>",
    "functools": lambda calls: f"functools[{', '.join(_objects(calls))}]",
    "harmony": lambda calls: _harmony(calls, "<|channel|>commentary to=functions.{} <|constrain|>json"),
    "harmony, recipient first": lambda calls: _harmony(calls, " to=functions.{}<|channel|>commentary json"),
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in _objects(calls)),
    "granite": lambda calls: f"<|tool_call|>[{', '.join(_objects(calls))}]",
    "llama": lambda calls: "; ".join(_objects(calls, "parameters")),
    "mistral": lambda calls: f"[TOOL_CALLS][{', '.join(_objects(calls))}]",
    "mistral 7B": lambda calls: f"[TOOL_CALLS] [{', '.join(_objects(calls))}]",
    "mistral named": lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{_json(each)}" for name, each in calls),
    "mistral with ids": lambda calls: "".join(
        f"[TOOL_CALLS]{name}[CALL_ID]a1B2c3D4e[ARGS]{_json(each)}" for name, each in calls
    ),
    "xml": lambda calls: "\n".join(_xml(*call) for call in calls),
    "gemma": lambda calls: "".join(
        f"<|tool_call>call:{name}{_gemma(each)}<tool_call|>" for name, each in calls
    ),
}
# Each has places for the thought and for the answer.
THOUGHTS = {
    "think": "<think>\n{}\n</think>\n\n{}",
    "granite 3.2": "Here is my thought process:\n{}\nHere is my response:\n{}",
    "granite 3.3": "<think>{}</think><response>{}</response>",
    "gemma": "<|channel>thought\n{}\n<channel|>{}",
    "mistral": "[THINK]{}[/THINK]{}",
    "glm 4.5": "\n<think>{}</think>\n{}",
    "harmony": "<|channel|>analysis<|message|>{}" + NEXT_MESSAGE + "{}",
}


def reply_of(content, calls, calls_as):
    """What the model writes after any thought."""
    written = CALLS[calls_as](calls) if calls else ""
    if content and calls_as.startswith("harmony"):
        preamble = f"<|channel|>commentary<|message|>{content}{NEXT_MESSAGE}"
        return preamble + written if calls else f"<|channel|>final<|message|>{content}"
    return content + written


def write_vocabulary_with(folder, markers):
    """Writes a tokenizer whose tokens straddle the formats' punctuation, with these special tokens."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    calls = [("weather", {"city": "Oslo", "days": 2, "hourly": True, "units": None}), ("now", {})]
    texts = [*(write([call]) for write in CALLS.values() for call in calls), *THOUGHTS.values()]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    backend.add_special_tokens(["<end>", *markers])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<end>", "eos_token": "<end>"}')
    return folder


@dataclass(frozen=True)
class Answer:
    message: dict
    finish: str

    @property
    def parts(self):
        """Its reasoning, its content, and its calls with their arguments as text."""
        calls = [tuple(call["function"][key] for key in ("name", "arguments")) for call in self.calls]
        return self.message.get("reasoning", ""), self.message["content"] or "", calls

    @property
    def calls(self):
        return self.message.get("tool_calls", [])

    @property
    def decoded(self):
        reasoning, content, calls = self.parts
        return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]

    def sent_back(self, result: Callable[[int], str] = "result {}".format):
        """The message, unchanged, and a result for each call."""
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": result(at)}
            for at, call in enumerate(self.calls)
        ]
        return [self.message, *results]


class Model:
    def __init__(self, folder, template=None, tool_parser=None, reasoning_parser=None, defaults=None):
        self.tokenizer = Tokenizer(folder, template)
        self.format = ChatFormat.of(self.tokenizer, tool_parser, reasoning_parser, defaults)

    def ask(self, messages, **body):
        return Turn(self, {"messages": messages, "tools": TOOLS} | body)


class Turn:
    """One request, which has been parsed and rendered."""

    def __init__(self, model, body):
        self.tokenizer = model.tokenizer
        self._body = parse(ChatRequest, json.dumps(body).encode())
        self.request = parse_chat(self._body)
        self.prompt = model.format.render(self.request.prompt)
        self.reply_format = model.format.reply_format(self.prompt, self.request.tool_use)

    def tokens_of(self, text):
        return [*self.tokenizer.encode(text, special=False), self.tokenizer.end_token]

    def answer(self, text):
        return self.answer_of(self.tokens_of(text))

    def answer_of(self, tokens):
        """What a client gets if the model writes these tokens. A stream must add up to the same."""
        decoder, deltas = ChoiceDecoder(0, self.request, self.tokenizer, [], self.reply_format), []
        finish = "stop" if tokens[-1] == self.tokenizer.end_token else "length"
        for at, token in enumerate(tokens, 1):
            deltas.append(decoder.push(token, Token(0, token, finish if at == len(tokens) else None, 0)))
            if deltas[-1].finish:
                break
        info, usage = ResponseInfo("id", 0, "m", 1, self.tokenizer), Usage(0)
        events = [event for delta in deltas for event in delta.events]
        (choice,) = json.loads(ChatEncoder(self._body, info).whole({0: events}, usage))["choices"]
        whole = Answer(choice["message"], choice["finish_reason"])
        encoder = ChatEncoder(self._body.model_copy(update={"stream": True}), info)
        streamed = _accumulated(filter(None, (encoder.delta(delta, usage) for delta in deltas)))
        assert (streamed.parts, streamed.calls, streamed.finish) == (whole.parts, whole.calls, whole.finish)
        return whole


def _accumulated(chunks):
    message, finish = {"content": "", "reasoning": "", "tool_calls": []}, None
    for chunk in chunks:
        (choice,) = json.loads(chunk.removeprefix(b"data: "))["choices"]
        delta, finish = choice["delta"], choice["finish_reason"]
        for key in ("content", "reasoning"):
            message[key] += delta.get(key) or ""
        for call in delta.get("tool_calls", []):
            if (at := call.pop("index")) == len(message["tool_calls"]):
                message["tool_calls"].append(call)
            else:
                message["tool_calls"][at]["function"]["arguments"] += call["function"]["arguments"]
    return Answer(message, finish)
