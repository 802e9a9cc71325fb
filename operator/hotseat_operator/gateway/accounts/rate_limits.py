"""Holds each account to its rpm, tpm and concurrency, as far as one gateway sees its requests."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable

from hotseat_operator.gateway.accounts.key_lines import RateLimits
from hotseat_shared.http.refusal import Refusal

_WINDOW_SECONDS = 60.0
# What is counted within this time expires together, which bounds a window's memory.
_GRAIN_SECONDS = 0.1
_BYTES_PER_TOKEN = 4
# A guess at a prompt takes at most this share of tpm, since an image has far more bytes than tokens.
_MOST_GUESSED = 0.25


class _Window:
    """Owns what has been counted in the last minute."""

    def __init__(self) -> None:
        self._total = 0
        # Each is a time, and the amount that expires then.
        self._parts: deque[tuple[float, int]] = deque()

    def add(self, amount: int, now: float) -> None:
        self._total = self.total(now) + amount
        expiry = now + _WINDOW_SECONDS
        if self._parts and expiry - self._parts[-1][0] < _GRAIN_SECONDS:
            expiry, earlier = self._parts.pop()
            amount += earlier
        self._parts.append((expiry, amount))

    def total(self, now: float) -> int:
        while self._parts and self._parts[0][0] <= now:
            self._total -= self._parts.popleft()[1]
        return self._total

    def seconds_until_below(self, limit: int, now: float) -> float:
        left, until = self.total(now), now
        for expiry, amount in self._parts:
            if left < limit:
                break
            left, until = left - amount, expiry
        return until - now

    def seconds_until_empty(self, now: float) -> float:
        return self._parts[-1][0] - now if self.total(now) else 0.0


class _Account:
    def __init__(self) -> None:
        self.requests, self.tokens = _Window(), _Window()
        self.open = 0
        # The guesses at the prompts of the open requests whose tokens no engine has counted yet.
        self.guessed = 0


class Permit:
    """One open request's part in its account's limits. `close` gives it back."""

    def __init__(self, account: _Account, guess: int, clock: Callable[[], float]) -> None:
        self._account, self._guess, self._clock = account, guess, clock
        self._counted = 0
        account.requests.add(1, clock())
        account.open += 1
        account.guessed += guess

    def count(self, tokens: int) -> None:
        """`tokens` are all that the request has used so far. They replace the guess."""
        if tokens > self._counted:
            self._account.tokens.add(tokens - self._counted, self._clock())
            self._account.guessed -= self._guess
            self._counted, self._guess = tokens, 0

    def close(self, *, abandoned: bool) -> None:
        """If a client has left before any count came, the guess stands. An engine may have done the work."""
        if abandoned and self._guess:
            self.count(self._guess)
        self._account.guessed -= self._guess
        self._account.open -= 1


class RateLimiter:
    """Owns each account's counts. They belong to its name, so they outlast a change of keys or limits."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._accounts: defaultdict[str, _Account] = defaultdict(_Account)

    def admit(self, name: str, limits: RateLimits, prompt_bytes: int) -> Permit:
        """Raises a 429 for the limit that will hold longest. A request that is refused counts for nothing."""
        account, now = self._accounts[name], self._clock()
        reached = []
        if limits.rpm and account.requests.total(now) >= limits.rpm:
            wait = account.requests.seconds_until_below(limits.rpm, now)
            reached.append((wait, f"{limits.rpm} requests a minute (rpm)"))
        if limits.tpm and account.tokens.total(now) + account.guessed >= limits.tpm:
            wait = account.tokens.seconds_until_below(limits.tpm, now)
            reached.append((wait, f"{limits.tpm} tokens a minute (tpm)"))
        if limits.concurrency and account.open >= limits.concurrency:
            reached.append((0.0, f"{limits.concurrency} open requests (concurrency)"))
        if reached:
            wait, limit = max(reached)
            seconds = max(math.ceil(wait), 1)
            message = f"key {name} has reached its limit of {limit}; try again in {seconds} s"
            raise Refusal(429, message, code="rate_limit_exceeded", retry_after=seconds)
        guess = min(prompt_bytes // _BYTES_PER_TOKEN, int((limits.tpm or 0) * _MOST_GUESSED))
        return Permit(account, guess, self._clock)

    def headers(self, name: str, limits: RateLimits) -> dict[str, str]:
        """OpenAI's headers, for each limit that the account has. A reset is when all of a limit is back."""
        account, now, headers = self._accounts[name], self._clock(), {}
        for unit, limit, window, guessed in (
            ("requests", limits.rpm, account.requests, 0),
            ("tokens", limits.tpm, account.tokens, account.guessed),
        ):
            if limit:
                headers[f"x-ratelimit-limit-{unit}"] = str(limit)
                headers[f"x-ratelimit-remaining-{unit}"] = str(max(limit - window.total(now) - guessed, 0))
                headers[f"x-ratelimit-reset-{unit}"] = f"{round(window.seconds_until_empty(now), 3):g}s"
        return headers
