"""Random loops of an agent, and what must hold in each of their turns."""

from hotseat_engine.front.outputs.events import Reasoning, Text, ToolArguments, ToolCall
from tests.engine.front.chat.agent import THOUGHTS, reply_of

_TEXTS = [
    "Oslo",
    "2",
    "true",
    'a "b" \\',
    "x\n  y\n",
    "é你🙂",
    "{a:[1,",
    "</par",
    "a</parameter>b",
    "<|",
    "}",
    "",
]
_VALUES = {
    "city": _TEXTS,
    "days": [0, -3, 10**20],
    "hourly": [True, False],
    "near": [{}, {"at": []}, {"at": [1.5, -2]}],
    "units": [None, "metric"],
}


def parts_of(events):
    calls = []
    for event in events:
        if isinstance(event, ToolCall):
            calls.append((event.name, ""))
        elif isinstance(event, ToolArguments):
            calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
    texts = ("".join(each.text for each in events if isinstance(each, kind)) for kind in (Reasoning, Text))
    return *texts, calls


def _call(random):
    chosen = {key: random.choice(values) for key, values in _VALUES.items() if random.random() < 0.5}
    return ("weather", chosen) if chosen else ("now", {})


def run_loop(model, calls_as, thoughts_as, random):
    """The model calls tools twice and then answers. Every turn is also cut off at each of its tokens."""
    system = [{"role": "system", "content": "Be brief."}] if random.random() < 0.5 else []
    messages = [*system, {"role": "user", "content": "How is the weather?"}]
    effort = {"reasoning_effort": "high"} if thoughts_as else {}
    shown = [message["content"] for message in messages]
    for number, count in enumerate([*random.sample([1, 2], 2), 0]):
        turn = model.ask(messages, **effort)
        assert [text for text in ["now", *shown] if text not in turn.prompt] == []
        calls = [_call(random) for _ in range(count)]
        content = "It is 3 < 5 [°C]." if not calls or (calls_as != "llama" and random.random() < 0.3) else ""
        text, thought = reply_of(content, calls, calls_as), ""
        opener = THOUGHTS[thoughts_as].partition("{}")[0] if thoughts_as else None
        opened = opener and turn.prompt.rstrip().endswith(opener.strip())
        if opened or (opener and random.random() < 0.7):
            thought = "Hm, <b> or\n[c]?"
            text = THOUGHTS[thoughts_as].format(thought, text).removeprefix(opener if opened else "")

        tokens = turn.tokens_of(text)
        answer = turn.answer_of(tokens)
        assert (answer.decoded, answer.finish) == (
            (thought, content, calls),
            "tool_calls" if calls else "stop",
        )
        for length in range(1, len(tokens)):
            _check_cut(model, messages, turn, tokens[:length], random)

        messages += answer.sent_back(f"Result {number}.{{}}".format)
        shown += [f"Result {number}.{at}" for at in range(count)]
    assert "And tomorrow?" in model.ask([*messages, {"role": "user", "content": "And tomorrow?"}]).prompt


def _check_cut(model, messages, turn, tokens, random):
    answer = turn.answer_of(tokens)
    at_once = turn.reply_format.parser().push(turn.tokenizer.decode(tokens), last=True)
    assert (answer.parts, answer.finish) == (parts_of(at_once), "length")
    # The agent answers the calls, or its user steps in, before or after their results.
    follows = answer.sent_back()[: random.choice([1, None, None])]
    if follows[-1]["role"] != "tool" or random.random() < 0.3:
        follows.append({"role": "user", "content": "Go on."})
    assert follows[-1]["content"] in model.ask([*messages, *follows]).prompt
