"""The real `datasets` and `huggingface_hub`, against a small stand-in for the hub on loopback."""

import hashlib
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: other
  data_files:
  - {split: train, path: other/train-*}
---
"""
READER = """
import json, sys
from treegym import UserError
from treegym.tasks.files import read_rows
results = []
for source in sys.argv[1:]:
    try:
        results.append([{**row.data, "at": row.where()} for row in read_rows(source, {}, {})])
    except UserError as error:
        results.append(str(error))
print(json.dumps(results))
"""


def parquet(answer):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"answer": [answer]}), out := io.BytesIO())
    return out.getvalue()


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        url = unquote(urlsplit(self.path).path).removeprefix("/api")
        _, _, _, name, action, _, *rest = [*url.split("/"), "", "", "", "", ""]
        path, files = "/".join(filter(None, rest)), self.server.data_sets.get(name)
        if files is None:
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        entries = {
            str(folder): {"type": "directory"}
            for file in files
            for folder in PurePosixPath(file).parents[:-1]
        }
        entries |= {file: {"type": "file", "size": len(content)} for file, content in files.items()}
        entries = [{"path": file, "oid": COMMIT, **entry} for file, entry in entries.items()]
        if action in ("", "revision"):
            return self.send(200, json.dumps({"id": f"lab/{name}", "sha": COMMIT}).encode())
        if action == "tree":
            deep = "recursive=true" in self.path.lower()
            folder = PurePosixPath(path)
            found = [e for e in entries if folder in PurePosixPath(e["path"]).parents[: None if deep else 1]]
            if found:
                return self.send(200, json.dumps(found).encode())
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.send(200, json.dumps([entry for entry in entries if entry["path"] in asked]).encode())
        if action == "resolve" and path in files:
            return self.send(200, files[path], {"ETag": hashlib.sha1(files[path]).hexdigest()})
        return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD = do_POST = answer

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_hub_data_sets_online_and_then_offline(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.data_sets = {
        "sums": {
            "README.md": CARD.encode(),
            "main/train-0.parquet": parquet("1"),
            "main/test-0.parquet": parquet("2"),
            "other/train-0.parquet": parquet("3"),
        },
        "words": {"words.csv": b"answer,split\n007,train\nNA,test\n"},
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    variables = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "TREEGYM_HOME": str(tmp_path / "home"),
        "no_proxy": "127.0.0.1",
    }

    def read(*sources):
        # A process of its own: the libraries read their variables once, on import.
        command = [sys.executable, "-c", READER, *sources]
        return json.loads(subprocess.check_output(command, env=os.environ | variables, cwd=tmp_path))

    try:
        main, words, vague, wrong, missing = read(
            "lab/sums:main", "lab/words", "lab/sums", "lab/sums:mian", "lab/nothing"
        )
    finally:
        server.shutdown()
        server.server_close()
    assert main == [
        {"answer": "1", "split": "train", "at": "lab/sums:main, main/train-0.parquet, row 1"},
        {"answer": "2", "split": "test", "at": "lab/sums:main, main/test-0.parquet, row 1"},
    ]
    assert [(task["answer"], task["split"]) for task in words] == [("007", "train"), ("NA", "test")]
    for refusal in (vague, wrong):
        assert "'main', 'other'" in refusal and "lab/sums:CONFIGURATION" in refusal
    assert "no task file or hub data set lab/nothing" in missing

    *cached, never_fetched = read("lab/sums:main", "lab/words", "lab/sums:other")
    assert cached == [main, words]
    assert "the hub could not be asked" in never_fetched
