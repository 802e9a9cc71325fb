"""Runs one batch for the two models of two-models.yaml, and prints each answer.

    hotseat up -f examples/two-models.yaml
    python examples/batch.py [--window 1h]

OPENAI_BASE_URL and OPENAI_API_KEY point it at another gateway.
"""

import argparse
import itertools
import json
import os
import sys
import time

import openai

MODELS = ["smol-135m", "smol-360m"]
TOPICS = ["a mutex", "a hash table", "recursion", "a compiler"]
ENDPOINT = "/v1/chat/completions"


def requests():
    """The models alternate from line to line. Hotseat runs all of one's lines, and then the other's."""
    for topic, model in itertools.product(TOPICS, MODELS):
        messages = [{"role": "user", "content": f"Explain {topic} in one sentence."}]
        body = {"model": model, "messages": messages, "max_tokens": 32}
        yield {"custom_id": f"{model}: {topic}", "method": "POST", "url": ENDPOINT, "body": body}


def run(client, window):
    content = "".join(json.dumps(request) + "\n" for request in requests()).encode()
    file = client.files.create(file=("job.jsonl", content), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=ENDPOINT, completion_window=window)
    told = set()
    while batch.status not in ("completed", "failed", "expired", "cancelled"):
        time.sleep(1)
        batch = client.batches.retrieve(batch.id)
        # These are the bad lines of a batch that has failed, or the warnings of one that runs.
        for error in batch.errors.data if batch.errors else []:
            if (error.code, error.line) not in told:
                told.add((error.code, error.line))
                print(error.message, file=sys.stderr)
    return batch


def print_results(client, batch):
    for file_id in filter(None, [batch.output_file_id, batch.error_file_id]):
        for result in map(json.loads, client.files.content(file_id).iter_lines()):
            body = result["response"]["body"] if result["response"] else result
            text = body["error"]["message"] if "error" in body else body["choices"][0]["message"]["content"]
            print(f"{result['custom_id']}: {' '.join(text.split())}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--window", default="1h", help="the time until the deadline (default: 1h)")
    given = parser.parse_args()
    client = openai.OpenAI(
        base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8080/v1"),
        api_key=os.environ.get("OPENAI_API_KEY", "none"),
    )
    try:
        batch = run(client, given.window)
        print_results(client, batch)
    except openai.APIConnectionError:
        sys.exit(f"nothing answers at {client.base_url}. Run `hotseat up -f examples/two-models.yaml` first.")
    except openai.APIError as error:
        sys.exit(str(error))
    print(f"{batch.status}: {batch.request_counts.completed} of {batch.request_counts.total} answered")
    sys.exit(batch.status != "completed")


if __name__ == "__main__":
    main()
