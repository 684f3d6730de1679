"""Inputs for the paged attention kernel, and two checks of it that need Triton but no GPU.

python -m tests.sampling.paged_kernel_cases interpret    # with TRITON_INTERPRET=1 and numpy < 2.4
python -m tests.sampling.paged_kernel_cases compile
"""

import sys
from dataclasses import dataclass

import torch

from treegym_trainer.sampling.builtin.paged_attention import plain_attention


@dataclass(frozen=True)
class Case:
    runs: tuple[tuple[int, int], ...]
    """For each sequence, its length and how many of its last tokens are queries."""
    heads: int = 4
    groups: int = 2
    key: int = 32
    value: int = 32
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False


CASES = {
    "decode": Case(((1, 1), (130, 1), (700, 1)), key=128, value=128),
    "decode, long": Case(((20_000, 1),), heads=2, groups=1),
    "decode, window and cap": Case(((5, 1), (500, 1)), heads=1, groups=1, window=200, softcap=3.0),
    "decode, many heads to a key": Case(((150, 1),), heads=20, groups=1, key=24, value=8, sinks=True),
    "prefill": Case(((70, 70), (40, 1), (300, 9)), heads=7, groups=1),
    "prefill, window and sinks": Case(((300, 66), (3, 3)), heads=2, key=80, value=80, window=150, sinks=True),
    "prefill, wide heads": Case(((140, 20),), heads=2, groups=1, key=256, value=256, window=6, softcap=3.0),
}


def arguments(case, dtype, device="cpu"):
    """For `paged_attention`. Slots are shuffled, and whatever must not be read is NaN or out of range."""
    generator = torch.Generator().manual_seed(0)
    lengths = [length for length, _ in case.runs]
    slots = (1 + torch.randperm(sum(lengths), generator=generator)).split(lengths)
    cache = torch.randn(sum(lengths) + 1, case.groups, case.key + case.value, generator=generator)
    cache[0] = torch.nan
    table = torch.full((len(lengths), max(lengths) + 3), 2**30, dtype=torch.int32)
    lanes, positions, starts = [], [], []
    for lane, (length, count), path in zip(reversed(range(len(lengths))), case.runs, slots, strict=True):
        table[lane, :length] = path
        starts += range(len(lanes), len(lanes) + count, 64)
        lanes += [lane] * count
        positions += range(length - count, length)
    query = 3 * torch.randn(len(lanes), case.heads, case.key, generator=generator)
    sinks = (6 + torch.randn(case.heads, generator=generator)).to(device) if case.sinks else None
    indices = [torch.tensor(values, device=device) for values in (lanes, positions, [*starts, len(lanes)])]
    longest = 1 if len(lanes) == len(lengths) else 64
    options = longest, case.window, case.key**-0.5, case.softcap, sinks
    return query.to(device, dtype), cache.to(device, dtype), table.to(device), *indices, *options


def interpret():
    """Not in bf16, which the interpreter gets wrong."""
    from treegym_trainer.sampling.builtin import paged_kernel

    for name, case in CASES.items():
        # The interpreter runs a few dozen programs a second, so only one case takes all of its splits.
        paged_kernel._MOST_SPLITS = (
            64 if name == "decode, long" else 1 if name == "prefill, wide heads" else 4
        )
        for dtype, tolerance in (torch.float32, 2e-5), (torch.float16, 4e-3):
            inputs = arguments(case, dtype)
            ours, plain = paged_kernel.triton_attention(*inputs), plain_attention(*inputs)
            torch.testing.assert_close(ours, plain, atol=tolerance, rtol=0)
            print(f"{name}, {dtype}: off by {(ours - plain).abs().max():.1e}")
            if name == "decode, long":
                break


def compile_for_h100():
    """The real launch code, with a driver that names an H100 and kernels that stop short of launching."""
    import triton
    from triton.backends.compiler import GPUTarget

    from treegym_trainer.sampling.builtin import paged_kernel

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", 90, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return lambda *args, **options: compiled.append(self.kernel.warmup(*args, grid=grid, **options))

    triton.runtime.driver.set_active(Driver())
    paged_kernel._attend, paged_kernel._merge = (
        Compiling(paged_kernel._attend),
        Compiling(paged_kernel._merge),
    )
    qwen3 = Case(((4096, 4096),), heads=32, groups=8, key=128, value=128)
    trials = [(name, case, torch.bfloat16) for name, case in (CASES | {"prefill, Qwen3-8B": qwen3}).items()]
    for name, case, dtype in [*trials, ("decode", CASES["decode"], torch.float32)]:
        compiled = []
        paged_kernel.triton_attention(*arguments(case, dtype))
        assert len(compiled) == 2 and all(kernel.asm["cubin"] for kernel in compiled)
        shared = max(kernel.metadata.shared for kernel in compiled)
        assert shared <= 99 * 1024  # what the smallest GPU since Ampere has
        print(f"{name}, {dtype}: compiled for sm_90, {shared} bytes of shared memory")


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_h100}[sys.argv[1]]()
