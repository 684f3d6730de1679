"""Two ways to get next-token logits for running sequences: together through the prefix cache, or, for an
architecture that that cannot do exactly, one at a time through the model's own cache."""

import logging
import random
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from treegym_trainer.models.support import is_recurrent
from treegym_trainer.sampling.base import SamplingRequest
from treegym_trainer.sampling.builtin import attention
from treegym_trainer.sampling.builtin.attention import Pass, Store, Unsupported
from treegym_trainer.sampling.builtin.attention_plan import Run
from treegym_trainer.sampling.builtin.prefixes import ROOT, PrefixTrie

logger = logging.getLogger(__name__)

MOST_SEQUENCES = 256
MOST_TOKENS = 1024
"""Prompt tokens in one pass. A longer prompt takes several, while other sequences go on decoding."""
_MOST_SLOTS = 1 << 21  # beyond this the index, not the keys and values, would be what takes the memory


@dataclass(eq=False)
class Sequence:
    request: SamplingRequest
    tokens: list[int]
    """The prompt and what has been sampled."""
    random: random.Random
    logprobs: list[float] = field(default_factory=list)
    version: int = 0
    cancelled: bool = False
    seen: int = 0
    """How many of `tokens` the runner has keys and values for."""

    @classmethod
    def of(cls, request: SamplingRequest) -> "Sequence":
        return cls(request, list(request.prompt), random.Random(request.seed))

    @property
    def longest(self) -> int:
        """The last token sampled never goes through the model."""
        return len(self.request.prompt) + self.request.max_tokens - 1


class Runner(Protocol):
    def admit(self, sequence: Sequence) -> bool:
        """Take the sequence on if there is room to finish it. With nothing running, there is."""

    def forward(self) -> tuple[Tensor, dict[Sequence, int]]:
        """Logits, and the row of each sequence that is ready for its next token."""

    def drop(self, sequence: Sequence) -> None: ...

    def clear(self) -> None:
        """Forget every sequence, and all keys and values."""


class SharedRunner:
    def __init__(self, model: Any, capacity: int) -> None:
        self._model = model
        self._device = model.device
        self._capacity = min(capacity, _MOST_SLOTS)
        self._warned = False
        self.clear()

    def clear(self, capacity: int = 0) -> None:
        self.trie = PrefixTrie(capacity or self._capacity)
        self.store = Store(self.trie.capacity)
        self._paths: dict[Sequence, np.ndarray] = {}
        self._reserved = 0

    def admit(self, sequence: Sequence) -> bool:
        if not self._paths and (sequence.longest > self.trie.capacity or self.trie.capacity > self._capacity):
            self._resize(sequence.longest)
        cached = self.trie.follow(ROOT, sequence.tokens[:-1])
        needed = self.trie.unpinned(cached) + sequence.longest - len(cached)
        if (
            len(self._paths) >= MOST_SEQUENCES
            or self.trie.pinned + self._reserved + needed > self.trie.capacity
        ):
            return False
        self._paths[sequence], sequence.seen = np.empty(sequence.longest, np.int64), 0
        self._reserved += sequence.longest
        self._extend(sequence, cached)
        return True

    def forward(self) -> tuple[Tensor, dict[Sequence, int]]:
        tokens: list[int] = []
        runs: list[Run] = []
        rows: dict[int, int] = {}  # of the slots that this pass computes
        wanted: dict[int, int] = {}  # row, to its place among the logits
        ready = {}
        for sequence, path in self._paths.items():
            start = sequence.seen
            self._extend(sequence, self.trie.follow(self._tip(sequence), sequence.tokens[start:]))
            new = sequence.tokens[sequence.seen :]
            if len(new) > 1:
                new = new[: max(0, MOST_TOKENS - len(tokens))]
            if new:
                self._extend(sequence, self.trie.grow(self._tip(sequence), new))
            elif sequence.seen == len(sequence.tokens) and self._tip(sequence) not in rows:
                new = sequence.tokens[-1:]  # its keys are cached, but logits are not
            if new:
                runs.append(Run(range(len(tokens), len(tokens) + len(new)), path[: sequence.seen]))
                rows.update(zip(runs[-1].path[-len(new) :].tolist(), runs[-1].rows, strict=True))
                tokens += new
            if sequence.seen == len(sequence.tokens):
                ready[sequence] = wanted.setdefault(rows[self._tip(sequence)], len(wanted))
        return Pass(self.store, runs, self._device).logits(self._model, tokens, list(wanted)), ready

    def drop(self, sequence: Sequence) -> None:
        self.trie.unpin(self._paths.pop(sequence)[: sequence.seen])
        self._reserved -= sequence.longest - sequence.seen

    def _tip(self, sequence: Sequence) -> int:
        return int(self._paths[sequence][sequence.seen - 1]) if sequence.seen else ROOT

    def _extend(self, sequence: Sequence, slots: list[int]) -> None:
        self.trie.pin(slots)
        self._paths[sequence][sequence.seen : sequence.seen + len(slots)] = slots
        sequence.seen += len(slots)
        self._reserved -= len(slots)

    def _resize(self, needed: int) -> None:
        if needed > self._capacity and not self._warned:
            self._warned = True
            logger.warning(
                f"cache_memory holds {self._capacity:,} tokens, but one turn needs {needed:,}. Such turns "
                "run alone, and go over the limit. Raise model.cache_memory."
            )
        self.clear(max(needed, self._capacity))


