"""Tiny random models: quick to run, and needing no download but SmolLM2's tokenizer."""

from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # large enough that a wrong mask or position changes the output
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_NO_GROUPS = {"num_key_value_heads": None, "head_dim": None}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
HYBRIDS = ("qwen3_5_text", "qwen3_next", "lfm2", "nemotron_h", "granitemoehybrid", "falcon_h1")
_ARCHITECTURES = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "query_pre_attn_scalar": 8, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {**_NO_GROUPS, "intermediate_size": None},
    "bloom": {**_NO_GROUPS, "intermediate_size": None},
    "mamba": {**_NO_GROUPS, "state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": {
        **_DELTA_NET,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "nemotron_h": {
        "num_hidden_layers": None,
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "granitemoehybrid": {
        **_MAMBA2,
        "head_dim": None,
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 16,
    },
    "falcon_h1": {**_MAMBA2, "mamba_d_ssm": 64},
}


def tiny_config(architecture="llama", **overrides):
    """A two-layer config of a transformers model type. Mistral, the Gemmas and gpt_oss have a window of 6."""
    from transformers import AutoConfig

    values = _SIZES | _ARCHITECTURES.get(architecture, {})
    values = {key: value for key, value in values.items() if value is not None}
    return AutoConfig.for_model(architecture, **values | overrides)


def random_model(architecture="llama", seed=0, **overrides):
    """A model of `tiny_config` in fp32 and eval mode. The global generator is left as it was."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(tiny_config(architecture, **overrides)).eval()


def tiny_model(folder=None):
    """The folder of a saved random Llama with SmolLM2's tokenizer and a context of 32,768."""
    from filelock import FileLock

    from treegym.system.home import home

    folder = Path(folder) if folder else home() / "tests" / "tiny-llama-1"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "tokenizer.json").exists():
            from treegym_trainer.models.loading import load_tokenizer

            tokenizer = load_tokenizer(SMOL)
            model = random_model(
                vocab_size=len(tokenizer),
                num_attention_heads=2,
                num_key_value_heads=1,
                head_dim=32,  # the smallest that vLLM's CPU kernels take
                max_position_embeddings=32768,
                tie_word_embeddings=True,
                pad_token_id=2,
            )
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
    return str(folder)


def random_hybrid(architecture="qwen3_5_text", seed=0, **overrides):
    """A `random_model` of one of `HYBRIDS`. Its states fade slowly, so that a wrong one shows."""
    import torch

    model = random_model(architecture, seed, **overrides)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-4, -1, parameter.numel()).view_as(parameter))
            elif name.endswith("dt_bias"):
                parameter.zero_()
    return model
