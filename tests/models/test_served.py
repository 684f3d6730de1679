import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import treegym
from tests.support.envs import write_env
from tests.support.rollouts import Scripted, play_all
from treegym.runs.episodes import read_episodes

ONE_TURN = """
    from treegym_sdk import *

    class Env(Environment):
        def tasks(self, split): return [{}]
        def reset(self, task, seed): return Observation([user("Go.")])
        async def step(self, message):
            if self.host.roles:
                message = await self.host.chat("judge", [user("Well?")])
            return Step(reward=float(text_of(message) == "yes"), terminated=True)
"""


def says(content, **extra):
    return 200, {
        "choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": "stop"}],
        **extra,
    }


def refuses(status, message="no"):
    return status, {"error": {"message": message}}


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": [{"id": "big-model"}]})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.seen.append({"time": time.monotonic(), "key": self.headers["Authorization"], **body})
            answer = server.script.pop(0) if len(server.script) > 1 else server.script[0]
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(0.02)
        with server.lock:
            server.open -= 1
        if answer == "trickle":
            self.send(200, b"")
            with contextlib.suppress(OSError):
                while not server.finished.wait(0.1):
                    self.wfile.write(b" ")
        else:
            server.finished.wait() if answer == "stall" else self.send(*answer)

    def send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in (("Content-Type", "application/json"), *headers):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        vars(server).update(seen=[], open=0, most_open=0, lock=threading.Lock(), finished=threading.Event())
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture
def play(server, tmp_path):
    def play(*script, rollouts=1, roles=None, **model):
        server.script = list(script)
        treegym.profile(
            write_env(tmp_path, "one-turn", ONE_TURN, "[roles.judge]\nhas_default = true"),
            model={"name": "big", "base_url": server.url, **model},
            roles=roles,
            rollouts=rollouts,
            runtime="inline",
            settings={"max_failures": 1, "profile.baselines": False},
            out=tmp_path / "out",
        )
        return next(read_episodes(tmp_path / "out" / "episodes.jsonl"))

    return play


def test_sampling_settings_reach_the_server_and_usage_is_optional(play, server):
    episode = play(
        says("yes"), temperature=0.3, top_p=0.5, max_tokens=9, stop=["X"], template_args={"think": False}
    )
    assert (episode.reward, episode.turns[0].prompt_tokens) == (1, None)
    sent = [
        server.seen[0][key] for key in ("temperature", "top_p", "max_tokens", "stop", "chat_template_kwargs")
    ]
    assert sent == [0.3, 0.5, 9, ["X"], {"think": False}]


def test_retry_after_is_honoured(play, server):
    assert play((*refuses(429), [("Retry-After", "1")]), says("yes")).reward == 1
    assert server.seen[1]["time"] - server.seen[0]["time"] >= 1


@pytest.mark.parametrize(
    "fault", [refuses(500), "stall", "trickle", (200, {"choices": []}), (200, b""), (200, b"<html>")]
)
def test_a_passing_fault_is_retried(fault, play):
    assert play(fault, says("yes"), timeout=1 if isinstance(fault, str) else 60).reward == 1


