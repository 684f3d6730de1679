# Every target sets up what it needs in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# With no GPU, set-up takes torch's CPU build, which spares 3 GB. GPU=1 overrides that, as on a login node.
GPU ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1)
SEED ?= 0
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --no-compile
UV_PIP := $(BIN)/uv pip install --python $(BIN)/python
DEMO := runs/demo-$(SEED)
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
SOURCE := hub sandboxes trainer benchmarks $(wildcard environments/*/treegym_*)
# The GPU targets take any interpreter that has torch, transformers and peft.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
REPORT ?= runs/gpu-check.md
WHEELS ?= .whl
WHEELS_FOR ?= 3.12
GPU_CHECK = $(GPU_PYTHON) -m benchmarks.gpu_check --report '$(REPORT)' --wheels '$(WHEELS)' $(if $(filter 1,$(SMALL)),--small)

# Compiling torch and transformers again at every start would take most of the time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo setup test test-all lint bench gpu-check test-gpu bench-gpu gpu-wheels

demo: .venv/train.done
	$(BIN)/treegym profile frozenlake --config examples/demo.toml --seed $(SEED) --out $(DEMO)/before
	$(BIN)/treegym train frozenlake --config examples/demo.toml --seed $(SEED) --out $(DEMO)/train
	$(BIN)/treegym profile frozenlake --config examples/demo.toml --seed $(SEED) --model $(DEMO)/train/model --out $(DEMO)/after
	$(BIN)/treegym compare $(DEMO)/before $(DEMO)/after

setup: .venv/dev.done

test: .venv/dev.done
	$(PYTEST) -m "not slow"

# SKIP_QUICK=1 leaves out what `make test` has just run.
test-all: .venv/dev.done
	$(PYTEST) $(if $(SKIP_QUICK),-m slow)

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCE)
	$(BIN)/lint-imports

# `make bench ONLY="tree sampler"` runs some of them.
bench: .venv/dev.done
	$(BIN)/python -m benchmarks $(ONLY)

# See docs/gpu-check.md. These need no .venv, and only gpu-wheels needs a network.
gpu-check:
	$(GPU_CHECK) $(ONLY)

test-gpu:
	$(GPU_CHECK) correctness

bench-gpu:
	$(GPU_CHECK) speed

gpu-wheels:
	$(GPU_PYTHON) -m benchmarks.gpu_check.wheels --python-version $(WHEELS_FOR) --out '$(WHEELS)'

# The CPU build is looked for in pip's own sources, then on PyTorch's index. The default build comes last.
.venv/torch.done:
	$(PYTHON) -m venv .venv
	$(PIP) uv
	$(if $(filter 1,$(GPU)),,$(PIP) '$(TORCH)+cpu' 2>/dev/null || $(UV_PIP) --torch-backend cpu '$(TORCH)' ||) $(PIP) '$(TORCH)'
	touch $@

.venv/%.done: pyproject.toml | .venv/torch.done
	$(UV_PIP) '$(TORCH)' --editable '.[$*]'
	touch $@
