"""Loading a local model, and playing with it through the hub."""

import asyncio
import os
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model

from tests.support.envs import write_env
from tests.support.tiny import SMOL, tiny_model
from treegym.config.schema import EnvSettings, ModelSettings
from treegym.errors import UserError
from treegym.models.base import Request
from treegym.models.opening import check_model, open_model
from treegym.rollout.loaded_env import open_env
from treegym.rollout.loop import Job, play
from treegym_sdk.messages import user
from treegym_trainer.models import devices, loading
from treegym_trainer.models import names as model_names

CPU = torch.device("cpu")


@pytest.fixture
def offline(monkeypatch):
    tiny_model()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instrct", f"Did you mean '{SMOL}'"),
        ("Qwen3-1.7B", "Did you mean 'Qwen/Qwen3-1.7B'"),
        ("orcle", "Did you mean 'oracle'"),
        ("not a/valid/name", "Unknown model"),
        ("./no/such/folder", "not a folder"),
    ],
)
def test_an_unknown_model_gets_the_nearest_name(name, advice, offline):
    with pytest.raises(UserError, match=advice):
        check_model(ModelSettings(name=name))


def test_a_cached_model_is_found_and_suggested_offline(tmp_path, monkeypatch, offline):
    repository = tmp_path / "models--someone--tiny-llama"
    shutil.copytree(tiny_model(), repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert loading.load_model("someone/tiny-llama").name_or_path == "someone/tiny-llama"
    assert loading.load_tokenizer("someone/tiny-llama").chat_template
    with pytest.raises(UserError, match="Did you mean 'someone/tiny-llama'"):
        model_names.check_model_name("someone/tiny-lama")


def test_checking_does_not_import_torch():
    code = (
        "import sys; from treegym.models.opening import check_model, ModelSettings;"
        f"check_model(ModelSettings(name={tiny_model()!r})); check_model(ModelSettings(name={SMOL!r}));"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ)


def test_a_folder_that_is_not_a_whole_model_is_explained(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    with pytest.raises(UserError, match=r"Did you mean .*model"):
        model_names.check_model_name(str(tmp_path))
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="Cannot load"):
        loading.load_model(str(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UserError, match="no tokenizer"):
        loading.load_tokenizer(str(folder))
    (folder / "config.json").write_text("{")
    with pytest.raises(UserError, match="cannot be read"):
        model_names.check_model_name(str(folder))


@pytest.mark.parametrize(
    ("settings", "cause"), [({"chat_template": "no.jinja"}, "no.jinja"), ({"stop": [""]}, "empty stop")]
)
def test_bad_settings_are_refused_by_the_quick_check(settings, cause):
    with pytest.raises(UserError, match=cause):
        check_model(ModelSettings(name=tiny_model(), **settings))


def test_a_saved_adapter_loads_merged(tmp_path):
    adapted = get_peft_model(loading.load_model(tiny_model()), LoraConfig(init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path)
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(
        loading.load_model(str(tmp_path))(ids).logits, adapted(input_ids=ids).logits, atol=1e-4, rtol=0
    )
    assert loading.load_tokenizer(str(tmp_path)).chat_template


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
def test_bf16_is_chosen_only_where_the_processor_has_it(native, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert devices.pick_dtype("auto", CPU) == expected
    assert devices.pick_dtype("float32", CPU) == torch.float32


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_a_device_that_cannot_compute_is_refused(name):
    with pytest.raises(UserError, match="cannot be used"):
        devices.pick_device(name)


UNEVEN = """
import asyncio, random
from treegym_sdk import Environment, Observation, Step
from treegym_sdk.messages import user

class Env(Environment):
    def tasks(self, split):
        return [{"id": str(i)} for i in range(3)]

    def reset(self, task, seed):
        self.left = 1 + seed % 3
        return Observation([user("Task")])

    async def step(self, message):
        await asyncio.sleep(random.SystemRandom().random() / 30)
        self.left -= 1
        return Step([user("Go on.")], terminated=not self.left)
"""


def test_lockstep_gives_the_same_bits_however_long_steps_take(tmp_path):
    folder = write_env(tmp_path, "uneven", UNEVEN)

    async def traces():
        model = await open_model(ModelSettings(name=tiny_model(), max_tokens=3))
        passes = []
        embedding = model.sampler.replica.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, ids: passes.append(ids[0].tolist()))
        async with open_env(EnvSettings(name=str(folder), runtime="inline")) as loaded:
            tasks = await loaded.tasks("train")
            jobs = [Job(loaded, tasks[seed // 4], seed % 4, seed) for seed in range(12)]
            played = {job.seed: e.traces async for job, e in play(jobs, model, concurrency=8, lockstep=True)}
        await model.close()
        return played, passes

    first = asyncio.run(traces())
    assert sum(map(len, first[0].values())) == 24
    assert asyncio.run(traces()) == first


@pytest.mark.slow
def test_the_real_model_answers():
    async def ask():
        model = await open_model(ModelSettings(name=SMOL, temperature=0, max_tokens=16, stop=["."]))
        reply = await model.conversation().reply(Request([user("What is the capital of France?")]))
        await model.close()
        return reply

    reply = asyncio.run(ask())
    assert reply.message["content"].endswith("Paris")
    assert reply.finish_reason == "stop"
