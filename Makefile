PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: test lint demo install format man benchmark gpu-check

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/mlkit optimize train --config examples/demo.toml --overwrite

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,hub]'
	touch $@

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

man: $(INSTALLED)
	$(BIN)/python -m mlkit_cli.manpages man
	$(BIN)/python -m mlkit_cli.serve.reference

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks.step

# Installs and downloads nothing, so that it runs on a machine with a card and no network.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check: export MLKIT_HOME := $(CURDIR)/build/gpu-check
gpu-check:
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU here.")'
	$(GPU_PYTHON) -m pytest --numprocesses 4 --dist worksteal tests/lora_ops/kernels tests/lora_ops/backprop \
		--ignore tests/lora_ops/kernels/test_compile.py
	$(GPU_PYTHON) -m benchmarks.kernels
	$(GPU_PYTHON) -m benchmarks.step --llama-8b-layers 8 --tokens 4096 --dtype bfloat16
	$(GPU_PYTHON) -m benchmarks.gpu_peers --llama-8b-layers 8 --tokens 4096
