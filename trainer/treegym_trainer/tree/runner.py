"""Log-probabilities and gradients for a token tree, equal to those of running each sequence alone."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treegym.errors import UserError
from treegym_trainer.models.support import longest_shareable
from treegym_trainer.tree import backends, fallback, sharding
from treegym_trainer.tree.backbone import Backbone, swapped
from treegym_trainer.tree.head import Piece, Projection, score
from treegym_trainer.tree.probe import probe
from treegym_trainer.tree.schedule import Chunk, plan_chunks, schedules
from treegym_trainer.tree.tree import TokenTree
from treegym_trainer.tree.walk import Walk

# (places in the flat order, their log-probabilities, their entropies or None) -> their share of the loss
Loss = Callable[[Tensor, Tensor, Any], Tensor]


class Result(NamedTuple):
    loss: float
    logprobs: Tensor
    entropies: Tensor | None


class TreeRunner:
    """Runs `model` on token trees, with dropout off.

    `token_budget` is how many tokens' activations are held at once. A path that is longer than half of it
    is held whole, with up to half the budget more. With `compute_dtype` the model runs under autocast.
    For a model that went through `shard`, every rank must make the same calls, each with its own tree.
    """

    def __init__(
        self,
        model: nn.Module,
        backend: str = "auto",
        token_budget: int | None = None,
        checkpointing: bool = False,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        backends.check_name(backend)
        if token_budget is not None and not (isinstance(token_budget, int) and token_budget >= 1):
            raise UserError(f"The token budget is {token_budget!r}. Give a whole number of 1 or more.")
        self._backbone = backbone = Backbone(model, checkpointing)
        if checkpointing and not backbone.layers:
            raise UserError(
                f"{backbone.inner.config.model_type} has no layers to checkpoint. Turn checkpointing off."
            )
        self._support = probe(backbone)
        self._lowered = compute_dtype if compute_dtype in (torch.bfloat16, torch.float16) else None
        dtype = self._lowered or backbone.inner.dtype
        self.token_budget = token_budget or _default_budget(backbone, dtype)
        self.backend = "sequential"
        if self._support.reason is None:
            self.backend, self._attend = backends.choose(backend, self._support.kinds, backbone.device, dtype)
        else:
            fallback.announce(backbone, self._support.reason)

    def logprobs(self, tree: TokenTree, temperature: float = 1.0) -> Tensor:
        """The trained tokens' log-probabilities, in the flat order, with no gradient."""
        with torch.no_grad():
            return self._run(tree, None, temperature, entropy=False).logprobs

    def backward(
        self, tree: TokenTree, loss: Loss, temperature: float = 1.0, entropy: bool = False
    ) -> Result:
        """Add the gradient of the sum of `loss` to the parameters. It sees each trained token once."""
        with torch.enable_grad(), self._sparse_embedding_gradient(tree):
            return self._run(tree, loss, temperature, entropy)

    def differentiable(self, tree: TokenTree) -> Tensor:
        """The log-probabilities with their graph. The caller goes backward later, so all is one pass."""
        if not torch.is_grad_enabled():
            return self.logprobs(tree)
        if not tree.trained_tokens:  # empty, but a caller may still go backward through it
            trainable = [p.flatten()[:0] for p in self._backbone.model.parameters() if p.requires_grad]
            return torch.cat([self.logprobs(tree), *trainable[:1]])

        def scored(hidden: Tensor, piece: Piece) -> Tensor:
            with self._backbone.attending(None):
                return score(
                    self._support.finish(self._backbone.head(hidden)), piece.row, piece.labels, 1.0, False
                )[0]

        with self._autocast():
            if not self._fits_a_tree(tree):
                each = fallback.sequence_logits(self._backbone, tree)
                return torch.cat([score(logits, p.row, p.labels, 1.0, False)[0] for logits, p in each])
            size = len(tree.work.layout)
            hidden, lazy = self._walk(tree).open(Chunk(0, size, size))
            pieces = list(lazy)
            parts = hidden.split([piece.rows.stop - piece.rows.start for piece in pieces])
            values = [
                checkpoint(scored, *pair, use_reentrant=False) for pair in zip(parts, pieces, strict=True)
            ]
        return torch.cat(values)[torch.cat([piece.places for piece in pieces]).argsort()]

    def _run(self, tree: TokenTree, loss: Loss | None, temperature: float, entropy: bool) -> Result:
        if not 0 < temperature < math.inf:
            raise UserError(f"The temperature is {temperature}. Log-probabilities need one above 0.")
        backbone = self._backbone
        logprobs = torch.zeros(
            tree.trained_tokens,
            dtype=torch.promote_types(backbone.inner.dtype, torch.float32),
            device=backbone.device,
        )
        entropies = torch.zeros_like(logprobs) if entropy else None
        losses = []

        def consume(logits: Tensor, piece: Piece, wanted: bool = True) -> None:
            with torch.autocast(backbone.device.type, enabled=False):
                values, token_entropies = score(logits, piece.row, piece.labels, temperature, entropy)
                if not wanted:
                    if loss is not None:
                        (0 * values.sum()).backward()
                    return
                logprobs[piece.places] = values.detach().to(logprobs)
                if entropies is not None:
                    entropies[piece.places] = token_entropies.detach().to(entropies)
                if loss is not None:
                    share = loss(piece.places, values, token_entropies)
                    losses.append(share.detach())
                    if share.requires_grad:
                        share.backward()

        # One autocast region for the walk, so open chunks share one low-precision copy of the weights.
        with self._autocast(), backbone.attending(None), sharding.step(backbone.model):
            if all(sharding.gather(backbone.model, self._fits_a_tree(tree))):
                self._run_tree(tree, consume, trains=loss is not None)
            else:
                self._run_sequences(tree, consume)
        return Result(math.fsum(map(float, losses)), logprobs, entropies)

    def _run_tree(self, tree: TokenTree, consume: Callable[..., None], trains: bool) -> None:
        backbone, walk, project = self._backbone, self._walk(tree), Projection(self._backbone.head)
        plans = sharding.gather(backbone.model, plan_chunks(tree.work.layout.ends, self.token_budget))
        steps = schedules(plans)[sharding.rank(backbone.model)]
        for number, (opens, chunk) in enumerate(steps, 1):
            if not opens:
                sharding.before_backward(backbone.model, backbone.head, last=trains and number == len(steps))
                walk.close()
                continue
            for piece in walk.open(chunk)[1]:
                consume(self._support.finish(project(walk.cut[piece.rows])), piece)

    def _run_sequences(self, tree: TokenTree, consume: Callable[..., None]) -> None:
        own = sum(count > 0 for count in tree.counts)
        padding = TokenTree([[0, 0]] * (max(sharding.gather(self._backbone.model, own)) - own))
        sharding.before_backward(self._backbone.model, None, last=True)
        for sequences in (tree, padding):
            for logits, piece in fallback.sequence_logits(self._backbone, sequences):
                consume(logits, piece, wanted=sequences is tree)

    def _walk(self, tree: TokenTree) -> Walk:
        return Walk(self._backbone, tree.work, self._attend, self._support.skip_last_mlp)

    def _fits_a_tree(self, tree: TokenTree) -> bool:
        """Refuse what the model cannot read at all, and say whether the tree is exact for the rest."""
        config = self._backbone.inner.config.get_text_config()
        vocabulary = self._backbone.inner.get_input_embeddings().weight.shape[0]
        longest = tree.longest
        if tree.largest_id >= vocabulary:
            raise UserError(
                f"A sequence holds the token id {tree.largest_id}, but the model's ids end at "
                f"{vocabulary - 1}. Use the model's own tokenizer."
            )
        limit = getattr(config, "max_position_embeddings", None)
        if limit and longest > limit and self._backbone.learns_positions(limit):
            raise UserError(
                f"A sequence has {longest} tokens, but the model has only {limit} positions. Shorten it."
            )
        if self._support.reason is None and longest > (exact := longest_shareable(self._backbone.inner)):
            fallback.announce(
                self._backbone, f"beyond {exact} tokens its rotary embedding depends on the length"
            )
            return False
        return self._support.reason is None

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._backbone.device.type, self._lowered) if self._lowered else nullcontext()

    def _sparse_embedding_gradient(self, tree: TokenTree) -> AbstractContextManager[None]:
        """Have each pass add only its own tokens' rows to the embedding's gradient, and not a whole table."""
        table = self._backbone.inner.get_input_embeddings()
        plain = isinstance(table, nn.Embedding) and table.weight.is_leaf and table.weight.requires_grad
        if not (plain and tree.trained_tokens and self.backend != "sequential") or sharding.is_sharded(
            self._backbone.model
        ):
            return nullcontext()
        if table.weight.grad is None:  # a sparse gradient is added in place to a dense one
            table.weight.grad = torch.zeros_like(table.weight)
        return swapped((table, "sparse", True))


def _default_budget(backbone: Backbone, dtype: torch.dtype) -> int:
    """A CPU is at full speed by 2,048 tokens. A GPU gets what fills about a quarter of its memory."""
    if backbone.device.type != "cuda":
        return 2048
    width, depth = backbone.inner.get_input_embeddings().weight.shape[1], max(1, len(backbone.layers))
    numbers_per_token = width * (4 * depth + 32 if backbone.checkpointing else 32 * depth)
    memory = torch.cuda.get_device_properties(backbone.device).total_memory
    return min(32768, max(2048, memory // (4 * numbers_per_token * dtype.itemsize) // 1024 * 1024))
