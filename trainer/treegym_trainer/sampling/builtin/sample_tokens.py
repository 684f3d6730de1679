"""Drawing tokens from logits. A draw depends on its logits and its own random number, never on its batch."""

import torch
from torch import Tensor

_LIKELY_NUCLEUS = 512  # sorting a whole vocabulary takes about as long as a small model's forward pass


def choose(
    logits: Tensor, rows: list[int], uniforms: list[float], temperature: float, top_p: float
) -> tuple[list[int], list[float]]:
    """For each of `rows`, a token and its log-probability at `temperature`, before top-p.

    `uniforms` lie in (0, 1]. At temperature 0 the token is the likeliest, with its plain log-probability.
    """
    logits = logits.float()
    logprobs = (logits if temperature in (0, 1) else logits / temperature).log_softmax(-1)
    index = torch.tensor(rows, device=logits.device)
    if temperature == 0:
        tokens = logprobs.argmax(-1)[index]
    elif top_p == 1:
        tokens = _draw(logprobs.exp().cumsum_(-1), rows, uniforms)
    else:
        top = logprobs.topk(min(_LIKELY_NUCLEUS, logprobs.shape[1]))
        if top.values.exp().sum(-1).min() < top_p + 1e-4:
            top = logprobs.topk(logprobs.shape[1])
        probabilities = top.values.exp()
        inside = probabilities.cumsum(-1) - probabilities < top_p
        tokens = top.indices[index, _draw((probabilities * inside).cumsum_(-1), rows, uniforms)]
    return tokens.tolist(), logprobs[index, tokens].tolist()


def _draw(cumulative: Tensor, rows: list[int], uniforms: list[float]) -> Tensor:
    """Invert each row's distribution. Draws from one row sit side by side, so the row is not copied."""
    taken = [0] * len(cumulative)
    columns = []
    for row in rows:
        columns.append(taken[row])
        taken[row] += 1
    targets = cumulative.new_ones(len(cumulative), max(taken))
    targets[rows, columns] = cumulative.new_tensor(uniforms)
    found = torch.searchsorted(cumulative, targets * cumulative[:, -1:])
    return found[rows, columns].clamp(max=cumulative.shape[1] - 1)