class PlainRunner:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.clear()

    def clear(self) -> None:
        self._sequence: Sequence | None = None
        self._cache: dict[str, Any] = {}

    def admit(self, sequence: Sequence) -> bool:
        if self._sequence is None:
            self._sequence, sequence.seen = sequence, 0
        return self._sequence is sequence

    def forward(self) -> tuple[Tensor, dict[Sequence, int]]:
        sequence = self._sequence
        assert sequence
        ids = torch.tensor([sequence.tokens[sequence.seen :]], device=self._model.device)
        output = self._model(input_ids=ids, use_cache=True, logits_to_keep=1, **self._cache)
        # Architectures call their cache by several names, and take it back under the same one.
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in output]
        self._cache = {name: output[name] for name in names[:1]}
        sequence.seen = len(sequence.tokens) if self._cache else 0
        return output.logits[0, -1:], {sequence: 0}

    def drop(self, sequence: Sequence) -> None:
        self.clear()


def choose_runner(model: Any, memory: int) -> Runner:
    """The shared runner if it reproduces the model's own attention, and else the plain one."""
    config = model.config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # sdpa has no soft cap
    own = model.config._attn_implementation
    try:
        _check_structure(model, config)
        return SharedRunner(model, max(1, memory // _probe(model)))
    except Unsupported as error:
        model.set_attn_implementation(own)
        logger.warning(f"{type(model).__name__} is sampled one sequence at a time, which is slower: {error}.")
        return PlainRunner(model)


def _check_structure(model: Any, config: Any) -> None:
    """What a short probe would not show."""
    if not model._can_set_attn_implementation():
        raise Unsupported("it does not use transformers' attention interface")
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {min(other)} layers")
    if is_recurrent(model):
        raise Unsupported("it has recurrent or convolutional layers")
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        raise Unsupported("its position encoding depends on the length of the sequence")


def _probe(model: Any) -> int:
    """Compare a branch that continues from the cache with a plain pass. Returns the bytes for a token."""
    first, second = [5, 6, 7, 8, 9], [5, 6, 7, 10, 11, 12]
    expected = model(input_ids=torch.tensor([second], device=model.device), use_cache=False).logits[0, -1]
    model.set_attn_implementation(attention.NAME)
    runner = SharedRunner(model, 32)
    try:
        for prompts in ([first, second[:-1]], [[*first, 13], second]):
            for prompt in prompts:
                runner.admit(Sequence.of(SamplingRequest(prompt, 1)))
            logits, ready = runner.forward()
            for sequence in ready:
                runner.drop(sequence)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise Unsupported(f"it cannot take a flat batch ({error!s:.80})") from None
    gap = (logits[-1].float() - expected.float()).norm() / expected.float().norm()
    if not runner.store.layers or not gap < (2e-3 if model.dtype == torch.float32 else 0.15):
        raise Unsupported("shared attention does not reproduce its output")
    return runner.store.bytes_per_slot
