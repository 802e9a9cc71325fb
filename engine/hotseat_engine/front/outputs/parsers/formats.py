"""The formats under vLLM's names, and the signs by which a model's template or vocabulary shows its own."""

from hotseat_engine.front.outputs.parsers.gemma4 import GEMMA_4
from hotseat_engine.front.outputs.parsers.interface import CallFormat
from hotseat_engine.front.outputs.parsers.json_calls import GRANITE_3, HERMES, LLAMA_3
from hotseat_engine.front.outputs.parsers.mistral import MISTRAL
from hotseat_engine.front.outputs.parsers.qwen_xml import QWEN_XML
from hotseat_engine.front.outputs.parsers.reasoning import (
    GEMMA_4_THOUGHT,
    GRANITE_3_2,
    GRANITE_3_3,
    MISTRAL_THINK,
    THINK,
    ReasoningFormat,
)

# The values of --tool-call-parser. If several formats can read a template's calls, the first is taken.
CALL_FORMATS: dict[str, CallFormat] = {
    "hermes": HERMES,
    "granite4": HERMES,
    "granite": GRANITE_3,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
    "gemma4": GEMMA_4,
    "mistral": MISTRAL,
    "llama3_json": LLAMA_3,
}
# Each pair has one opener, after which a model that knows both may write either.
ALSO_READ: dict[CallFormat, CallFormat] = {HERMES: QWEN_XML, QWEN_XML: HERMES}

# The values of --reasoning-parser.
REASONING_FORMATS: dict[str, tuple[ReasoningFormat, ...]] = {
    "deepseek_r1": (THINK,),
    "qwen3": (THINK,),
    "granite": (GRANITE_3_3, GRANITE_3_2),
    "gemma4": (GEMMA_4_THOUGHT,),
    "mistral": (MISTRAL_THINK,),
}
# A model reasons in a format if it knows all of that format's closing markers.
DETECTED_REASONING = (GRANITE_3_2, GRANITE_3_3, GEMMA_4_THOUGHT, MISTRAL_THINK, THINK)

# Markers of the formats that have no parser here, with vLLM's name for each, or else its maker's.
FOREIGN_CALLS = {
    "<\uff5ctool\u2581calls\u2581begin\uff5c>": "deepseek_v3",
    "<\uff5cDSML\uff5c": "deepseek_v32",
    "<arg_key>": "glm45",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<|channel|>commentary": "openai (Harmony)",
    "<minimax:tool_call>": "minimax_m2",
    "<seed:tool_call>": "seed_oss",
    "<|START_ACTION|>": "cohere_command3",
    "<|tool_call_start|>": "lfm2",
    "<|python_start|>": "llama4_pythonic",
    "<|tools_prefix|>": "apertus",
    "<|action_start|>": "internlm",
    "<start_function_call>": "functiongemma",
    "<function_call>": "granite-20b-fc",
    "<function_calls>": "olmo3",
    "<tool_calls>": "jamba",
    "<TOOLCALL>": "Nemotron's <TOOLCALL>",
    "functools[": "phi4_mini_json",
}
