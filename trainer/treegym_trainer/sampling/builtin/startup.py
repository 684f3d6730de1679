"""Picks the fastest way to sample that reproduces the model's own output, and sizes the KV cache.

Paged attention under CUDA graphs → paged attention alone → gathered attention → one sequence at a time.
Each step down is announced, with its reason. A CPU starts at gathered attention.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treegym_trainer.models.devices import free_memory
from treegym_trainer.models.mixers import State, find_mixers, run_mixer
from treegym_trainer.models.support import Unsupported, check_prefix_sharing, longest_shareable
from treegym_trainer.sampling.base import SamplingRequest
from treegym_trainer.sampling.builtin import attention
from treegym_trainer.sampling.builtin.attention import KVCache, reason
from treegym_trainer.sampling.builtin.gathered import GatheredCache
from treegym_trainer.sampling.builtin.hybrid_runner import HybridRunner
from treegym_trainer.sampling.builtin.mixer_steps import decode_in_place, limit_time_steps
from treegym_trainer.sampling.builtin.norms import fuse_norms
from treegym_trainer.sampling.builtin.paged import PagedCache
from treegym_trainer.sampling.builtin.paged_attention import paged_attention, plain_attention
from treegym_trainer.sampling.builtin.runners import PlainRunner, Runner, Sequence, SharedRunner
from treegym_trainer.sampling.builtin.state_index import RESERVED_ROWS
from treegym_trainer.sampling.builtin.state_pool import StatePool, replace_mixers, state_bytes

logger = logging.getLogger(__name__)

_MOST_SLOTS = 1 << 21  # beyond this the index, not the keys and values, would be what takes the memory
_LONG_PROBE = 300  # tokens: enough for several tiles of queries and splits of keys
MOST_STATES = 1024
_PROBE_STATES = 4
_ERRORS = (RuntimeError, TypeError, ValueError, AttributeError, IndexError, KeyError)
_ATTENTION = {"full_attention", "sliding_attention"}
_BESIDE_MIXERS = {"linear_attention", "conv", "mamba", "hybrid", "attention", "mlp", "moe"}


def choose_runner(
    model: Any,
    memory: int | None,
    *,
    context: int | None = None,
    claim: bool = False,
    paged: bool | None = None,
    check: bool = True,
) -> Runner:
    """The runner for a replica's model.

    Args:
        model: The model. Its attention implementation is replaced.
        memory: The KV cache's size in bytes. None takes half of a GPU's free memory, or a quarter of a CPU's.
        context: The longest sequence, by default the model's.
        claim: Whether paged attention allocates its cache and captures its graphs now, not at first use.
        paged: Whether to use paged attention, by default on a GPU. On a CPU it serves as a rehearsal.
        check: Whether to compare with plain code. Without, nothing depends on the values of tensors.
    """
    config, device, name = model.config.get_text_config(), model.device, type(model).__name__
    context = context or getattr(config, "max_position_embeddings", None) or 4096
    if getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # sdpa has no soft cap
    own = model.config._attn_implementation
    try:
        _check_supported(model, context)
        layout = _check_mixers(model, check)
        token_bytes = _check_gathered(model, layout, check)
    except Unsupported as error:
        model.set_attn_implementation(own)
        logger.warning(f"{name} is sampled one sequence at a time, which is slower: {error}.")
        return PlainRunner(model)

    new_cache: Callable[..., KVCache] = partial(GatheredCache, model)
    if device.type == "cuda" if paged is None else paged:
        try:
            graphs = _check_paged(model, layout, context) if check else True
            new_cache = partial(PagedCache, model, context=context, graphs=graphs)
        except Exception as error:  # Triton fails in many ways: it may be absent, or lack a C compiler
            logger.debug("The check of paged attention failed.", exc_info=True)
            logger.warning(f"{name} is sampled without paged attention, which is slower: {reason(error)}.")
    if memory is None:
        memory = free_memory(device) // (2 if device.type == "cuda" else 4)
    states = None
    if layout:
        rows = min(memory // 2 // state_bytes(layout), MOST_STATES)
        states = StatePool(model, layout, max(1, rows - RESERVED_ROWS))
        memory -= rows * state_bytes(layout)
    slots = min(max(1, memory // token_bytes), _MOST_SLOTS)
    runner = _runner(partial(new_cache, states=states), slots, states)
    logger.debug(f"The sampler's KV cache holds {runner.contents()}.")
    if claim and isinstance(runner.cache, PagedCache):
        runner.cache.claim()
    return runner


def _runner(new_cache: Callable[[int], KVCache], slots: int, states: StatePool | None) -> SharedRunner:
    return HybridRunner(new_cache, slots, states.capacity) if states else SharedRunner(new_cache, slots)


def _check_supported(model: Any, context: int) -> None:
    check_prefix_sharing(model, with_states=True)
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if other := set(kinds) - _ATTENTION - (_BESIDE_MIXERS if find_mixers(model) else set()):
        raise Unsupported(f"it has {min(other)} layers")
    if (longest := longest_shareable(model)) < context - 1:
        raise Unsupported(
            f"its position encoding changes beyond {longest:,} tokens, and model.context_length is above that"
        )


def _check_mixers(model: Any, check: bool) -> list[State]:
    """One sequence's state for each call of a mixer. Each kind must give in pieces what it gives at once.

    States are compared themselves, since what a freshly initialised mixer adds to the logits is too small.
    """
    layout: list[State] = []
    checked: set[type] = set()
    if not (mixers := find_mixers(model)):
        return layout

    def mix(_: int, mixer: torch.nn.Module, hidden: Tensor) -> Tensor:
        output, state = run_mixer(mixer, hidden, None)
        if not isinstance(output, Tensor) or not state:
            raise Unsupported(f"the state of its {type(mixer).__name__} layers cannot be carried")
        layout.append({key: tensor.to("meta") for key, tensor in state.items()})
        if not check or type(mixer) in checked:
            return output
        checked.add(type(mixer))
        carried, outputs = {key: torch.zeros_like(tensor) for key, tensor in state.items()}, []
        for piece in hidden.split([1, 6, 2, 1, 1], 1):
            part, carried = run_mixer(mixer, piece, carried, in_place=True)
            outputs.append(part)
        pairs = [(torch.cat(outputs, 1), output), *((carried[k], state[k]) for k in state)]
        if not all(_close(*pair, model, 0.05) for pair in pairs):
            raise Unsupported(f"its {type(mixer).__name__} layers do not continue exactly from a saved state")
        return output

    kinds = {mixer: type(mixer) for mixer in mixers}
    for mixer in mixers:
        limit_time_steps(mixer)
        decode_in_place(mixer, model.device)
    passed = False
    try:
        with replace_mixers(mixers, mix):
            model(input_ids=torch.arange(5, 16, device=model.device)[None], use_cache=False, logits_to_keep=1)
        passed = True
    except _ERRORS as error:
        raise Unsupported(f"its recurrent layers cannot start from a saved state ({reason(error)})") from None
    finally:
        for mixer in () if passed else mixers:
            mixer.__class__ = kinds[mixer]
    return layout


def _probe_states(model: Any, layout: list[State]) -> StatePool | None:
    return StatePool(model, layout, _PROBE_STATES) if layout else None


def _check_gathered(model: Any, layout: list[State], check: bool) -> int:
    """Switch to the sampler's attention, and compare it with the model's own. Returns a token's bytes."""
    tokens = list(range(5, 12))
    expected = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0, -1]
    model.set_attn_implementation(attention.NAME)
    cache = GatheredCache(model, 32, _probe_states(model, layout))
    try:
        logits = _probe(cache, tokens, decoded=1)
    except _ERRORS as error:
        raise Unsupported(f"it cannot take a flat batch ({reason(error)})") from None
    if not (cache.store.layers or layout) or (check and not _close(logits, expected, model, 0.15)):
        raise Unsupported("shared attention does not reproduce its output")
    return max(1, cache.store.bytes_per_slot)


