"""Running a model up to its output layer. What is changed in the model for a call is put back after it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from treegym.errors import UserError
from treegym_trainer.models.mixers import find_mixers
from treegym_trainer.models.support import Unsupported
from treegym_trainer.tree.attention import NAME, Pass, current, mix

Change = tuple[object, str, object]  # an object, an attribute's name, and its value

_NOT_ONCE = "its output layer is not applied once to each token"


@contextmanager
def swapped(*changes: Change) -> Iterator[None]:
    """Set attributes on instances for a while."""
    absent = object()
    before = [(vars(owner), name, vars(owner).get(name, absent)) for owner, name, _ in changes]
    try:
        for owner, name, value in changes:
            vars(owner)[name] = value
        yield
    finally:
        for attributes, name, value in reversed(before):
            if value is absent:
                attributes.pop(name, None)
            else:
                attributes[name] = value


class Backbone:
    """A causal language model of transformers, bare or inside a wrapper such as peft's."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules()) if isinstance(model, nn.Module) else []
        inner = next((module for module in self.modules if isinstance(module, PreTrainedModel)), None)
        if inner is None or not inner.can_generate() or inner.config.is_encoder_decoder:
            raise UserError(
                f"{type(model).__name__} is not a causal language model of transformers. "
                "Load one with AutoModelForCausalLM.from_pretrained(...)."
            )
        self.model = model
        self.inner: Any = inner
        self.head: Any = inner.get_output_embeddings()
        self.layers = [module for module in self.modules if isinstance(module, GradientCheckpointingLayer)]
        self.mixers = find_mixers(inner)
        self.checkpointing = any(layer.gradient_checkpointing for layer in self.layers)
        configs = (vars(module).get("config") for module in self.modules)
        self._configs = list({id(c): c for c in configs if isinstance(c, PreTrainedConfig)}.values())

    @property
    def device(self) -> torch.device:
        return self.inner.device

    def learns_positions(self, count: int) -> bool:
        """Whether the model looks positions up in a table of about `count` rows, and so cannot go beyond."""
        tokens = self.inner.get_input_embeddings()
        tables = (m for m in self.modules if isinstance(m, nn.Embedding) and m.weight is not tokens.weight)
        return any(0 <= table.num_embeddings - count <= 2 for table in tables)

    def attending(self, implementation: str | None) -> AbstractContextManager[None]:
        """Dropout off (a shared token has one value), with this attention or the model's own."""
        changes: list[Change] = [(m, "training", False) for m in self.modules if m.training]
        if implementation is not None:
            changes += [(config, "_attn_implementation_internal", implementation) for config in self._configs]
        return swapped(*changes)

    @contextmanager
    def _during(self, now: Pass | None, rows: Tensor | None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.attending(None if now is None else NAME))
            if now is not None:
                stack.callback(current.reset, current.set(now))
                stack.enter_context(swapped(*now.changes))
                stack.enter_context(swapped(*((m, "forward", partial(mix, m)) for m in self.mixers)))
            if rows is not None:
                last: Any = self.layers[-1].mlp
                stack.enter_context(swapped((last, "forward", partial(_on_rows, last.forward, rows))))
            yield

    @contextmanager
    def running(self, now: Pass | None, rows: Tensor | None = None) -> Iterator[None]:
        """Set the model up for a pass, or with None for a plain call. The last MLP runs only at `rows`."""

        def checkpointed(forward: Callable[..., Any]) -> Callable[..., Any]:
            def replayable(*args: Any, **kwargs: Any) -> Any:
                if now is not None and current.get(None) is now:
                    return forward(*args, **kwargs)
                with self._during(now, rows):  # the replay comes when the model is as its owner left it
                    return forward(*args, **kwargs)

            return lambda *args, **kwargs: checkpoint(
                partial(replayable, **kwargs), *args, use_reentrant=False
            )

        layers = self.layers if self.checkpointing and torch.is_grad_enabled() else []
        with (
            self._during(now, rows),
            swapped(*((layer, "forward", checkpointed(layer.forward)) for layer in layers)),
        ):
            yield

    def hidden(self, now: Pass, tokens: Tensor, rows: Tensor, skip_last_mlp: bool) -> Tensor:
        """The output layer's input at `rows`, (rows, width). No logits are computed."""
        positions = torch.from_numpy(now.seen.positions[now.seen.past :]).to(tokens.device)
        with self.running(now, rows if skip_last_mlp and len(rows) < 0.9 * len(tokens) else None):
            # Given no mask, transformers would read each jump in the positions as a new sequence.
            mask = torch.ones_like(tokens[None])
            hidden = self._up_to_head(tokens[None], position_ids=positions[None], attention_mask=mask)
        if hidden.shape[1] != len(tokens):
            raise Unsupported(_NOT_ONCE)
        return hidden.squeeze(0).index_select(0, rows.to(hidden.device))

    def batch_hidden(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """The same for a plain batch, whose tokens `rows` counts one sequence after another."""
        with self.running(None):
            hidden = self._up_to_head(tokens)
        # An adapter may have put tokens of its own in front.
        return hidden[:, -tokens.shape[1] :].flatten(0, 1).index_select(0, rows.to(hidden.device))

    def _up_to_head(self, tokens: Tensor, **inputs: Tensor) -> Tensor:
        caught = []

        def catch(hidden: Tensor) -> Tensor:
            caught.append(hidden)
            return hidden.new_zeros(1, 1, self.head.weight.shape[0])

        with swapped((self.head, "forward", catch)):
            self.model(input_ids=tokens, use_cache=False, **inputs)
        if len(caught) != 1 or len(caught[0]) != len(tokens):
            raise Unsupported(_NOT_ONCE)
        return caught[0]


def _on_rows(forward: Callable[..., Any], rows: Tensor, hidden: Tensor) -> Any:
    """`forward` at `rows`, and zero elsewhere. Nothing reads the last layer's output at the other tokens."""
    result = forward(hidden.index_select(1, rows))
    some = result[0] if isinstance(result, tuple) else result
    out = some.new_zeros(*hidden.shape[:2], some.shape[2]).index_copy(1, rows, some)
    return (out, *result[1:]) if isinstance(result, tuple) else out
