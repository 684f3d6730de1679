"""Each attention back end's output and gradients against textbook attention in fp64."""

from importlib import import_module
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.gpu_check.checks import Checks
from benchmarks.gpu_check.model import model_config
from benchmarks.gpu_check.reference import branching_sequences
from treegym_trainer.tree import backends
from treegym_trainer.tree.backends.check import LayerKind, difference
from treegym_trainer.tree.layout import Layout
from treegym_trainer.tree.visibility import Span


def run(checks: Checks) -> None:
    config, device = model_config(checks), torch.device(checks.device)
    plain = LayerKind(
        config.num_attention_heads, config.num_key_value_heads, config.head_dim, config.head_dim
    )
    kinds = {
        "plain": plain,
        "a sliding window": plain._replace(span=Span(checks.size(200, 40), sliding=True)),
        "chunks": plain._replace(span=Span(checks.size(140, 28), sliding=False)),
        "a soft cap": plain._replace(softcap=2.0),
        "sinks": plain._replace(sinks=True),
    }
    layout = Layout([np.array(sequence) for sequence in branching_sequences(checks)])

    def compare(name: str, title: str, kind: LayerKind) -> None:
        with checks.check(f"{name}, {title}") as check:
            if name in ("flash", "flex") and not checks.on_gpu:
                return check.not_run("It needs a GPU.")
            torch.compiler.reset()  # more kinds of layer come by here than one model has
            for where, start in (("from the root", 0), ("after a past", checks.size(333, 67))):
                error = difference(backends._FASTEST_FIRST[name], kind, layout, start, device, torch.bfloat16)
                check.at_most(f"{where}, off by", error, 0.02)

    for title in ("plain", "a sliding window"):
        compare("flash", title, kinds[title])
    with patch.object(import_module(f"{backends.__name__}.flash"), "MOST_KEYS", 500):
        compare("flash", "in several calls", plain)
    # FlexAttention compiles for each kind, so it comes last, where a time limit costs least.
    for name in ("sdpa", "matmul", "flex"):
        for title, kind in kinds.items():
            compare(name, title, kind)
