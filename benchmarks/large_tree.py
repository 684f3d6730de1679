"""One AdamW step on a tree of 100,000 tokens, with default settings. It is about 100 TFLOP of work."""

from collections.abc import Iterator

from benchmarks import tree_setup as setup
from benchmarks.harness import Figure
from benchmarks.memory import measure


def run(quick: bool) -> Iterator[Figure]:
    shape, branches = (setup.TINY, 20) if quick else ("SmolLM2-135M", 776)
    usage = measure(shape, (1024, branches, 128), budget=None, repeats=1, optimise=True)
    tokens = setup.fan(1024, branches, 128).tree_tokens
    note = f"{shape}, 1,024 + {branches}×128; {usage.seconds:,.0f} s; {usage.before:.1f} GB before the step"
    yield Figure(
        f"Peak memory of the process, {tokens:,} tree tokens",
        usage.peak,
        unit="GB",
        target="<= 24",
        note=note,
    )
