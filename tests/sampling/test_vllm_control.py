"""Installing, starting, routing to and stopping vLLM servers, with a stand-in for the server."""

import asyncio
import base64
import ctypes
import math
import os
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from pydantic import ValidationError
from safetensors.torch import load_file

from tests.support.tiny import random_model, tiny_model
from treegym.config.schema import EnvSettings, ModelSettings
from treegym.errors import EpisodeFailure, RunError, UserError
from treegym.models.base import Request, RequestRefused
from treegym.models.opening import open_model
from treegym_sdk.messages import user
from treegym_trainer.chat import template as chat
from treegym_trainer.sampling.base import open_policy, serve_roles
from treegym_trainer.sampling.servers import gpus, launch
from treegym_trainer.sampling.servers.client import Server
from treegym_trainer.sampling.servers.router import Router
from treegym_trainer.sampling.servers.settings import VllmSettings, check_vllm
from treegym_trainer.sampling.vllm import nccl, transfer


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The stand-in as a requirement, with a home of its own to be installed in."""
    folder = tmp_path_factory.mktemp("standin")
    with zipfile.ZipFile(path := folder / "vllm-0-py3-none-any.whl", "w") as archive:
        archive.write(Path(__file__).with_name("standin_vllm.py"), "vllm/entrypoints/openai/api_server.py")
        archive.writestr("vllm-0.dist-info/METADATA", "Metadata-Version: 2.1\nName: vllm\nVersion: 0\n")
        archive.writestr("vllm-0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("vllm-0.dist-info/RECORD", "")
    loaded = chat.open_chat(ModelSettings(name=tiny_model()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "home", lambda: folder)
        patch.setattr(chat, "open_chat", lambda settings: loaded)
        patch.setattr(torch.cuda, "device_count", lambda: 0)
        yield str(path)


@asynccontextmanager
async def opened(wheel, weights=None, model=None, **settings):
    model = ModelSettings(name=tiny_model(), retries=2, device="cpu", **model or {})
    policy = await open_policy(model, weights, vllm=VllmSettings(requirement=wheel, **settings))
    try:
        yield policy, policy.sampler.router.servers
    finally:
        await policy.close()


async def seen(server):
    return await server.call("/seen", method="get")


async def paths(server):
    return [path for path, _ in (await seen(server))["requests"]]


def ask(policy, **request):
    return policy.conversation().reply(Request([user("Hi")], **request))


def wait_until_gone(pids):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_servers_are_installed_started_placed_and_stopped(wheel, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("MASTER_PORT", "1")
    settings = {"tensor_parallel": [1, 2], "memory_fraction": 0.7, "args": ["--more"], "env": {"MORE": "1"}}

    async def main():
        async with opened(
            wheel, None, {"temperature": 0.5}, servers=2, folder=str(tmp_path), **settings
        ) as both:
            assert both[0].chat.context_length == 500
            assert len(list(tmp_path.glob("*/*.log"))) == 2
            return [await seen(server) for server in both[1]]

    for server, size, devices in zip(asyncio.run(main()), "12", ["5", "6,7"], strict=True):
        line = " ".join(server["arguments"])
        assert f"--tensor-parallel-size {size} --gpu-memory-utilization 0.7 --more --host 127.0.0.1" in line
        assert "--logprobs-mode processed_logprobs" in line
        assert (server["variables"]["CUDA_VISIBLE_DEVICES"], server["variables"]["MORE"]) == (devices, "1")
        assert "MASTER_PORT" not in server["variables"]
        wait_until_gone(server["pids"])
    assert not list(tmp_path.iterdir())


def test_a_server_on_any_of_the_trainers_gpus_leaves_it_room(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    model = ModelSettings(name="any")
    options = [gpus.server_options([gpu], VllmSettings(), model, beside_trainer=True)[0] for gpu in (3, 4)]
    assert options == [["--gpu-memory-utilization", "0.4"], []]


def test_gpus_are_dealt_from_the_end_around_those_that_are_named():
    vllm = VllmSettings(servers=2, roles={"user": {"tensor_parallel": 2}, "judge": {"gpus": [6]}})
    assert [gpus.deal_gpus(vllm, role, 8) for role in ("user", "judge", None)] == [
        [[5, 7]],
        [[6]],
        [[3], [4]],
    ]
    for role, count in (("judge", 6), (None, 3)):
        with pytest.raises(UserError, match="GPUs"):
            gpus.deal_gpus(vllm, role, count)


def test_a_server_does_not_outlive_a_killed_host(wheel, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    python = launch.interpreter(VllmSettings(requirement=wheel))
    command = [sys.executable, Path(launch.__file__).with_name("supervisor.py"), scratch, python]
    command += ["-m", "vllm.entrypoints.openai.api_server", "--port", "0"]
    host = "import subprocess as s, sys; s.Popen(sys.argv[1:], stdin=s.PIPE, start_new_session=True).wait()"
    with subprocess.Popen([sys.executable, "-c", host, *command]) as process:
        while len(family := psutil.Process(process.pid).children(recursive=True)) < 3:
            time.sleep(0.05)
        process.kill()
    wait_until_gone([member.pid for member in family])
    assert not scratch.exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"args": ["--crash"]}, "no room for the cache"),
        ({"args": ["--hang"], "start_timeout": 0.1}, "not ready"),
    ],
)
def test_a_server_that_does_not_start_is_explained(wheel, tmp_path, settings, cause, monkeypatch):
    real = Server.call
    monkeypatch.setattr(
        Server, "call", lambda self, path, **options: real(self, path, **options | {"timeout": 0.2})
    )

    async def main():
        async with opened(wheel, folder=str(tmp_path), **settings):
            pass

    with pytest.raises(RunError, match=cause):
        asyncio.run(main())
    assert not list(tmp_path.iterdir())


def test_errors_are_retried_and_a_dead_server_loses_nothing(wheel, capsys):
    async def main():
        async with opened(wheel, random_model(), servers=2) as (policy, servers):
            for server in servers:
                await server.call("/fail", {"statuses": [500, 200]})  # 200 with nothing in it
            assert (await ask(policy, group="a")).trace.completion == [300, 2]
            os.killpg(servers[0].process.pid, signal.SIGKILL)
            await asyncio.gather(*(ask(policy, group=group) for group in "abcd"))
            await policy.update(random_model(), 1)
            assert (await ask(policy)).trace.version == 1
            await servers[1].call("/fail", {"statuses": [500] * 3})
            with pytest.raises(EpisodeFailure, match="500"):
                await ask(policy)
            os.killpg(servers[1].process.pid, signal.SIGKILL)
            with pytest.raises(EpisodeFailure, match="No vLLM server is left"):
                await ask(policy)
            with pytest.raises(RunError, match="No vLLM server is left"):
                await policy.update(random_model(), 2)

    asyncio.run(main())
    assert "1 of 2 go on" in capsys.readouterr().err


def test_the_router_keeps_groups_together_and_evens_the_load():
    servers = [SimpleNamespace(alive=True, load=0, name=name) for name in "xy"]
    router = Router(servers)

    def send(group, count):
        picked = []
        for _ in range(count):
            picked.append(router.pick(group))
            picked[-1].load += 1
        return {server.name for server in picked}

    first, second = send("a", 8), send("b", 4)
    assert len(first) == len(second) == 1 and first != second
    assert (send("c", 2), send("a", 1)) == (second, first)
    assert send("a", 100) == {"x", "y"}
    router.retire(next(server for server in servers if server.name in first), "test")
    assert send("a", 3) == second


def test_attached_servers_are_checked_and_left_running(wheel):
    adapted = get_peft_model(random_model(), LoraConfig())

    async def main():
        async with opened(wheel) as (_, (server,)):
            async with opened(wheel, adapted, urls=[f"{server.url}/v1"]) as (policy, _):
                await ask(policy)
                with pytest.raises(RequestRefused):
                    await ask(policy, top_p=0.5)
            assert "/v1/load_lora_adapter" not in await paths(
                server
            )  # it has no such route, so gets it merged
            with pytest.raises(UserError, match="--logprobs-mode processed_logprobs"):
                async with opened(wheel, model={"temperature": 0.5}, urls=[server.url]):
                    pass
            with pytest.raises(UserError, match=r"vllm\.urls"):
                async with opened(wheel, urls=[f"{server.url}/wrong"]):
                    pass
            assert await server.healthy()

    asyncio.run(main())


def test_servers_sleep_while_the_trainer_steps(wheel):
    async def main():
        async with opened(wheel, model := random_model(), sleep=True) as (policy, (server,)):
            for _ in range(2):
                await policy.release()
            await policy.update(model, 1)
            await policy.release()
            await ask(policy)
            return await paths(server)

    reload, sleep = "/collective_rpc", ["/sleep?level=1", "/wake_up"]
    assert asyncio.run(main()) == [reload, *sleep, reload, *sleep, "/v1/completions"]


def test_nccl_broadcasts_what_it_announces(wheel, monkeypatch):
    calls = []

    def unique_id(place):
        ctypes.memmove(place, b"u" * 128, 128)

    library = SimpleNamespace(
        ncclGetUniqueId=unique_id,
        ncclCommInitRank=lambda _, size, unique, rank: calls.append((size, bytes(unique), rank)),
        ncclAllReduce=lambda source, target, count, *_: calls.append(count.value),
        ncclBroadcast=lambda source, target, count, kind, root, *_: calls.append((count.value, kind, root)),
    )
    monkeypatch.setattr(nccl, "_library", lambda: library)
    monkeypatch.setattr(nccl, "_on_gpu", lambda tensor: tensor)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))

    async def main():
        async with opened(wheel) as (_, (server,)):
            model = random_model()
            await transfer.WeightSender(model, torch.float32, Path(), nccl=True).pack_whole(model)(server)
            return dict((await seen(server))["requests"])

    requests = asyncio.run(main())
    assert list(requests) == [
        *("/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update")
    ]
    joined = requests["/init_weight_transfer_engine"]["init_info"]
    assert calls[:2] == [(joined["world_size"], base64.b64decode(joined["nccl_unique_id_b64"]), 0), 1]
    assert (joined["world_size"], joined["rank_offset"]) == (3, 1)
    shapes = requests["/update_weights"]["update_info"]["shapes"]
    assert calls[2:] == [(math.prod(shape), 7, 0) for shape in shapes]


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt2"])
def test_the_folder_holds_what_save_pretrained_writes(architecture, tmp_path):
    model = random_model(architecture)
    model.save_pretrained(tmp_path / "saved")
    sender = transfer.WeightSender(model, torch.float32, tmp_path, nccl=False)
    sender.pack_whole(random_model(architecture, seed=1))
    sender.pack_whole(model)
    (folder,) = tmp_path.glob("weights-*")
    torch.testing.assert_close(
        *(load_file(each / "model.safetensors") for each in (folder, tmp_path / "saved"))
    )


def test_a_role_gets_servers_of_its_own_without_control_routes(wheel):
    env = EnvSettings(name="any", roles={"user": {"name": tiny_model(), "temperature": 0.5, "top_p": 0.9}})

    async def main(roles):
        async with AsyncExitStack() as stack:
            (bound,) = await stack.enter_async_context(
                serve_roles([env], VllmSettings(requirement=wheel, roles=roles))
            )
            model = await open_model(bound.roles["user"])
            stack.push_async_callback(model.close)
            await asyncio.gather(ask(model), ask(model))
            return [await seen(server) for server in model.sampler.router.servers]

    servers = asyncio.run(main({"user": {"servers": 2}}))
    assert len(servers) == 2
    for server in servers:
        assert [(body["temperature"], body["top_p"]) for _, body in server["requests"]] == [(0.5, 0.9)]
        assert "VLLM_SERVER_DEV_MODE" not in server["variables"]
        wait_until_gone(server["pids"])
    with pytest.raises(UserError, match="Did you mean 'user'"):
        asyncio.run(main({"usr": {}}))


@pytest.mark.parametrize(
    ("vllm", "model", "cause"),
    [
        ({}, {}, "need an NVIDIA GPU"),
        ({"python": "/no/such/python"}, {}, "not a program"),
        ({"folder": "/no/such/folder"}, {}, "not a folder"),
        ({"sleep": True, "transfer": "nccl"}, {}, "one GPU"),
        ({}, {"temperature": 0.7, "top_p": 0.9}, "before top-p"),
    ],
)
def test_what_vllm_cannot_do_is_refused_first(vllm, model, cause, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=cause):
        check_vllm(VllmSettings(**vllm), ModelSettings(name="any", **model), asynchronous=False)


@pytest.mark.parametrize("settings", [{"tensor_parallel": [1, 1]}, {"servers": 2, "gpus": [0]}])
def test_counts_must_agree(settings):
    with pytest.raises(ValidationError):
        VllmSettings(**settings)
