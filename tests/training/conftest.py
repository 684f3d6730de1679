import pytest

from tests.support.training import letters_env, toy_model


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    return toy_model(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def letters(tmp_path_factory):
    return letters_env(tmp_path_factory.mktemp("envs"))


@pytest.fixture(scope="session")
def run(toy, letters):
    """`train` at toy size, in this process."""
    from treegym_trainer import train

    def run(out, settings=None, envs=letters, **arguments):
        defaults = {"model": toy, "steps": 3, "batch": 2, "rollouts": 4, "max_tokens": 4, "runtime": "inline"}
        keys = {"model.dtype": "float32", "model.device": "cpu", "train.optimizer.learning_rate": 1e-3}
        return train(envs, out=out, settings=keys | (settings or {}), **defaults | arguments)

    return run
