"""The random model that is checked, with a tokenizer and a chat template made on the spot."""

from itertools import count, islice, product
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.gpu_check.checks import Checks
from benchmarks.tree_setup import SHAPES

_SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 4096,
    "initializer_range": 0.1,  # so that its layers matter as much as the large model's do
}
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def model_config(checks: Checks, **changes: Any) -> Any:
    shape = SHAPES["Qwen3-1.7B"] | checks.size({}, _SMALL) | changes
    return AutoConfig.for_model(
        **shape, tie_word_embeddings=True, max_position_embeddings=40960, eos_token_id=2
    )


def random_model(checks: Checks, **changes: Any) -> Any:
    """In fp32 on the device. bf16 holds its weights exactly, so a cast leaves the same model."""
    torch.manual_seed(0)
    with torch.device(checks.device):
        model = AutoModelForCausalLM.from_config(model_config(checks, **changes), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # with norms' weights of 1, a kernel could ignore them
                parameter.normal_(1, 0.1)
            parameter.copy_(parameter.bfloat16())
    return model.eval()


def in_bfloat16(model: Any) -> Any:
    """Not `model.to`, which would also round the rotary frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def tokenizer(size: int) -> Any:
    """A byte-level BPE of `size` tokens. All but the bytes are words with a leading space: " a", " b", ..."""
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    every_word = (
        "Ġ" + "".join(word) for length in count(1) for word in product(ascii_lowercase, repeat=length)
    )
    words = list(islice(every_word, size - len(tokens)))
    vocabulary = {token: index for index, token in enumerate(tokens + words)}
    inner = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    inner.pre_tokenizer, inner.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    inner.add_special_tokens(_SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_TEMPLATE
    )
