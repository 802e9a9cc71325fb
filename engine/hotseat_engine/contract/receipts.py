"""How an engine tells a gateway what a request has used. It is the same for every API."""

import msgspec

# A gateway asks for receipts with this header. The response then has the same header, with a `Receipt` as
# JSON. A stream has newer ones in its marks: in that of its first token, and in its last.
RECEIPT_HEADER = "Hotseat-Receipt"
# Where a request's time goes. The first two come before its first step, without the GPU and with it. A pause
# is time without the GPU after that step.
PHASES = GPU_WAIT, QUEUE, PREFILL, DECODE, PAUSED = "gpu_wait", "queue", "prefill", "decode", "paused"


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True):
    """A request's tokens and times so far. It has no tokens until the request has had a result."""

    prompt_tokens: int = 0
    # How many of the prompt's tokens came from the prefix cache.
    cached_tokens: int = 0
    # These include the tokens with which a stream was resumed.
    output_tokens: int = 0
    # The seconds in each of the `PHASES`.
    seconds: dict[str, float] = {}

    def sentence(self) -> str:
        """The end of a request's log line."""
        times = ", ".join(f"{label} {self.seconds.get(phase, 0):.3f}" for phase, label in _LABELS.items())
        tokens = f"{self.prompt_tokens} prompt ({self.cached_tokens} cached), {self.output_tokens} output"
        return f"; seconds: {times}; tokens: {tokens}"

    def log_fields(self) -> dict[str, float]:
        return {name: round(self.seconds.get(phase, 0.0), 3) for phase, name in _FIELDS.items()} | {
            "promptTokens": self.prompt_tokens,
            "cachedTokens": self.cached_tokens,
            "outputTokens": self.output_tokens,
        }

    def span_attributes(self) -> dict[str, float]:
        """Tokens have OpenTelemetry's names."""
        return {f"hotseat.{phase}_seconds": self.seconds.get(phase, 0.0) for phase in PHASES} | {
            "gen_ai.usage.input_tokens": self.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": self.cached_tokens,
            "gen_ai.usage.output_tokens": self.output_tokens,
        }


_LABELS = {phase: phase for phase in PHASES} | {GPU_WAIT: "GPU wait"}
_FIELDS = {phase: f"{phase}Seconds" for phase in PHASES} | {GPU_WAIT: "gpuWaitSeconds"}
