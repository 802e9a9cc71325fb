"""Answers a question from documents, with the three models of rag.yaml.

    hotseat up -f examples/rag.yaml
    python examples/rag.py "When does the library close?" [FILE...]

Each paragraph of the files is a document. OPENAI_BASE_URL and OPENAI_API_KEY point it at another gateway.
"""

import argparse
import math
import os
import sys
from pathlib import Path

import openai

SAMPLES = [
    "The library opens at nine in the morning, and closes at six in the evening.",
    "A library card is free for residents of Marlow. Visitors pay twelve pounds a year.",
    "The ferry to Gull Island leaves from the north pier, and the crossing takes forty minutes.",
    "The swimming pool is closed on Mondays for cleaning.",
    "The town's oldest building is the salt warehouse, which was built in 1742.",
    "Glass is collected on Thursdays, and paper on Fridays.",
]
# The embedder finds this many documents, and the reranker keeps the best of them.
FOUND, KEPT = 20, 2
BATCH = 256


def cosine(one, other):
    return sum(a * b for a, b in zip(one, other, strict=True)) / (math.hypot(*one) * math.hypot(*other))


def search(client, question, documents):
    texts = [question, *documents]
    asked, *vectors = (
        each.embedding
        for start in range(0, len(texts), BATCH)
        for each in client.embeddings.create(
            model="embedder", input=texts[start : start + BATCH], extra_body={"truncate_prompt_tokens": -1}
        ).data
    )
    nearest = sorted(zip(vectors, documents, strict=True), key=lambda pair: -cosine(asked, pair[0]))
    return [document for _, document in nearest[:FOUND]]


def rerank(client, question, documents):
    # OpenAI has no such route, so the client has no method for it.
    body = {"model": "reranker", "query": question, "documents": documents, "top_n": KEPT}
    ranked = client.post("/rerank", body=body | {"truncate_prompt_tokens": -1}, cast_to=object)
    return [documents[each["index"]] for each in ranked["results"]]


def answer(client, question, documents):
    notes = "\n".join(documents)
    content = f"{notes}\n\nFrom the text above, answer in one sentence: {question}"
    reply = client.chat.completions.create(
        model="chat", messages=[{"role": "user", "content": content}], temperature=0, max_tokens=100
    )
    return reply.choices[0].message.content


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("question", nargs="?", default="How long does it take to get to Gull Island?")
    parser.add_argument("files", nargs="*", type=Path, help="default: a few facts about a made-up town")
    given = parser.parse_args()
    client = openai.OpenAI(
        base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"),
        api_key=os.environ.get("OPENAI_API_KEY", "none"),
    )
    try:
        paragraphs = (part.strip() for file in given.files for part in file.read_text().split("\n\n"))
        if not (documents := list(filter(None, paragraphs)) if given.files else SAMPLES):
            sys.exit("the files hold no text")
        sources = rerank(client, given.question, search(client, given.question, documents))
        print(answer(client, given.question, sources), "\nSources:", *sources, sep="\n")
    except openai.APIConnectionError:
        sys.exit(f"nothing answers at {client.base_url}. Run `hotseat up -f examples/rag.yaml` first.")
    except (openai.APIError, OSError, UnicodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
