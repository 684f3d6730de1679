"""A stand-in for a vLLM server that answers at once, in vLLM's format and with its echo of the prompt.

It reads `{"opening", "closing", "words", "end"}` as token ids from its input, and prints its port.
"""

import json
import random
import socket
import sys

from aiohttp import web

REASONING_TOKENS = ANSWER_TOKENS = 40


async def complete(request: web.Request) -> web.Response:
    body, ids = await request.read(), request.app["ids"]
    start = body.index(b"[", body.index(b'"prompt"'))
    end = body.index(b"]", start) + 1
    draw = random.Random(json.loads(body[:start] + b"0" + body[end:])["seed"])
    tokens = [*ids["opening"], *draw.choices(ids["words"], k=REASONING_TOKENS), *ids["closing"]]
    tokens += [*draw.choices(ids["words"], k=ANSWER_TOKENS), ids["end"]]
    scores = [-draw.random() for _ in tokens]
    logprobs = {
        "text_offset": list(range(0, 5 * len(tokens), 5)),
        "token_logprobs": scores,
        "tokens": [" word"] * len(tokens),
        "top_logprobs": [{" word": score} for score in scores],
    }
    choice = {
        "text": " word" * len(tokens),
        "logprobs": logprobs,
        "finish_reason": "stop",
        "token_ids": tokens,
    }
    answer = json.dumps({"choices": [choice | {"prompt_token_ids": "ECHO"}]}, separators=(",", ":")).encode()
    return web.Response(body=answer.replace(b'"ECHO"', body[start:end]), content_type="application/json")


if __name__ == "__main__":
    app = web.Application(client_max_size=1 << 30)
    app["ids"] = json.loads(sys.stdin.readline())
    app.router.add_post("/v1/completions", complete)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None)
