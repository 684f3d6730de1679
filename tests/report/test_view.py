import http.client
import json
import signal
import subprocess
from contextlib import closing

from tests.support import cli
from tests.support.profiles import profile_of


def get(address, path, **headers):
    with closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_view_serves_only_the_report_and_follows_the_run(tmp_path, monkeypatch):
    profile_of([[0.0, 1.0]], tmp_path)
    for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*cli.COMMAND, "view", tmp_path], **pipes) as process:
        try:
            address = process.stdout.readline().split("/")[2]
            assert address.startswith("127.0.0.1:")
            assert "Ctrl-C" in process.stderr.readline() and "No browser opened" in process.stderr.readline()
            assert "Reply 1" in get(address, "/")[1]
            assert get(address, "/episodes.jsonl")[0] == 404
            assert get(address, "/", Host="elsewhere.example")[0] == 403
            stamp = json.loads(get(address, "/data.json")[1])["stamp"]
            assert get(address, f"/data.json?{stamp}") == (200, "null")
            profile_of([[0.0, 1.0]] * 3, tmp_path)
            assert json.loads(get(address, f"/data.json?{stamp}")[1])["episodes"] == 6
            taken = cli.treegym("view", tmp_path, "--no-browser", "--port", address.split(":")[1], expect=2)
            assert "another --port" in taken.stderr
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
