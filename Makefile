PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: test test-long lint demo bench gpu-check

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not alone and not long' --ignore tests/gpu
	$(BIN)/python tests/simulated_cuda $(BIN)/pytest --numprocesses 2 --dist worksteal -rs tests/gpu
	$(BIN)/pytest -m alone

test-long: .venv/dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m long

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/all
	$(BIN)/python examples/code_search.py runs/demo

bench: .venv/dev
	$(BIN)/python -m benchmarks.speed --data '$(DATA)' --out docs/figures

# It installs nothing, so that it runs offline with the machine's own torch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(if $(ONLY),--only $(ONLY))

.venv/all: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) torch
	$(INSTALL) --editable '.[all]'
	touch $@

.venv/dev: .venv/all
	$(INSTALL) --editable '.[all,dev]'
	touch $@
