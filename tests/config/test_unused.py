import pytest

from treegym.config.loader import load_config
from treegym.config.schema import RunConfig
from treegym.rollout.loaded_env import check_run

SERVED = "m@http://127.0.0.1:1/v1"


@pytest.fixture(autouse=True)
def model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (tmp_path / "m" / name).write_text("{}")


def warnings(capsys, model, settings, env="frozenlake", **options):
    check_run(load_config(RunConfig, [env], {}, model=model, settings=settings), **options)
    return capsys.readouterr().err.splitlines()


@pytest.mark.parametrize(
    ("model", "settings", "warning"),
    [
        (SERVED, {"model.dtype": "float32"}, "model.dtype has no effect on the served model m"),
        ("./m", {"model.retries": 1}, "model.retries has no effect on the local model ./m"),
        ("oracle", {"model.top_p": 0.5}, "model.top_p has no effect on the scripted model oracle"),
        (
            "idle",
            {"env.runtime": "inline", "env.workers": 2, "env.worker_memory": "1GB"},
            "env.workers, env.worker_memory have no effect with the inline runtime",
        ),
        ("idle", {"env.columns.desc": "map"}, "env.columns has no effect without --tasks"),
        ("idle", {"env.sandbox": "bwrap"}, "env.sandbox has no effect on frozenlake, which runs no code"),
        ("idle", {"env.weight": 2}, "env.weight has no effect with only one environment"),
    ],
)
def test_a_setting_that_cannot_act_gets_one_warning(model, settings, warning, capsys):
    assert warnings(capsys, model, settings) == [f"Warning: {warning}."]


def test_a_roles_settings_are_checked_too(capsys):
    settings = {"env.roles.answerer": SERVED, "env.roles.answerer.device": "cpu"}
    (warning,) = warnings(capsys, "idle", settings, "twenty-questions")
    assert "env.roles.answerer.device has no effect" in warning


def test_settings_that_act_get_none(capsys):
    assert not warnings(capsys, SERVED, {"model.retries": 1, "model.top_p": 0.5, "env.workers": 2})
    assert not warnings(capsys, "./m", {"model.retries": 1, "model.dtype": "float32"}, local_servers=True)
