"""How many bytes one training process and one sampler hold.

These are upper bounds, from what the code allocates. tests/planning holds them against a dry run of the real
learner and sampler, so a change to what those keep shows up there.
"""

from dataclasses import dataclass
from functools import cached_property

from treegym_trainer.config import TrainSettings
from treegym_trainer.planning.shape import Shape

MB, GB = 2**20, 2**30


@dataclass(frozen=True)
class Memory:
    shape: Shape
    settings: TrainSettings
    itemsize: int
    """Of the dtype that the model computes in."""
    processes: int
    on_gpu: bool

    @cached_property
    def trained(self) -> int:
        if lora := self.settings.lora:
            return lora.rank * sum(map(sum, self.shape.adapted(lora)))
        return self.shape.total - self.shape.frozen(self.settings.optimizer.freeze)

    @cached_property
    def weights(self) -> int:
        """What stays between steps: the weights, AdamW's two moments, and the KL reference."""
        total = self.shape.total
        if self.settings.lora:
            held = self.itemsize * total + 12 * self.trained
        else:
            held = 4 * total + 8 * self.trained + self.itemsize * total * bool(self.settings.algorithm.kl)
        return held // self.processes

    @cached_property
    def gradients(self) -> int:
        """What an update adds whatever its tokens: gradients, and working copies of the weights."""
        shape, lora, lowered = self.shape, self.settings.lora, self.itemsize < 4
        own = 4 * self.trained // self.processes
        if self.processes > 1:
            outer, layer = (self.itemsize, 2 * self.itemsize) if lora else (2 * self.itemsize + 8, 16)
            return own + outer * shape.outer_parameters + layer * shape.layer_parameters
        return own + lowered * self.itemsize * (self.trained if lora else shape.total)

    def activations(self, tokens: int, checkpointing: bool) -> int:
        """For this many tokens in the open chunks of a walk."""
        shape = self.shape
        shared = 2 * shape.key_width * 4
        if checkpointing:
            kept = 4 * shape.width + 2 * shape.key_width * self.itemsize
            return tokens * (shape.layers * (kept + shared) + 2 * self._layer)
        return tokens * (shape.layers * (self._layer + shared) + self._layer)

    @property
    def logits(self) -> int:
        return 4 * 4 * (2**28 if self.on_gpu else 2**23)

    @property
    def sampler_weights(self) -> int:
        """The built-in sampler's own copy. It reads the trainer's tensors where it can."""
        if self.processes > 1:
            return self.itemsize * self.shape.total
        if self.settings.lora:
            return 4 * self.trained
        return self.itemsize * self.shape.total * (self.itemsize < 4 or bool(self.settings.staleness))

    @property
    def sampler_workspace(self) -> int:
        return GB if self.on_gpu else GB // 8

    def server(self, tensor_parallel: int) -> int:
        """A vLLM server on one of its GPUs, without its KV cache: weights, activations and CUDA graphs."""
        return self.itemsize * self.shape.total // tensor_parallel + (4 if self.on_gpu else 1) * GB

    def cache(self, tokens: int) -> int:
        return tokens * self.shape.layers * 2 * self.shape.key_width * self.itemsize

    @property
    def _layer(self) -> int:
        """What one layer saves of one token for the backward pass."""
        shape, size = self.shape, self.itemsize
        heads = shape.query_width + shape.key_width
        norms = 2 * 8 * shape.width + shape.head_norms * (4 + size) * heads
        return norms + size * (5 * shape.width + 2 * heads + 4 * shape.mlp_width)