def _check_paged(model: Any, layout: list[State], context: int) -> bool:
    """Raise unless paged attention matches plain code. Returns whether it also does under CUDA graphs."""
    tokens = [5 + 7 * place % 89 for place in range(max(7, min(_LONG_PROBE, context - 1)))]
    slots = 2 * len(tokens)
    states = _probe_states(model, layout)
    expected = _probe(GatheredCache(model, slots, states), tokens)

    def compared(*arguments: Any) -> Tensor:
        output = paged_attention(*arguments)
        if not _close(output, plain_attention(*arguments), model, 0.02):
            raise Unsupported("its kernel does not match plain attention")
        return output

    fuse_norms(model)
    cache = PagedCache(model, slots, context, graphs=False, states=states)
    cache.attention = compared
    eager = _probe(cache, tokens)
    if not _close(eager, expected, model, 0.15):
        raise Unsupported("it does not reproduce the model's output")
    cache.release()
    cache = PagedCache(model, slots, context, states=states)
    try:
        cache.check_capturable()
        if not _close(_probe(cache, tokens), eager, model, 0.05):
            raise Unsupported("a captured step does not reproduce the model's output")
    except (RuntimeError, Unsupported) as error:
        cache.stop_capturing(error)
    cache.release()
    return cache.graphs


def _probe(cache: KVCache, tokens: list[int], decoded: int = 2) -> Tensor:
    """The logits after `tokens`, whose last few are decoded. A branch that shares their start runs too."""
    runner = _runner(lambda _: cache, 2 * len(tokens), cache.states)
    prompts = [*tokens[: len(tokens) // 2], 3, 4], tokens[:-decoded]
    branch, main = (Sequence.of(SamplingRequest(prompt, decoded + 1)) for prompt in prompts)
    runner.admit(branch)
    runner.admit(main)
    waiting = {branch, main}
    while waiting:
        waiting -= runner.forward()[1].keys()
    for token in tokens[-decoded:]:
        branch.reply.append(token + 1)
        main.reply.append(token)
        logits, ready = runner.forward()
    return logits[ready[main]].clone()


def _close(ours: Tensor, expected: Tensor, model: Any, in_half_precision: float) -> bool:
    exact = model.get_input_embeddings().weight.dtype == torch.float32
    gap = (ours.float() - expected.float()).norm()
    return bool(gap <= (2e-3 if exact else in_half_precision) * expected.float().norm())
