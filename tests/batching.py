"""Submits batches and reads their results, with OpenAI's client."""

import json
import time

ENDED = ("completed", "failed", "expired", "cancelled")


def jsonl(bodies, url="/v1/completions"):
    """Each body's id is its place in the list."""
    lines = (
        {"custom_id": str(index), "method": "POST", "url": url, "body": body}
        for index, body in enumerate(bodies)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def submit(api, content, endpoint="/v1/completions", window="24h", **more):
    """`content` is the file, or the bodies of its lines."""
    content = jsonl(content, endpoint) if isinstance(content, list) else content
    file = api.files.create(file=("input.jsonl", content), purpose="batch")
    return api.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window=window, **more)


def when(api, batch, condition, seconds=60, pause=0.1):
    """The batch, once the condition holds of it."""
    deadline = time.monotonic() + seconds
    while not condition(batch := api.batches.retrieve(batch.id)):
        assert time.monotonic() < deadline, batch
        time.sleep(pause)
    return batch


def ended(api, batch, **patience):
    return when(api, batch, lambda now: now.status in ENDED, **patience)


def results(api, batch):
    """The lines of its output file and of its error file. It checks that each request has exactly one."""
    output, errors = (
        [json.loads(line) for line in api.files.content(file).text.splitlines()] if file else []
        for file in (batch.output_file_id, batch.error_file_id)
    )
    counts = batch.request_counts
    assert (len(output), len(errors)) == (counts.completed, counts.failed)
    assert len({line["custom_id"] for line in output + errors}) == len(output + errors) == counts.total
    return output, errors
