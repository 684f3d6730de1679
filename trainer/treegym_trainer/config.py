"""The `[train]` table of a config file, checked at load and without torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, model_validator

from treegym.trainer_api import Count, RunConfig, Settings, Share, Size
from treegym_trainer.algorithms.advantages import ADVANTAGES
from treegym_trainer.algorithms.settings import AlgorithmSettings, Weight, Whole
from treegym_trainer.sampling.servers.settings import VllmSettings

Positive = Annotated[float, Field(gt=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Line = Annotated[str, Field(pattern=r"^[^\r\n]+$")]
Option = Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")]

_Table = TypeVar("_Table", bound=Settings)


class OptimizerSettings(Settings):
    learning_rate: Positive = 1e-5
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    weight_decay: Weight = 0.0
    max_grad_norm: Positive = 1.0
    warmup_steps: Whole = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    decay_after: Whole = 0
    decay_steps: Count | None = None
    final_share: Share = 0.0
    freeze: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        if self.decay == "none" and (self.decay_after or self.decay_steps or self.final_share):
            raise ValueError('decay_after, decay_steps and final_share need decay = "linear" or "cosine"')
        if self.decay_steps and self.decay_after >= self.decay_steps:
            raise ValueError("decay_after must be less than decay_steps, the step at which the decay ends")
        return self


class LoraSettings(Settings):
    rank: Count = 16
    alpha: Positive = 32
    targets: list[str] | Literal["all-linear"] = "all-linear"
    save: Literal["merged", "adapter"] = "merged"


class WarmStartSettings(Settings):
    profile: str
    steps: Count = 50
    batch: Count = 16
    learning_rate: Positive = 1e-4
    cooldown_steps: Whole = 0

    def lr(self, step: int) -> float:
        """Constant, and then falling in a line towards 0 over the last `cooldown_steps`."""
        return self.learning_rate * min(1.0, (self.steps - step + 1) / (self.cooldown_steps + 1))


class TreeSettings(Settings):
    token_budget: Count | None = None
    attention: Literal["auto", "sdpa", "flex", "flash"] = "auto"
    activation_checkpointing: Annotated[int, Field(ge=2, strict=True)] | bool | None = None
    """Always, never, or for trees with a path of more than this many tokens."""


class TrainSettings(Settings):
    steps: Whole = 100
    batch: Count = 8
    rollouts: Count = 8
    staleness: Whole = 0
    processes: Count | None = None
    sampler: Literal["auto", "builtin", "vllm"] = "auto"
    from_profile: str | None = None
    others_share: Annotated[float, Field(ge=0, lt=1)] = 0.0
    eval_every: Whole = 25
    eval_tasks: Count = 32
    eval_rollouts: Count = 1
    checkpoint_every: Count = 10
    keep_checkpoints: Count = 2
    keep_episodes: Share = 1.0
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    tree: TreeSettings = Field(default_factory=TreeSettings)
    vllm: VllmSettings = Field(default_factory=VllmSettings)
    lora: LoraSettings | None = None
    warm_start: WarmStartSettings | None = None

    @property
    def uses_vllm(self) -> bool:
        """False for "auto", until the run's plan has put its choice in the place of that."""
        return self.sampler == "vllm"

    @property
    def warm_steps(self) -> int:
        return self.warm_start.steps if self.warm_start else 0

    @property
    def last_step(self) -> int:
        """Steps count from 1, and those of the warm start come first."""
        return self.warm_steps + self.steps

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.last_step:
            raise ValueError("steps must be at least 1, unless there is a warm start")
        if self.rollouts < 2 and self.steps and self.algorithm.advantage in ADVANTAGES:
            raise ValueError("rollouts must be at least 2: a task's rollouts are compared with each other")
        if self.algorithm.minibatches > self.batch:
            raise ValueError("algorithm.minibatches cannot exceed batch, because a group is never split")
        if self.others_share and not self.from_profile:
            raise ValueError("others_share needs from_profile")
        if self.staleness and not self.algorithm.importance_cap:
            raise ValueError("staleness needs importance weights: set algorithm.importance_cap above 0")
        if self.lora and self.optimizer.freeze:
            raise ValueError("LoRA freezes the whole model already: use lora.targets, not optimizer.freeze")
        return self


class SlurmSettings(Settings):
    name: Line = "treegym"
    partition: Line | None = None
    account: Line | None = None
    nodes: Count = 1
    gpus_per_node: Count | None = None
    cpus_per_node: Count | None = None
    memory: Size | None = None
    minutes: Count = 240
    warning_seconds: int = Field(300, ge=1, le=65535)
    """How long before the time limit the job stops and saves."""
    requeues: int = Field(20, ge=0)
    setup: list[str] = Field(default_factory=list)
    """Shell lines that run first, such as `module load cuda`."""
    sbatch: dict[Option, bool | int | Line] = Field(default_factory=dict)
    """Any other long options of sbatch."""

    @model_validator(mode="after")
    def _check_time(self) -> Self:
        if self.warning_seconds + 60 >= self.minutes * 60:  # Slurm may warn a minute early
            raise ValueError(
                "the job would stop as soon as it starts: raise minutes, or lower warning_seconds"
            )
        return self


class TrainConfig(RunConfig):
    train: TrainSettings = Field(default_factory=TrainSettings)
    slurm: SlurmSettings | None = None


def with_settings(table: _Table, settings: Mapping[str, Any]) -> _Table:
    """A copy of a config with these dotted keys set. They are not validated, so they must not be a user's."""
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        table = table.model_copy(
            update={name: with_settings(getattr(table, name), {rest: value}) if rest else value}
        )
    return table


def may_change(settings: TrainSettings) -> tuple[str, ...]:
    """The keys that can differ when a run resumes: none of them changes what the earlier steps meant."""
    keys = ["processes", "checkpoint_every", "keep_checkpoints", "keep_episodes", "eval_every"]
    keys += ["trackers", "tree", "sampler", "vllm"]
    if settings.optimizer.decay == "none" or settings.optimizer.decay_steps:
        keys.append("steps")
    return tuple(f"train.{key}" for key in keys)