def test_a_lasting_fault_leaves_no_reward_and_no_key(play, server, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    episode = play(refuses(500, "cannot serve sk-secret"), retries=1, api_key_env="MY_KEY")
    assert (episode.reward, episode.failure) == (None, "server")
    assert [request["key"] for request in server.seen] == ["Bearer sk-secret"] * 2
    written = [path.read_text() for path in (tmp_path / "out").iterdir()]
    assert "sk-secret" not in "".join([*written, *capfd.readouterr()])


def test_an_empty_reply_is_the_models_own_and_is_scored(play):
    assert play(says(None)).reward == 0


def test_a_context_overflow_truncates_the_episode(play, server):
    episode = play(refuses(400, "This model's maximum context length is 8 tokens."))
    assert (episode.stop_reason, episode.reward, len(server.seen)) == ("context", 0, 1)


def test_a_prompt_that_fits_is_answered_when_the_longest_reply_would_not(play, server):
    complaint = "The maximum context length is 520 tokens. You requested 532 (20 + 512 in the completion)."
    assert play(refuses(400, complaint), says("yes")).reward == 1
    assert ["max_tokens" in request for request in server.seen] == [True, False]


def test_a_prompt_that_does_not_fit_is_asked_twice_at_most(play, server):
    episode = play(refuses(400, "This model's maximum context length is 512 tokens."))
    assert (episode.stop_reason, len(server.seen)) == ("context", 2)


def test_a_one_letter_key_does_not_hide_an_overflow(play, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "x")
    assert play(refuses(400, "This model's maximum context length is 8 tokens.")).stop_reason == "context"


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_a_reply_that_the_server_broke_off_is_not_scored(reason, play):
    broken = 200, {"choices": [{"message": {"content": "y"}, "finish_reason": reason}]}
    assert play(broken, retries=0).failure == "server"


def ends(reason, **choice):
    return 200, {"choices": [{"finish_reason": reason, **choice}]}


@pytest.mark.parametrize("choice", [{}, {"message": {"content": None}}, {"message": {"content": "y"}}])
def test_a_filtered_reply_is_not_scored(choice, play, server):
    episode = play(ends("content_filter", **choice))
    assert (episode.failure, episode.reward, len(server.seen)) == ("server", None, 1)


def test_a_full_kv_cache_is_the_servers_fault_and_no_overflow(play):
    episode = play(refuses(500, "Context size has been exceeded."), retries=0)
    assert (episode.failure, episode.reward) == ("server", None)


def test_an_overflow_is_scored_though_its_status_is_500(play):
    overflow = refuses(500, "the request exceeds the available context size, try increasing it")
    assert play(overflow, retries=0).stop_reason == "context"


def test_the_policys_cut_reply_is_scored(play):
    assert play(ends("length", message={"content": "ye"})).reward == 0


def test_a_roles_cut_reply_is_not_scored(play, server):
    episode = play(says("yes"), ends("length", message={"content": "ye"}), roles={"judge": f"j@{server.url}"})
    assert (episode.failure, episode.reward) == ("role", None)


@pytest.mark.parametrize(("asked", "failure"), [(1, None), (900, "role")])
def test_an_agent_may_cut_a_roles_reply_itself(server, tmp_path, asked, failure):
    def solve(task, model, roles):
        question = [{"role": "user", "content": "Well?"}]
        roles["judge"].client.chat.completions.create(model="judge", messages=question, max_tokens=asked)
        return 1

    status, body = ends("length", message={"content": "y"})
    server.script = [(status, body | {"usage": {"completion_tokens": min(asked, 512)}})]
    roles = {"judge": f"j@{server.url}"}
    (episode,) = play_all(None, Scripted(str), workflow=solve, tasks=[{"id": "a"}], roles=roles)
    assert episode.failure == failure


def test_a_role_has_its_declared_temperature_unless_set_or_resumed(server, tmp_path):
    def temperatures(out, declared, **role):
        server.script, server.seen = [says("yes")], []
        env = write_env(tmp_path, "one-turn", ONE_TURN, f"[roles.judge]\n{declared}")
        roles = {"judge": {"name": "j", "base_url": server.url, **role}}
        treegym.profile(env, model="idle", roles=roles, rollouts=2, runtime="inline", out=tmp_path / out)
        episodes = tmp_path / out / "episodes.jsonl"
        episodes.write_text(episodes.read_text().splitlines(keepends=True)[0])  # leaves one to resume
        return [request["temperature"] for request in server.seen]

    assert temperatures("new", "temperature = 0") == [0, 0]
    assert temperatures("new", "temperature = 0") == [0]
    assert temperatures("set", "temperature = 0", temperature=1) == [1, 1]
    assert temperatures("old", "") == [1, 1]
    assert temperatures("old", "temperature = 0") == temperatures("old", "temperature = 0") == [1]


def test_a_context_length_can_be_set_below_the_servers(play):
    assert play(says("yes", usage={"prompt_tokens": 9}), context_length=8).stop_reason == "context"


def test_a_server_that_wants_the_newer_name_for_the_limit_gets_it(play, server):
    assert play(refuses(400, "Unsupported parameter: 'max_tokens'"), says("yes")).reward == 1
    assert server.seen[1]["max_completion_tokens"] == 512


@pytest.mark.parametrize(
    ("status", "complaint"), [(401, "OPENAI_API_KEY"), (404, "Did you mean 'big-model'")]
)
def test_a_wrong_key_or_name_stops_at_once(status, complaint, play):
    with pytest.raises(treegym.UserError, match=complaint):
        play(refuses(status))


def test_concurrency_is_bounded(play, server):
    play(says("yes"), rollouts=12, concurrency=3)
    assert len(server.seen) == 12 and server.most_open <= 3


def test_a_served_role_is_counted_apart_from_the_policy(play, server):
    usage = {"prompt_tokens": 5, "completion_tokens": 2}
    episode = play(says("hm"), says("yes", usage=usage), roles={"judge": f"small@{server.url}"})
    assert [request["model"] for request in server.seen] == ["big", "small"]
    assert (episode.reward, len(episode.turns), episode.usage["role:judge"].completion_tokens) == (1, 1, 2)


def test_a_malformed_tool_call_goes_back_in_a_form_that_servers_can_parse(server, tmp_path):
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": '}}
    server.script = [(200, {"choices": [{"message": {"tool_calls": [call]}}]}), says("0")]
    arguments = {"limit": 1, "rollouts": 1, "runtime": "inline", "out": tmp_path / "out"}
    treegym.profile(write_env(tmp_path, "counter"), model="big", base_url=server.url, **arguments)
    (sent,) = server.seen[1]["messages"][1]["tool_calls"]
    assert json.loads(sent["function"]["arguments"]) == {"raw": '{"a": '}
    assert next(read_episodes(tmp_path / "out" / "episodes.jsonl")).messages[1]["tool_calls"] == [call]
