"""Times each feature of a running server through its APIs, as single requests. See docs/performance.md.

    python3 tests/peers/time_features.py http://127.0.0.1:8000

The server must need no key, and have o200k's vocabulary and a context of 131,072. Each run sends new prompts.
"""

import json
import random
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

Body = dict[str, Any]
Case = tuple[str, str, Body]

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
TOKENS = 256
TEXT_TOKENS = 190_000
WORDS = ["river", "stone", "build", "cache", "token", "light", "house", "north", "under", "value", "paper"]


def token_ids(count: int) -> list[int]:
    return random.sample(range(TEXT_TOKENS), count)


def message(role: str, words: int) -> Body:
    return {"role": role, "content": " ".join(random.choices(WORDS, k=words))}


def completion(**fields: Any) -> Body:
    return {"prompt": token_ids(8), "max_tokens": TOKENS, "ignore_eos": True, **fields}


def chat(**fields: Any) -> Body:
    return {"messages": [message("user", 8)], "max_tokens": TOKENS, **fields}


def strings(names: list[str], **keywords: Any) -> Body:
    properties = {name: {"type": "string", **keywords} for name in names}
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


def sampling_cases() -> Iterator[Case]:
    biases = {str(token): 1 for token in token_ids(10_000)}
    yield "a first request", COMPLETIONS, completion()
    yield "Completions", COMPLETIONS, completion()
    yield "top_p", COMPLETIONS, completion(top_p=0.9)
    yield "top_p and top_k", COMPLETIONS, completion(top_p=0.9, top_k=40)
    yield "penalties", COMPLETIONS, completion(frequency_penalty=0.5, presence_penalty=0.5)
    yield "10,000 logit biases", COMPLETIONS, completion(logit_bias=biases)
    yield "20 top logprobs", COMPLETIONS, completion(logprobs=20)
    yield "n = 32", COMPLETIONS, completion(n=32)
    yield "n = 32 with top_p", COMPLETIONS, completion(n=32, top_p=0.9)


def api_cases() -> Iterator[Case]:
    yield "Chat Completions", CHAT, chat(ignore_eos=True)
    yield "Responses", "/v1/responses", {"input": [message("user", 8)], "max_output_tokens": TOKENS}
    yield "Messages", "/v1/messages", chat(model="default")


def constraint_cases() -> Iterator[Case]:
    # The string cannot end within the reply, so every token is masked.
    schema = {"name": "long", "strict": True, "schema": strings(["text"], minLength=4000)}
    fields = {"response_format": {"type": "json_schema", "json_schema": schema}, "reasoning_effort": "none"}
    yield "a first schema", CHAT, chat(**fields)
    yield "a schema", CHAT, chat(**fields)
    yield "n = 32 with a schema", CHAT, chat(n=32, **fields)
    for count in (200, 2000):
        names = [f"tool{number}" for number in random.sample(range(10**6), count)]
        functions = [
            {"name": name, "strict": True, "parameters": strings([f"{name}_{field}" for field in range(4)])}
            for name in names
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        for title in (f"{count} strict tools", "the same tools again"):
            yield title, CHAT, chat(tools=tools, tool_choice="required", max_tokens=64)


def history_cases() -> Iterator[Case]:
    history = [message("assistant" if turn % 2 else "user", 90) for turn in range(1003)]
    yield "1,001 messages", CHAT, chat(messages=history[:-2], max_tokens=1)
    yield "the next turn", CHAT, chat(messages=history, max_tokens=1)


def report(url: str, title: str, path: str, body: Body) -> None:
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(url + path, json.dumps(body).encode(), headers)
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        reply = response.read()
    seconds = time.perf_counter() - start
    usage = json.loads(reply)["usage"]
    read = usage.get("prompt_tokens", usage.get("input_tokens"))
    written = usage.get("completion_tokens", usage.get("output_tokens"))
    print(f"{title:24}{seconds:8.3f} s{read:8} in{written:7} out{written / seconds:8.0f} tok/s", flush=True)


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    for cases in (sampling_cases, api_cases, constraint_cases, history_cases):
        for case in cases():
            report(sys.argv[1], *case)


if __name__ == "__main__":
    main()
