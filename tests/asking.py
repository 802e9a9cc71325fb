"""Requests that always have the same answer, and that answer in a form to compare."""

import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Answer:
    text: str
    finish: str
    prompt_tokens: int
    completion_tokens: int


def ask(
    api,
    seed,
    *,
    model="m",
    tokens=24,
    stream=True,
    prompt=None,
    content=None,
    on_chunk=lambda count: None,
    **settings,
):
    """A chat or a completion, greedy or sampled, as `seed` has it. `on_chunk` may do harm in mid-stream."""
    settings |= {"model": model, "seed": seed, "temperature": 1 if seed % 3 else 0, "max_tokens": tokens}
    settings |= {"extra_body": {"ignore_eos": True}}
    if stream:
        settings |= {"stream": True, "stream_options": {"include_usage": True}}
    chat = content or (prompt is None and seed % 2)
    if chat:
        answer = api.chat.completions.create(
            messages=[{"role": "user", "content": content or f"secret {seed}"}], **settings
        )
    else:
        answer = api.completions.create(prompt=prompt or f"secret {seed}", **settings)
    chunks = []
    for chunk in answer if stream else [answer]:
        chunks.append(chunk)
        on_chunk(len(chunks))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    texts = [
        (choice.delta if stream else choice.message).content if chat else choice.text for choice in choices
    ]
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert not any(choice.finish_reason for choice in choices[:-1])
    assert not (chat and stream and any(choice.delta.role for choice in choices[1:]))
    usage = chunks[-1].usage
    return Answer("".join(texts), choices[-1].finish_reason, usage.prompt_tokens, usage.completion_tokens)


def image_part(picture):
    picture.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def ask_about(api, pictures, **settings):
    """The greedy answer to some pictures."""
    return ask(api, 0, content=[*map(image_part, pictures), {"type": "text", "text": "Look."}], **settings)


def embed(api, texts, *, model="m"):
    return np.array([each.embedding for each in api.embeddings.create(model=model, input=texts).data])


def rerank(api, query, documents, *, model="m"):
    """The scores, in the order of the documents."""
    body = {"model": model, "query": query, "documents": documents}
    results = api.post("/rerank", body=body, cast_to=object)["results"]
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])


def at_once(api, count, **settings):
    """The answers of the first seeds."""
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda seed: ask(api, seed, **settings), range(count)))


@contextmanager
def under_load(api, models, *, tokens=200, pause=0.0):
    """Streams and whole answers, again and again. Each must be what it is when nothing happens."""
    stop = threading.Event()
    jobs = [
        {"model": model, "seed": 1, "tokens": tokens, "stream": stream}
        for model in models
        for stream in (True, False)
    ]
    expected = [ask(api, **job) for job in jobs]

    def keep_asking(job):
        answers = [ask(api, **job)]
        while not stop.wait(pause):
            answers.append(ask(api, **job))
        return answers

    with ThreadPoolExecutor(len(jobs)) as pool:
        running = pool.map(keep_asking, jobs)
        try:
            yield
        finally:
            stop.set()
        assert [set(answers) for answers in running] == [{answer} for answer in expected]
