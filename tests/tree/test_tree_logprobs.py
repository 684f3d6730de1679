import pytest
import torch
from transformers import AutoModel

from tests.support.tiny import SMOL, random_model, tiny_config
from tests.support.trees import (
    one_at_a_time,
    random_sequences,
    random_starts,
    relative_error,
    take_gradient,
    uneven_loss,
    whole_loss,
    with_lora,
)
from treegym.errors import UserError
from treegym_trainer.tree import TokenTree, TreeRunner, tree_logprobs

LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
LLAMA4 = {"attention_chunk_size": 5, "num_local_experts": 2, "intermediate_size_mlp": 32}
ON_A_TREE = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {},
    "mistral": {},  # a sliding window
    "gpt2": {},  # learnt positions, dropout
    "gemma2": {"final_logit_softcapping": 3.0},  # soft-capped scores and logits
    "gpt_oss": {},  # sinks
    "granite": {"logits_scaling": 3.0},
    "llama4_text": LLAMA4 | {"attn_temperature_tuning": False},  # chunked attention
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},  # keys longer than values
}
PADDED = {
    "bloom": {},  # ALiBi
    "mamba": {},  # cannot go on from a state
    "llama4_text": LLAMA4 | {"floor_scale": 4, "no_rope_layers": [1, 0]},
}


def assert_exact(model, sequences):
    expected, _ = one_at_a_time(model, sequences)
    whole_loss(expected).backward()
    gradient = take_gradient(model)
    found = tree_logprobs(model, sequences)
    assert [len(values) for values in found] == [len(sequence) - 1 for sequence in sequences]
    assert (torch.cat(found) - expected).abs().max() < 1e-5
    whole_loss(torch.cat(found)).backward()
    assert relative_error(take_gradient(model), gradient) < 1e-5


def assert_exact_in_chunks(model):
    sequences = random_sequences(7)
    starts = random_starts(7, sequences)
    expected, entropies = one_at_a_time(model, sequences, starts, 0.7)
    whole_loss(expected, entropies).backward()
    gradient = take_gradient(model)
    runner = TreeRunner(model, token_budget=10, checkpointing=True)
    result = runner.backward(TokenTree(sequences, starts), uneven_loss, 0.7, entropy=True)
    assert (result.logprobs - expected).abs().max() < 1e-5
    assert relative_error(take_gradient(model), gradient) < 1e-5


def eager(architecture, **overrides):
    return random_model(architecture, attn_implementation="eager", initializer_range=0.1, **overrides)


@pytest.mark.parametrize("architecture", ON_A_TREE)
def test_the_tree_matches_one_sequence_at_a_time(architecture, capsys):
    model = eager(architecture, **ON_A_TREE[architecture])
    for seed in range(3):
        assert_exact(model, random_sequences(seed))
    assert_exact_in_chunks(model)
    assert "without the tree" not in capsys.readouterr().err


@pytest.mark.parametrize("architecture", PADDED)
def test_other_architectures_run_as_a_padded_batch_and_say_so_once(architecture, capsys):
    model = eager(architecture, **PADDED[architecture])
    assert_exact(model, random_sequences(0, longest=10))
    assert_exact_in_chunks(model)
    assert capsys.readouterr().err.count(f"{architecture} runs as a padded batch") == 1


@pytest.mark.parametrize(
    ("architecture", "backend"), [("qwen3_moe", "sdpa"), ("lfm2", "sdpa"), ("mamba", "sequential")]
)
def test_rounding_in_bf16_neither_hides_a_fault_nor_passes_for_one(architecture, backend):
    model = random_model(architecture, initializer_range=0.02).bfloat16()
    assert TreeRunner(model).backend == backend
    sequences = random_sequences(0)
    assert (
        torch.cat(tree_logprobs(model, sequences)) - one_at_a_time(model, sequences)[0]
    ).abs().max() < 0.02


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "short_factor": [1.0] * 4,
            "long_factor": [3.0] * 4,
            "original_max_position_embeddings": 16,
        },
    ],
)
def test_length_dependent_rope_leaves_the_tree_only_beyond_its_threshold(rope, capsys):
    model = eager("llama", max_position_embeddings=16, rope_parameters=rope | {"rope_theta": 100.0})
    assert_exact(model, random_sequences(0, longest=15))
    assert "without the tree" not in capsys.readouterr().err
    assert_exact(model, [[5, 6, 7], list(range(5, 35)), [5, 6, 9]])
    assert "depends on the length" in capsys.readouterr().err


