# Every target makes its own environment first: the demo a small one in .demo, the rest .venv.
PYTHON ?= python3
# What to install before the rest, for those who want a particular build of torch.
TORCH ?= torch
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test test-slow lint test-gpu benchmark benchmark-gpu soak

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[torch,documents,ray,dev]"
	touch $@

.venv/.peers: .venv/.installed benchmarks/requirements.txt
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	touch $@

demo:
	@PYTHON='$(PYTHON)' TORCH='$(TORCH)' sh demo/run.sh

# The tests start thousands of processes, which must not each compile the source.
test: MARKS = not slow
test-slow: MARKS = slow
test test-slow: .venv/.installed
	$(BIN)/python -m compileall -q pipeline
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m '$(MARKS)'

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A GPU host is often offline, so a Python that has what these two need is used as it is.
GPU_PYTHON = $(shell $(PYTHON) -c 'import msgspec, pymongo, pytest, torch, transformers' 2>/dev/null \
	&& echo $(PYTHON) || { $(MAKE) .venv/.installed >&2; echo $(BIN)/python; })

# One at a time, as these need the GPU to themselves. The other tests' fixtures need more packages.
test-gpu:
	$(GPU_PYTHON) -m pytest --noconftest tests/gpu/test_real_gpu.py $(ARGS)

benchmark: .venv/.peers
	$(BIN)/python -m benchmarks.compare

benchmark-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

soak: .venv/.installed
	$(BIN)/python -m tests.scheduler.simulation 1000000
	$(BIN)/python -m tests.sync.simulation 1000000
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.soak_service
