"""Prints mistral-common's tokens for a tekken.json, and for the texts and chats on its standard input."""

import json
import sys

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

tokenizer, (texts, chats) = MistralTokenizer.from_file(sys.argv[1]), json.load(sys.stdin)
plain = tokenizer.instruct_tokenizer.tokenizer
answer = {
    "names": [plain.id_to_piece(token) for token in range(plain.num_special_tokens)],
    "texts": [plain.encode(text, bos=True, eos=False) for text in texts],
    "chats": [
        tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(**chat)).tokens for chat in chats
    ],
}
json.dump(answer, sys.stdout)
