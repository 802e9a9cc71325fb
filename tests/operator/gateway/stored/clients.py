import openai

from hotseat_operator.gateway.accounts.key_lines import Key

KEYS = [Key.parse(line) for line in (b"ann-old name=ann", b"ann-new name=ann", b"bob name=bob")]


def client(fleet, key="ann-old"):
    # There is no TLS here, and loading certificates would take 50 ms each time.
    http = openai.DefaultAsyncHttpxClient(verify=False)
    return openai.AsyncOpenAI(base_url=f"{fleet.url}/v1", api_key=key, max_retries=0, http_client=http)
