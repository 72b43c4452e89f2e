PYTHON ?= python3
# Options for `hvdtrain setup`, such as --gpu.
SETUP ?=
BIN := .venv/bin
OLDEST_KERAS := 3.15
MPICH_VENV ?= .venv-mpich
MPICH_TESTS := tests/runtime/launch tests/runtime/watch tests/cli/test_run.py tests/training/test_signals.py
BUILD_INPUTS := setup.cfg $(wildcard $(addprefix hvdtrain/runtime/horovod/,patching.py patches/*/* kernels/* nccl/*))
SHELL_SCRIPTS := .ci/run $(wildcard */*.sh */*.sbatch tests/*/*.sh)

.PHONY: setup bytecode demo quick keras-overlay oldest-keras hub s3-server test nccl gpu long mpich slurm installs lint docs bench chaos

setup: .venv/ready

.venv/ready: $(BUILD_INPUTS) $(if $(SETUP),always)
	PYTHON=$(PYTHON) scripts/environment.sh .venv --dev $(SETUP)
	@touch $@

always:

# Under PYTHONDONTWRITEBYTECODE, which containers often set, every rank would compile these again.
bytecode: setup
	$(BIN)/python -m compileall -q hvdtrain tests/harness

demo: setup
	HVDTRAIN_SHARE_GPUS=1 $(BIN)/hvdtrain mnist -np 2 --batch-size 128 --epochs 50 --steps 1600 \
		--run-dir runs/demo-$$(date +%Y%m%d-%H%M%S)

quick: bytecode
	$(BIN)/python -m pytest -m quick

.venv/keras-$(OLDEST_KERAS)/ready: setup.cfg scripts/overlay.sh | setup
	scripts/overlay.sh $(BIN)/python $(@D) ".[hub]" "keras==$(OLDEST_KERAS).*"
	@touch $@

keras-overlay: .venv/keras-$(OLDEST_KERAS)/ready

oldest-keras: .venv/keras-$(OLDEST_KERAS)/ready bytecode
	PYTHONPATH=$(abspath $(<D)) $(BIN)/python -m pytest -m quick --require-keras-hub

hub: .venv/keras-$(OLDEST_KERAS)/ready
	PYTHONPATH=$(abspath $(<D)) $(BIN)/python -m pytest -m "" --require-keras-hub tests/hub

s3-server: setup
	scripts/s3_server.sh .venv/s3-server

test: s3-server bytecode
	$(BIN)/python -m pytest

nccl: setup
	$(BIN)/python -m pytest -m nccl tests/runtime/horovod/test_nccl_build.py

gpu: setup
	scripts/on_gpus.sh $(BIN)

long: s3-server
	$(BIN)/python -m pytest -m long

$(MPICH_VENV)/ready: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check mpich
	PYTHON=$(PYTHON) scripts/environment.sh $(@D) --dev --cpu
	@touch $@

# UCX, which is the wheel's default, cannot connect the tests' hosts, since they are namespaces of one machine.
mpich: $(MPICH_VENV)/ready
	MPIR_CVAR_CH4_NETMOD=ofi $(MPICH_VENV)/bin/python -m pytest -m "" $(MPICH_TESTS)

slurm: setup
	tests/slurm/cluster.sh $(BIN)/python -m pytest -m slurm

installs: setup
	$(BIN)/python -m pytest -m installs

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck $(SHELL_SCRIPTS)

docs: setup
	$(BIN)/mkdocs build --strict

bench: setup
	$(BIN)/python -m benchmarks.compare

chaos: setup
	$(BIN)/python -m benchmarks.chaos
