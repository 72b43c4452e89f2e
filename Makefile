PYTHON ?= python3
BIN := .venv/bin
HOROVOD_RECIPE := hvdtrain/runtime/horovod_patches.py

.PHONY: setup demo test faults lint bench

setup: .venv/ready

.venv/ready: setup.cfg $(HOROVOD_RECIPE)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "hvdtrain needs Python 3.11 or later; name one, as in: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	$(BIN)/hvdtrain setup
	@touch $@

demo: setup
	$(BIN)/hvdtrain mnist -np 2 --batch-size 128 --epochs 50 --steps 1600 --run-dir runs/demo-$$(date +%Y%m%d-%H%M%S)

test: setup
	$(BIN)/python -m pytest

faults: setup
	$(BIN)/python -m pytest -m long

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m benchmarks.compare
