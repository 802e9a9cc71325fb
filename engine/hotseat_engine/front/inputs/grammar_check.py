"""A child of the front that compiles each grammar in a fork of its own, which may crash or take too long.

The front sends it one socket for each grammar. A fork reads the grammar from that socket, and answers with
what a worker should compile. The front's side is `GrammarChecker`, in `grammars.py`.
"""

import json
import os
import resource
import signal
import socket
import sys
from typing import Any

import llguidance
import msgspec

from hotseat_engine.ipc.vocabulary import compiled, read_vocabulary
from hotseat_shared.linux.lineage import die_with, name_process

SECONDS = 10
_MORE_BYTES = 2**30


class Checked(msgspec.Struct):
    grammar: str = ""
    error: str = ""


def main(channel: socket.socket, vocabulary: int, front: int) -> None:
    die_with(front)
    name_process("hotseat-grammar")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    tokenizer: llguidance.LLTokenizer | str
    try:
        tokenizer = read_vocabulary(vocabulary)
    except ValueError as error:
        tokenizer = f"this model's tokenizer does not allow structured output: {error}"
    while descriptors := socket.recv_fds(channel, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as asker:
            if os.fork() == 0:
                try:
                    _limit()
                    asker.setblocking(True)
                    asker.sendall(msgspec.json.encode(_check(tokenizer, json.load(asker.makefile("rb")))))
                finally:
                    os._exit(0)


def _limit() -> None:
    """Limits the time and the memory that this fork may take."""
    signal.alarm(SECONDS)
    os.nice(10)
    with open("/proc/self/statm") as statm:  # noqa: PTH123
        most = int(statm.read().split()[0]) * resource.getpagesize() + _MORE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _check(tokenizer: llguidance.LLTokenizer | str, whole: dict[str, Any]) -> Checked:
    if isinstance(tokenizer, str):
        return Checked(error=tokenizer)
    try:
        parts = list(map(_in_lark, whole["grammars"]))
    except ValueError as error:
        return Checked(error=str(error))
    # The answer's grammar is also tried alone. Behind optional text, one that matches nothing would pass.
    for some in [*([part] for part in parts if part.get("name") == "answer"), parts]:
        matcher = compiled(tokenizer, grammar := json.dumps({"grammars": some}))
        # A warning means that part of the grammar would not be enforced, so it counts as an error.
        if fault := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            return Checked(error="it matches no text" if fault.startswith("NoExtension") else fault)
    return Checked(grammar)


def _in_lark(part: dict[str, Any]) -> dict[str, Any]:
    if "regex" in part:
        lark = json.loads(llguidance.grammar_from("regex", part["regex"]))["grammars"][0]["lark_grammar"]
    elif "choice" in part:
        lark = llguidance.grammar_from("choice", json.dumps(part["choice"]))
    elif "grammar" in part:
        lark = llguidance.grammar_from("grammar", part["grammar"])
    else:
        return part
    return {"name": part["name"], "lark_grammar": lark}


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]))
