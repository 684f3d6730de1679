"""Which modules are fused, and what follows when a compiled kernel fails. `make gpu-check` compiles them."""

import pytest

from tests.support.tiny import random_model
from tests.support.trees import (
    one_at_a_time,
    random_sequences,
    relative_error,
    take_gradient,
    uneven_loss,
    whole_loss,
)
from treegym.errors import UserError
from treegym_trainer.tree import TokenTree, TreeRunner
from treegym_trainer.tree.fused import FUSED
from treegym_trainer.tree.fused.kernels import KERNELS


def gradient_error(model, runner):
    sequences = random_sequences(0)
    whole_loss(*one_at_a_time(model, sequences)).backward()
    expected = take_gradient(model)
    runner.backward(TokenTree(sequences), uneven_loss, entropy=True)
    return relative_error(take_gradient(model), expected)


@pytest.mark.parametrize(
    ("architecture", "fused"),
    [("llama", FUSED), ("qwen3", FUSED), ("gemma3_text", FUSED), ("gpt2", ("loss",))],
)
def test_a_models_own_modules_are_recognised(architecture, fused):
    model = random_model(architecture)
    runner = TreeRunner(model)
    assert runner.fused == dict.fromkeys(fused, "uncompiled")
    assert gradient_error(model, runner) < 1e-5


def test_a_module_that_only_looks_the_same_is_left_alone():
    model = random_model(hidden_act="relu2")

    class Clamped(type(model.model.norm)):
        def forward(self, hidden):
            return super().forward(hidden.clamp(-100, 100))

    for module in model.modules():
        if type(module) is Clamped.__base__:
            module.__class__ = Clamped
    runner = TreeRunner(model)
    assert set(runner.fused) == {"rotary", "loss"} and gradient_error(model, runner) < 1e-5


def no_compiler(function):
    def fail(*_, **__):
        raise RuntimeError("No C++ compiler was found")

    return fail


def a_little_off(function):
    return lambda *rows, **fixed: tuple(1.01 * result for result in function(*rows, **fixed))


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(
    ("compiler", "cause"), [(no_compiler, "No C++ compiler"), (a_little_off, "differs from the plain code")]
)
def test_a_compiled_kernel_that_fails_or_differs_is_not_used(name, compiler, cause, monkeypatch, capsys):
    for kernel in KERNELS[name]:
        for key, value in {
            "problem": None,
            "_checked": set(),
            "_compiled": compiler(kernel.function),
        }.items():
            monkeypatch.setitem(vars(kernel), key, value)
    model = random_model()
    runner = TreeRunner(model, fused=[name])
    said = capsys.readouterr().err
    assert "runs uncompiled" in said and cause in said and runner.fused == {name: "uncompiled"}
    assert gradient_error(model, runner) < 1e-5


def test_an_unknown_kernel_is_refused():
    with pytest.raises(UserError, match="norm"):
        TreeRunner(random_model(), fused=["norms"])
