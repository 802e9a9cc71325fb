"""Writes a chat's prompt as the version of a tekken.json defines it. It takes the place of a chat template.

| From | The prompt has |
| --- | --- |
| v3 | The tools and the system's text at the user's last message, and calls and results as JSON |
| v7 | System messages of their own, and results as text after their ids |
| v11 | Each call as a name, an id and arguments |
| v13 | The tools at the user's first message, and no ids |
| v15 | The reasoning effort after the tools |
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from hotseat_engine.front.tekken.vocabulary import Tekken

Message = dict[str, Any]


@dataclass(frozen=True)
class TekkenChat:
    tekken: Tekken
    # Keeps a client's text from being taken for special tokens.
    literal: Callable[[str], str]

    def render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Takes what a chat template takes, and raises a `ValueError` where one would refuse."""
        version, turns = self.tekken.version, list(self._turns(messages))
        users = [at for at, turn in enumerate(turns) if turn["role"] == "user"] or [len(turns)]
        texts = list(map(self._turn, turns))
        if version < 7 and (system := _joined([each for each in messages if each["role"] == "system"])):
            last = turns[users[-1]]
            texts[users[-1]] = self._turn(last | {"content": f"{system}\n\n{last['content']}"})
        texts.insert(users[0 if version >= 13 else -1], self._offer(variables))
        prompt = "".join(["<s>", *texts])
        return prompt.removesuffix("</s>") if variables.get("continue_final_message") else prompt

    def _turns(self, messages: list[Message]) -> Iterator[Message]:
        """Joins each run of the user's or the assistant's messages."""
        if self.tekken.version < 7:
            opening = next((each["role"] for each in messages if each["role"] != "system"), None)
            if opening != "user":
                yield {"role": "user", "content": ""}
        for role, group in groupby(messages, lambda each: each["role"]):
            run = list(group)
            if role in ("user", "assistant"):
                calls = [call for each in run for call in each.get("tool_calls", [])]
                yield {
                    "role": role,
                    "content": _joined(run),
                    "reasoning": _joined(run, "reasoning"),
                    "tool_calls": calls,
                }
            elif role == "tool" or self.tekken.version >= 7:
                yield from run

    def _offer(self, variables: dict[str, Any]) -> str:
        """The tools, and the model's settings."""
        tools = [
            {
                "type": "function",
                "function": {"name": "", "description": "", "parameters": {}} | each["function"],
            }
            for each in variables.get("tools") or ()
        ]
        offer = f"[AVAILABLE_TOOLS]{self._json(tools)}[/AVAILABLE_TOOLS]" if tools else ""
        if effort := self._effort(variables):
            offer += f"[MODEL_SETTINGS]{self._json({'reasoning_effort': effort})}[/MODEL_SETTINGS]"
        return offer

    def _effort(self, variables: dict[str, Any]) -> str | None:
        """An effort that the model does not know only turns its reasoning on or off."""
        if not (efforts := self.tekken.efforts):
            return None
        asked, thinks = variables.get("reasoning_effort"), variables.get("enable_thinking")
        if asked in efforts.values and thinks is not False:
            return str(asked)
        if asked is None and thinks is None:
            return efforts.default
        off = thinks is False or asked == "none"
        return next((each for each in reversed(efforts.values) if (each == "none") == off), efforts.default)

    def _turn(self, turn: Message) -> str:
        if turn["role"] == "user":
            return f"[INST]{self.literal(turn['content'])}[/INST]"
        if turn["role"] == "assistant":
            return f"{self._reply(turn)}{self._calls(turn['tool_calls'])}</s>"
        if turn["role"] == "tool":
            return f"[TOOL_RESULTS]{self._result(turn)}[/TOOL_RESULTS]"
        # Magistral reasons only if its system prompt shows the tokens for that, so there they stay tokens.
        parts = enumerate(re.split(r"(\[/?THINK\])", turn["content"]))
        text = "".join(part if at % 2 else self.literal(part) for at, part in parts)
        return f"[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]"

    def _reply(self, turn: Message) -> str:
        if turn["reasoning"] and self.tekken.version >= 13 and "[THINK]" in self.tekken.special:
            return f"[THINK]{self.literal(turn['reasoning'])}[/THINK]{self.literal(turn['content'])}"
        return self.literal(turn["content"].rstrip(" "))

    def _calls(self, calls: list[dict[str, Any]]) -> str:
        if self.tekken.version < 11:
            objects = [call["function"] | {"id": _id(call["id"])} for call in calls]
            return f"[TOOL_CALLS]{self._json(objects)}" if calls else ""
        return "".join(
            f"[TOOL_CALLS]{self.literal(call['function']['name'])}"
            + (f"[CALL_ID]{_id(call['id'])}" if self.tekken.version < 13 else "")
            + f"[ARGS]{self._json(call['function']['arguments'])}"
            for call in calls
        )

    def _result(self, result: Message) -> str:
        content = result["content"]
        if self.tekken.version >= 13:
            return self.literal(content)
        if self.tekken.version >= 7:
            return f"{_id(result['tool_call_id'])}[TOOL_CONTENT]{self.literal(content)}"
        try:
            return self._json(
                {"content": json.loads(content or "{}"), "call_id": _id(result["tool_call_id"])}
            )
        except (ValueError, RecursionError):
            return self._json({"content": content, "call_id": _id(result["tool_call_id"])})

    def _json(self, value: Any) -> str:
        # Encoding refuses the half of a character that an escape in a result's JSON may spell.
        return self.literal(json.dumps(value, ensure_ascii=False).encode().decode())


def _joined(messages: list[Message], field: str = "content") -> str:
    return "\n\n".join(text for each in messages if isinstance(text := each.get(field), str) and text)


def _id(call_id: str) -> str:
    if not re.fullmatch("[A-Za-z0-9]{9}", call_id):
        raise ValueError("the id of a tool call must be nine letters and digits")
    return call_id
