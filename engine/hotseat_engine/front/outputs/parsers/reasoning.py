"""The markers between which models write their reasoning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    # The word that follows the opener, where that opens a channel and the word names it.
    channel: str = ""
    # The markers in which the model wraps the answer that follows its reasoning, if it does.
    answer: tuple[str, str] | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *(self.answer or ()))


THINK = ReasoningFormat("<think>", "</think>")
GRANITE_3_2 = ReasoningFormat("Here is my thought process:", "Here is my response:")
GRANITE_3_3 = ReasoningFormat("<think>", "</think>", answer=("<response>", "</response>"))
GEMMA_4_THOUGHT = ReasoningFormat("<|channel>", "<channel|>", channel="thought")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
