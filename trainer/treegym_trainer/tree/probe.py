"""Finding out whether a model can run on a tree exactly, by trying it. No list of architectures is trusted.

A small tree is walked in chunks, in fp32, and its logits are compared with the model's own, one sequence
at a time. What only shows at lengths beyond the probe's is read from the config instead.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from treegym_trainer.models.support import Unsupported, check_prefix_sharing, longest_shareable
from treegym_trainer.tree.backbone import Backbone, swapped
from treegym_trainer.tree.backends.check import LayerKind
from treegym_trainer.tree.backends.sdpa import matmul
from treegym_trainer.tree.head import Finish
from treegym_trainer.tree.schedule import Chunk
from treegym_trainer.tree.tree import TokenTree
from treegym_trainer.tree.visibility import Rule, Visibility
from treegym_trainer.tree.walk import Walk

_TOLERANCE = 1e-4


@dataclass(frozen=True)
class TreeSupport:
    reason: str | None = None  # why the model cannot run on a tree, after "because"
    kinds: frozenset[LayerKind] = frozenset()
    finish: Finish = field(default_factory=Finish)
    skip_last_mlp: bool = False


_found: WeakKeyDictionary[nn.Module, TreeSupport] = WeakKeyDictionary()


def probe(backbone: Backbone) -> TreeSupport:
    """Each model is tried once. Its weights may change afterwards, but its code does not."""
    adapters = getattr(backbone.model, "peft_config", {}).values()
    if any(c.is_prompt_learning or getattr(c, "alora_invocation_tokens", None) for c in adapters):
        return TreeSupport("its adapter depends on each whole sequence")
    if backbone.model not in _found:
        try:
            with torch.no_grad(), _full_precision(backbone):
                _found[backbone.model] = _try(backbone)
        except Unsupported as reason:
            _found[backbone.model] = TreeSupport(str(reason))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model's own code can object to a tree in any way
            _found[backbone.model] = TreeSupport(f"it fails on a tree with {error!r:.120}")
    return _found[backbone.model]


def runs_on_tree(model: nn.Module) -> bool | None:
    """None if it depends on the sequences' length, or there is no memory to try."""
    backbone = Backbone(model)
    try:
        if probe(backbone).reason is not None:
            return False
    except torch.OutOfMemoryError:
        return None
    return True if longest_shareable(backbone.inner) == math.inf else None


def _try(backbone: Backbone) -> TreeSupport:
    if not isinstance(getattr(backbone.head, "weight", None), Tensor):
        raise Unsupported("it has no separate output layer")
    check_prefix_sharing(backbone.inner)
    vocabulary = min(
        backbone.head.weight.shape[0], backbone.inner.get_input_embeddings().weight.shape[0], 1000
    )
    ids = (np.arange(20) * 37 + 11) % vocabulary
    tree = TokenTree([ids[:9].tolist(), [*ids[:3], *ids[9:14]], ids[14:18].tolist()], [6, 2, 1])
    expected = []
    with backbone.attending("eager"):
        for sequence, start in zip(tree.sequences, tree.starts, strict=True):
            tokens = torch.tensor(sequence[None], device=backbone.device)
            expected.append(backbone.model(input_ids=tokens, use_cache=False).logits[0, start - 1 : -1])
        finish = _finish(backbone, tokens[:, :1])
    if backbone.layers and hasattr(backbone.layers[-1], "mlp"):
        try:
            return _compare(backbone, tree, torch.cat(expected), finish, skip_last_mlp=True)
        except (Unsupported, TypeError, IndexError, RuntimeError):
            pass  # it is only a shortcut: without it the same fault shows again, or there is none
    return _compare(backbone, tree, torch.cat(expected), finish, skip_last_mlp=False)


def _compare(
    backbone: Backbone, tree: TokenTree, expected: Tensor, finish: Finish, skip_last_mlp: bool
) -> TreeSupport:
    kinds = set()

    def watched(
        query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], seen: Visibility, rule: Rule
    ) -> Tensor:
        sizes = query.shape[1], *keys[0].shape[1:], values[0].shape[2]
        kinds.add(LayerKind._make((*sizes, rule.span, rule.softcap, rule.sinks is not None)))
        return matmul(query, keys, values, seen, rule)

    walk, size = Walk(backbone, tree.work, watched, skip_last_mlp), len(tree.work.layout)
    found = torch.zeros_like(expected)
    for chunk in (Chunk(0, 2, size), Chunk(2, size, size)):
        hidden, pieces = walk.open(chunk)
        if not kinds:
            raise Unsupported("it does not use transformers' attention interface")
        for piece in pieces:
            found[piece.places] = finish(backbone.head(hidden[piece.rows]))[piece.row].to(found.dtype)
    error = ((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).max().item()
    if not error <= _TOLERANCE:
        raise Unsupported(
            f"a trial tree was off by {error:.0e} (it may be recurrent, or count positions itself)"
        )
    return TreeSupport(None, frozenset(kinds), finish, skip_last_mlp)


def _finish(backbone: Backbone, token: Tensor) -> Finish:
    """Read scaling and soft-capping off the model, by faking its output layer's result."""
    tiny, huge = 2.0**-30, 2.0**60
    known = torch.linspace(-60, 60, backbone.head.weight.shape[0], device=backbone.device)
    known[0], known[1] = tiny, huge
    with swapped((backbone.head, "forward", lambda hidden: known.clone()[None, None])):
        logits = backbone.model(input_ids=token, use_cache=False).logits[0, 0]
    scale, top = logits[0].item() / tiny, logits[1].item()
    finish = Finish(1.0 if abs(scale - 1) < 3e-7 else scale, top if top < scale * huge / 2 else None)
    if logits.shape != known.shape or not torch.allclose(
        finish(known), logits.to(known), rtol=1e-5, atol=1e-5
    ):
        raise Unsupported("it changes its logits by more than scaling and soft-capping")
    return finish


class _Widened(TorchDispatchMode):
    """Runs a half-precision model in fp32, one operation at a time: its rounding would hide a small fault."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.float() if value.dtype in (torch.bfloat16, torch.float16) else value
            return torch.float32 if value is torch.bfloat16 or value is torch.float16 else value

        return func(*tree_map(widen, args), **tree_map(widen, kwargs or {}))


@contextmanager
def _full_precision(backbone: Backbone) -> Iterator[None]:
    products = torch.backends.cuda.matmul
    precision, products.fp32_precision = products.fp32_precision, "ieee"
    narrow = any(parameter.dtype.itemsize < 4 for parameter in backbone.model.parameters())
    try:
        with torch.autocast(backbone.device.type, enabled=False), _Widened() if narrow else swapped():
            yield
    finally:
        products.fp32_precision = precision
