"""A choice's deltas as OpenAI's JSON: of a chat or a completion, in a chunk or whole."""

from typing import Any

from hotseat_engine.front.apis.openai.protocol import ChatRequest, GenerationRequest
from hotseat_engine.front.outputs.choice_decoder import Delta, Scored, call_id
from hotseat_engine.front.tokenizer import Tokenizer


class Writer:
    def __init__(self, tokenizer: Tokenizer, request: GenerationRequest, answer: str) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._answer = answer

    def choice(self, deltas: list[Delta]) -> dict[str, Any]:
        request, last = self._request, deltas[-1]
        scores = [each for delta in deltas for each in delta.scores]
        if isinstance(request, ChatRequest):
            said = {"delta" if request.stream else "message": self._message(deltas, request)}
            logprobs = {"content": list(map(self._chat_score, scores)), "refusal": None} if scores else None
        else:
            said = {"text": _joined(deltas, "content")}
            logprobs = self._completion_scores(scores) if scores else None
        ending = {"finish_reason": last.finish} | ({"stop_reason": last.stop_reason} if last.finish else {})
        return {"index": last.choice, **said, "logprobs": logprobs, **ending}

    def _message(self, deltas: list[Delta], request: ChatRequest) -> Any:
        calls: dict[int, dict[str, Any]] = {}
        for part, number in (each for delta in deltas for each in delta.parts):
            if part.kind in ("name", "arguments"):
                call = calls.setdefault(number, {"index": number} if request.stream else {})
                function = call.setdefault("function", {"arguments": ""})
                function[part.kind] = function.get(part.kind, "") + part.text
                if part.kind == "name":
                    call |= {"id": call_id(self._answer, deltas[0].choice, number), "type": "function"}
        content, reasoning = _joined(deltas, "content"), _joined(deltas, "reasoning")
        message: dict[str, Any] = {} if request.stream else {"role": "assistant", "refusal": None}
        message["content"] = content or (None if calls or reasoning else "")
        if reasoning and request.include_reasoning:
            # vLLM has had both names.
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return message | ({"tool_calls": list(calls.values())} if calls else {})

    def _chat_score(self, scored: Scored) -> dict[str, Any]:
        def described(token: int, logprob: float) -> dict[str, Any]:
            content = self._tokenizer.bytes_of(token)
            return {"token": content.decode(errors="replace"), "logprob": logprob, "bytes": list(content)}

        logprob, best = (scored.score.logprob, scored.score.best) if scored.score else (0.0, [])
        return described(scored.token, logprob) | {"top_logprobs": [described(*each) for each in best]}

    def _completion_scores(self, scores: list[Scored]) -> dict[str, Any]:
        def name(token: int) -> str:
            content = self._tokenizer.bytes_of(token)
            try:
                return content.decode()
            except UnicodeDecodeError:
                # OpenAI's spelling, which keeps parts of characters apart as keys.
                return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)

        return {
            "tokens": [name(each.token) for each in scores],
            "token_logprobs": [each.score and each.score.logprob for each in scores],
            "top_logprobs": [
                each.score
                and {
                    name(token): value
                    for token, value in (*each.score.best, (each.token, each.score.logprob))
                }
                for each in scores
            ],
            "text_offset": [each.offset for each in scores],
        }


def _joined(deltas: list[Delta], kind: str) -> str:
    return "".join(part.text for delta in deltas for part, _ in delta.parts if part.kind == kind)
