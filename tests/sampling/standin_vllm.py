"""Installed as `vllm.entrypoints.openai.api_server`, for faults that the real server cannot be made to have.

It notes every request, and `POST /fail` names the statuses with which the next completions are answered.
The route in $REFUSED_ROUTE always fails.
"""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

seen, failures = [], []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answers = {
            "/health": {},
            "/v1/models": {"data": [{"id": "standin", "max_model_len": 500}]},
            "/get_world_size": {"world_size": 2},
            "/server_info": {"system_env": {"pip_packages": "torch==2.13.0\nnvidia-nccl-cu13==2.29.7"}},
            "/seen": {"requests": seen, "arguments": sys.argv, "variables": dict(os.environ), "pids": pids},
        }
        self.answer(answers.get(self.path), 200 if self.path in answers else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seen.append([self.path, body])
        if self.path == "/fail":
            failures.extend(body["statuses"])
        elif self.path == os.environ.get("REFUSED_ROUTE"):
            return self.answer({}, 500)
        elif self.path == "/v1/completions" and failures:
            return self.answer({}, failures.pop(0))
        choice = {"token_ids": [300, 2], "logprobs": {"token_logprobs": [-1, -2]}, "finish_reason": "stop"}
        self.answer({"choices": [choice]})

    def answer(self, value, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


if __name__ == "__main__":
    if "--crash" in sys.argv:
        raise ValueError("no room for the cache")
    stubborn = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
    pids = [os.getpid(), subprocess.Popen([sys.executable, "-S", "-c", stubborn]).pid]
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler)
    server.serve_forever() if "--hang" not in sys.argv else os.wait()
