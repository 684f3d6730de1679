"""Finding out whether a model can run on a tree exactly, by trying it. No list of architectures is trusted.

A small tree is walked in chunks, in fp32, and its logits are compared with the model's own, one sequence
at a time. What only shows at lengths beyond the probe's is read from the config instead.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from treegym_trainer.models.support import Unsupported, check_prefix_sharing, longest_shareable
from treegym_trainer.tree import recurrent_kernels
from treegym_trainer.tree.backbone import Backbone, swapped
from treegym_trainer.tree.backends.check import LayerKind
from treegym_trainer.tree.backends.sdpa import matmul
from treegym_trainer.tree.fallback import Batches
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
    widths: tuple[int, ...] = ()  # of each mixer's input
    padded: bool = False  # with a reason: whether padded batches are exact


_found: WeakKeyDictionary[nn.Module, dict[bool, TreeSupport]] = WeakKeyDictionary()


def probe(backbone: Backbone) -> TreeSupport:
    """Each model is tried once. Its weights may change afterwards, but its code does not."""
    adapters = getattr(backbone.model, "peft_config", {}).values()
    whole = any(c.is_prompt_learning or getattr(c, "alora_invocation_tokens", None) for c in adapters)
    found = _found.setdefault(backbone.model, {})
    if whole not in found:
        with torch.no_grad(), swapped(*recurrent_kernels.references(backbone.mixers)):
            support = TreeSupport("its adapter depends on each whole sequence")
            if not whole:
                support = _attempt(_try_tree, backbone)
            if support.reason is not None and (padded := _attempt(_try_padding, backbone)).reason is None:
                support = replace(padded, reason=support.reason)
        found[whole] = support
    return found[whole]


def runs_on_tree(model: nn.Module) -> bool | None:
    """None if it depends on the sequences' length, or there is no memory to try."""
    backbone = Backbone(model)
    try:
        if probe(backbone).reason is not None:
            return False
    except torch.OutOfMemoryError:
        return None
    return True if longest_shareable(backbone.inner) == math.inf else None


def _attempt(trial: Callable[[Backbone], TreeSupport], backbone: Backbone) -> TreeSupport:
    try:
        if not isinstance(getattr(backbone.head, "weight", None), Tensor):
            raise Unsupported("it has no separate output layer")
        return trial(backbone)
    except Unsupported as reason:
        return TreeSupport(str(reason))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code can object to a tree in any way
        return TreeSupport(f"it fails on a tree with {error!r:.120}")


def _trial_tree(backbone: Backbone) -> tuple[TokenTree, Tensor]:
    """A small tree, and the model's own logits for its trained tokens."""
    vocabulary = min(
        backbone.head.weight.shape[0], backbone.inner.get_input_embeddings().weight.shape[0], 1000
    )
    ids = (np.arange(20) * 37 + 11) % vocabulary
    tree = TokenTree([ids[:9].tolist(), [*ids[:3], *ids[9:14]], ids[14:18].tolist()], [6, 2, 1])
    expected = []
    for sequence, count in zip(tree.sequences, tree.counts, strict=True):
        tokens = torch.tensor(sequence[None], device=backbone.device)
        expected.append(backbone.model(input_ids=tokens, use_cache=False).logits[0, -count - 1 : -1])
    return tree, torch.cat(expected)


def _try_padding(backbone: Backbone) -> TreeSupport:
    eager = "eager" if backbone.inner._can_set_attn_implementation() else None
    with _full_precision(backbone), backbone.attending(eager):
        tree, expected = _trial_tree(backbone)
        finish = _finish(backbone, torch.tensor(tree.sequences[0][None, :1], device=backbone.device))
        if not _error(backbone, Batches(backbone, tree), [Chunk(0, 3, 3)], expected, finish) <= _TOLERANCE:
            raise Unsupported("padding changes its results")
    return TreeSupport(finish=finish, padded=True)


def _try_tree(backbone: Backbone) -> TreeSupport:
    check_prefix_sharing(backbone.inner, with_states=True)
    last_mlp = getattr(backbone.layers[-1], "mlp", None) if backbone.layers else None
    with _full_precision(backbone), backbone.attending("eager"):
        with _watching([*backbone.mixers, last_mlp] if backbone.mixers else []) as calls:
            tree, expected = _trial_tree(backbone)
        finish = _finish(backbone, torch.tensor(tree.sequences[-1][None, :1], device=backbone.device))
    widths = tuple(map(dict(calls).__getitem__, backbone.mixers))
    recurrent_kernels.check_states(backbone, widths)
    kinds = set()

    def watched(
        query: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor], seen: Visibility, rule: Rule
    ) -> Tensor:
        sizes = query.shape[1], *keys[0].shape[1:], values[0].shape[2]
        kinds.add(LayerKind._make((*sizes, rule.span, rule.softcap, rule.sinks is not None)))
        return matmul(query, keys, values, seen, rule)

    def walked(skip_last_mlp: bool) -> TreeSupport:
        walk, size = Walk(backbone, tree.work, watched, skip_last_mlp), len(tree.work.layout)
        with _full_precision(backbone):
            error = _error(backbone, walk, [Chunk(0, 2, size), Chunk(2, size, size)], expected, finish)
        if not kinds and not backbone.mixers:
            raise Unsupported("it does not use transformers' attention interface")
        if not error <= _TOLERANCE:
            raise Unsupported(
                f"a trial tree was off by {error:.0e} (it may be recurrent, or count positions itself)"
            )
        return TreeSupport(None, frozenset(kinds), finish, skip_last_mlp, widths)

    # A convolution after the last MLP would read it at every token, however faintly.
    if last_mlp is not None and (not calls or calls[-1][0] is last_mlp):
        try:
            return walked(skip_last_mlp=True)
        except (Unsupported, TypeError, IndexError, RuntimeError):
            pass  # it is only a shortcut: without it the same fault shows again, or there is none
    return walked(skip_last_mlp=False)


def _error(
    backbone: Backbone, walk: Walk | Batches, chunks: Sequence[Chunk], expected: Tensor, finish: Finish
) -> float:
    found = torch.zeros_like(expected)
    for chunk in chunks:
        hidden, pieces = walk.open(chunk)
        for piece in pieces:
            found[piece.places] = finish(backbone.head(hidden[piece.rows]))[piece.row].to(found.dtype)
    return ((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-20)).max().item()


@contextmanager
def _watching(modules: Sequence[nn.Module | None]) -> Iterator[list[tuple[nn.Module, int]]]:
    """The calls of `modules` in order, each with the width of its input."""
    calls: list[tuple[nn.Module, int]] = []

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append((module, (args[0] if args else kwargs["hidden_states"]).shape[-1]))

    with ExitStack() as hooks:
        for module in modules:
            if module is not None:
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield calls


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
