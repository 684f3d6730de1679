from pathlib import Path

import pytest

from tests.support.cli import treegym
from treegym.config.loader import load_config
from treegym.config.schema import RunConfig
from treegym.errors import UserError
from treegym.runs.folder import RunDirectory, read_run

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "v1" / "config.toml"


def load(*envs, **arguments):
    return load_config(RunConfig, envs, {}, **{"model": "idle", **arguments})


def test_flags_override_a_version_1_file():
    config = load(
        config=VERSION_1, max_tokens=2, options={"max_size": "4", "is_slippery": "Yes"}, settings={"seed": 9}
    )
    assert (config.model.name, config.model.temperature, config.model.max_tokens) == ("idle", 0.7, 2)
    (env,) = config.envs
    assert (env.name, env.runtime, env.weight, config.seed) == ("frozenlake", "inline", 2, 9)
    assert env.options == {"max_size": 4, "is_slippery": True}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "c.toml").write_bytes(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    assert load(config=tmp_path / "c.toml") == load(config=VERSION_1)


def test_a_scripted_policy_replaces_the_files_served_model(tmp_path):
    (tmp_path / "c.toml").write_text('model = "big@http://127.0.0.1:1/v1"')
    urls = [
        load("frozenlake", config=tmp_path / "c.toml", model=m).model.base_url for m in ("oracle", "small")
    ]
    assert urls == [None, "http://127.0.0.1:1/v1"]


def test_a_set_key_overrides_the_files_table_for_one_environment(tmp_path):
    (tmp_path / "c.toml").write_text("[envs.frozenlake]\nmax_turns = 30")
    assert load(config=tmp_path / "c.toml", settings={"env.max_turns": 2}).envs[0].max_turns == 2


def test_files_are_found_beside_the_config(tmp_path):
    (tmp_path / "maps.csv").touch()
    (tmp_path / "c.toml").write_text('[env]\ntasks = "maps.csv"')
    assert load("frozenlake", config=tmp_path / "c.toml").envs[0].tasks == str(tmp_path / "maps.csv")


def test_shared_options_and_roles_go_to_the_environments_that_have_them():
    roles, warm = {"answerer": "m@http://127.0.0.1:1/v1"}, {"env.roles.answerer.temperature": 0.2}
    lake, questions = load(
        "frozenlake", "twenty-questions", options={"max_size": 3}, roles=roles, settings=warm
    ).envs
    assert (lake.options, lake.roles, questions.options) == ({"max_size": 3}, {}, {})
    role = questions.roles["answerer"]
    assert (role.name, role.base_url, role.temperature) == ("m", "http://127.0.0.1:1/v1", 0.2)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"settings": {"model.temprature": 1}}, "'model.temprature'. Did you mean 'model.temperature'"),
        ({"settings": {"temperature": 1}}, "Did you mean 'model.temperature'"),
        ({"settings": {"env.roles.a.nam": "m"}}, "Did you mean 'env.roles.a.name'"),
        ({"settings": {"envs.frozenlak.weight": 2}}, "Did you mean 'frozenlake'"),
        ({"settings": {"env.worker_memory": "lots"}}, "env.worker_memory = 'lots'"),
        ({"options": {"max_size": "big"}}, "max_size of frozenlake takes a whole number"),
        ({"options": {"prompt": "shrot"}}, "Did you mean 'short'"),
        ({"runtime": "doker"}, "'venv', 'docker' or 'inline'"),
        ({"max_tokens": 0}, "model.max_tokens = 0"),
        ({"base_url": "localhost:8000"}, "give a URL such as"),
        ({"model": None}, "pass --model"),
        ({"max_token": 1}, "Did you mean 'max_tokens'"),
        ({"config": "nowhere.toml"}, "Cannot read the config file"),
    ],
)
def test_wrong_settings_name_the_cause_and_the_fix(arguments, complaint):
    with pytest.raises(UserError, match=complaint):
        load("frozenlake", **arguments)


def test_a_password_in_a_url_is_refused_and_not_repeated():
    with pytest.raises(UserError, match="OPENAI_API_KEY") as error:
        load("frozenlake", base_url="http://me:hunter2@127.0.0.1/v1")
    assert "hunter2" not in str(error.value)


def test_a_newer_config_is_refused_by_name(tmp_path):
    (tmp_path / "c.toml").write_text("format_version = 2")
    with pytest.raises(UserError, match="config format 2, newer"):
        load("frozenlake", config=tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("arguments", "nearest"),
    [
        (["profile", "frozenlak", "--model", "idle"], "'frozenlake'"),
        (["profile", "frozenlake", "--model", "orakle"], "oracle"),
        (["profile", "frozenlake", "--model", "idle", "--option", "max_sise=3"], "'max_size'"),
        (["profile", "frozenlake", "--model", "idle", "--rollout", "3"], "--rollouts"),
        (["profile", "twenty-questions", "--model", "idle", "--role", "answrer=m"], "'answerer'"),
        (
            ["profile", "tau2-airline", "--model", "m", "--base-url", "http://127.0.0.1:1/v1"],
            "--role user=MODEL",
        ),
        (["train", "frozenlake", "--model", "m", "--set", "stpes=3"], "'train.steps'"),
        (["trian"], "'train'"),
    ],
)
def test_a_wrong_name_exits_2_before_anything_is_built(arguments, nearest, tmp_path):
    result = treegym(*arguments, "--out", tmp_path / "out", expect=2, env={"TREEGYM_HOME": tmp_path / "home"})
    assert nearest in result.stderr
    assert not list(tmp_path.iterdir())


def claim(out, kind="profile", tasks="", **arguments):
    return RunDirectory(
        out, kind, load("frozenlake", **arguments), {"frozenlake": {"code": "c", "tasks": tasks}}
    )


def test_a_folder_with_results_takes_only_the_same_run(tmp_path):
    with claim(tmp_path, seed=5):
        pass
    with claim(tmp_path) as run:  # nothing was written, so nothing can be mixed
        assert not run.resumed
        (tmp_path / "episodes.jsonl").write_text("{}\n")
        with pytest.raises(UserError, match="Another command is using"), claim(tmp_path):
            pass
    for other, complaint in (
        ({"seed": 1}, "seed was 0, now 1"),
        ({"options": {"max_size": 3}}, "max_size"),
        ({"kind": "train"}, "`treegym profile`"),
        ({"tasks": "edited"}, "tasks of frozenlake have changed"),
    ):
        with pytest.raises(UserError, match=complaint), claim(tmp_path, **other):
            pass
    with claim(tmp_path, options={"max_size": 5}, settings={"concurrency": 2, "env.workers": 3}) as run:
        assert run.resumed
    assert {"treegym", "python"} <= read_run(tmp_path)["versions"].keys()


def test_a_strangers_results_are_not_overwritten(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine\n")
    with pytest.raises(UserError, match="not a treegym run"), claim(tmp_path):
        pass
