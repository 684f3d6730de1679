"""The Triton kernels of paged attention, without a GPU and on one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.sampling.paged_kernel_cases import CASES, arguments
from treegym.system.cache import build_once, digest
from treegym.system.home import home
from treegym.system.uv import run_uv
from treegym_trainer.sampling.builtin.paged_attention import paged_attention, plain_attention

# The oldest Triton that torch 2.11 brings. Its interpreter fails under numpy 2.4.
OVERLAY = ["triton==3.6.0", "numpy<2.4"]
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton has wheels only for Linux")


def run_with_triton(check, **variables):
    def build(folder):
        options = ["--python", sys.executable, "--no-deps", "--target", folder]
        run_uv("pip", "install", *options, *OVERLAY, doing="install Triton", cwd=folder.parent)

    overlay = build_once(home() / "peers" / f"triton-{digest([OVERLAY, sys.version])}", build)
    done = subprocess.run(
        [sys.executable, "-m", "tests.sampling.paged_kernel_cases", check],
        env=os.environ | {"PYTHONPATH": str(overlay)} | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
@needs_triton
def test_the_kernels_match_plain_attention_in_the_interpreter():
    output = run_with_triton("interpret", TRITON_INTERPRET="1")
    assert all(f"{name}, torch.float32: off by" in output for name in CASES)


@pytest.mark.slow
@needs_triton
def test_the_kernels_compile_for_an_h100(tmp_path):
    output = run_with_triton("compile", TRITON_CACHE_DIR=str(tmp_path))
    assert all(f"{name}, torch.bfloat16: compiled for sm_90" in output for name in CASES)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
def test_the_kernels_match_plain_attention_on_a_gpu(name, dtype, tolerance):
    inputs = arguments(CASES[name], dtype, "cuda")
    torch.testing.assert_close(paged_attention(*inputs), plain_attention(*inputs), atol=tolerance, rtol=0)