@pytest.mark.parametrize(
    "sequences",
    [
        [[1, 2, 3]] * 3,
        [[1, 2], [1, 2, 3, 4], [1, 2, 3]],
        [[1, 2, 3], [4, 5], [6, 7]],
        [[1], [1, 2]],
        [[3, 4]],
    ],
    ids=["duplicates", "prefixes", "nothing shared", "length 1", "one token to run"],
)
def test_corner_shapes(sequences):
    assert_exact(eager("llama"), sequences)


def test_nothing_to_predict_gives_empty_results():
    model = random_model()
    assert tree_logprobs(model, []) == []
    assert [values.shape for values in tree_logprobs(model, [[1], [2]])] == [(0,), (0,)]
    tree_logprobs(model, [[1]])[0].sum().backward()
    assert not take_gradient(model).any()


def test_long_branches_beyond_a_long_window():
    assert_exact(eager("mistral", sliding_window=270), random_sequences(1, count=7, longest=700))


def test_lora_on_every_layer_and_the_output():
    assert_exact(with_lora(eager("llama"), target_modules=["v_proj", "lm_head"]), random_sequences(0))


def test_prompt_tuning_runs_as_a_padded_batch(capsys):
    from peft import PromptTuningConfig, get_peft_model

    model = get_peft_model(eager("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_exact(model, random_sequences(0))
    assert "padded batch, without the tree, because its adapter" in capsys.readouterr().err


def test_a_model_that_padding_would_change_runs_one_sequence_at_a_time(capsys):
    assert_exact(eager("bert", is_decoder=False), random_sequences(0, longest=10))  # it attends both ways
    assert "bert runs one sequence at a time" in capsys.readouterr().err


def state(model):
    return [
        (dict(vars(module)), len(module._forward_hooks)) for module in model.modules()
    ], model.config.to_dict()


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_in_training_with_dropout_and_checkpointing_is_exact_and_left_alone(reentrant):
    model, sequences = random_model("gpt2", initializer_range=0.1), random_sequences(0)
    whole_loss(one_at_a_time(model, sequences)[0]).backward()
    gradient = take_gradient(model)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    before, generator = state(model), torch.get_rng_state()
    loss = whole_loss(torch.cat(tree_logprobs(model, sequences)))
    assert state(model) == before
    assert all(parameter.grad is None for parameter in model.parameters())
    loss.backward()
    assert state(model) == before
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(torch.get_rng_state(), generator)
    assert relative_error(take_gradient(model), gradient) < 1e-5


def test_the_model_is_left_alone_after_an_error():
    model = random_model().train()
    runner, before = TreeRunner(model), state(model)
    with pytest.raises(ZeroDivisionError):
        runner.backward(TokenTree([[1, 2, 3]]), lambda *_: 1 / 0)
    assert state(model) == before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_call_without_gradients_does_not_spoil_a_later_one(mode):
    model, sequences = eager("llama"), random_sequences(0)
    with mode():
        found = torch.cat(tree_logprobs(model, sequences))
        assert (found - one_at_a_time(model, sequences)[0]).abs().max() < 1e-5
    assert_exact(model, sequences)


def test_bad_models_and_tokens_are_named():
    with pytest.raises(UserError, match="token id 128, but the model's ids end at 127"):
        tree_logprobs(random_model(), [[1, 128]])
    with pytest.raises(UserError, match="33 tokens, but the model has only 32 positions"):
        tree_logprobs(random_model("gpt2", max_position_embeddings=32), [[1] * 33])
    for model in ("gpt2", torch.nn.Linear(1, 1), AutoModel.from_config(tiny_config())):
        with pytest.raises(UserError, match="AutoModelForCausalLM"):
            tree_logprobs(model, [[1, 2]])


@pytest.mark.slow
def test_the_real_model():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    texts = ["The capital of France is Paris.", "The capital of France is not Lyon.", "The cat sat."]
    sequences = AutoTokenizer.from_pretrained(SMOL)(texts).input_ids
    expected, _ = one_at_a_time(model, sequences)
    whole_loss(expected).backward()
    gradient = take_gradient(model)
    runner = TreeRunner(model, token_budget=6)
    assert runner.backend == "sdpa"
    # Thirty layers of fp32 rounding: the model differs from itself by as much when its batch changes shape.
    assert (runner.backward(TokenTree(sequences), uneven_loss).logprobs - expected).abs().max() < 1e-4
    assert relative_error(take_gradient(model), gradient) < 1e-4
