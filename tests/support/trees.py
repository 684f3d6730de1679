"""Random token trees, and the plain results that the tree must match. Needs only torch and transformers."""

import random

import torch


def random_sequences(seed, count=9, longest=24, vocabulary=128):
    """Branching sequences. Among them are a duplicate, a prefix, a stranger and a lone token."""
    rng = random.Random(seed)

    def tokens(length):
        return [rng.randrange(1, vocabulary - 1) for _ in range(length)]

    sequences = [tokens(longest)]
    while len(sequences) < count - 4:
        base = rng.choice(sequences)
        cut = rng.randrange(1, len(base))
        sequences.append(base[:cut] + tokens(rng.randint(1, longest - cut)))
    base = rng.choice(sequences)
    sequences += [list(base), base[: len(base) // 2 + 1], [vocabulary - 1, *tokens(4)], tokens(1)]
    rng.shuffle(sequences)
    return sequences


def random_starts(seed, sequences):
    rng = random.Random(seed)
    return [rng.randint(1, len(sequence)) for sequence in sequences]


def one_at_a_time(model, sequences, starts=None, temperature=1.0):
    """Flat log-probabilities and entropies, from plain calls of the model."""
    logprobs, entropies = [], []
    for sequence, start in zip(sequences, starts or [1] * len(sequences), strict=True):
        tokens = torch.tensor(sequence, device=model.device)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, -len(tokens) :].float()
        every = (logits[start - 1 : -1] / temperature).log_softmax(-1)
        logprobs.append(every.gather(1, tokens[start:, None])[:, 0])
        entropies.append(-(every.exp() * every).sum(-1))
    return torch.cat(logprobs), torch.cat(entropies)


def uneven_loss(index, logprobs, entropies=None):
    """Weighs every token differently and is not linear, so that no mix-up of tokens cancels."""
    weights = torch.sin(index.float() * 1.7) + 0.3
    loss = (weights * (logprobs + 0.05 * logprobs**2)).sum()
    return loss if entropies is None else loss + (weights.square() * entropies).sum()


def whole_loss(logprobs, entropies=None):
    return uneven_loss(torch.arange(len(logprobs), device=logprobs.device), logprobs, entropies)


def take_gradient(model):
    """All trainable parameters' gradients as one vector. They are cleared."""
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters() if p.requires_grad]
    model.zero_grad()
    return torch.cat([(p.full_tensor() if hasattr(p, "full_tensor") else p).flatten().float() for p in parts])


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def with_lora(model, **options):
    """A LoRA model whose adapter already has an effect."""
    from peft import LoraConfig, get_peft_model

    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options)).eval()
