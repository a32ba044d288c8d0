# Each target makes the virtual environment it needs. Only Python 3.11 or later must be installed.

PYTHON ?= python3
VENV ?= .venv
PYTEST_FLAGS ?= -n auto --maxprocesses 4

BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-device test-windows test-arm fast-maths lint reference oracles peers

demo: $(VENV)/gradloom.stamp
	$(BIN)/gradloom demo

# The workers fill the cores, so NumPy's and PyTorch's own threads would only spin.
test: $(VENV)/group-test.stamp
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_FLAGS)

# Only the tests of one device, which must work: make test-device DEVICE=vulkan
test-device:
	$(if $(DEVICE),,$(error Name the device, as in: make test-device DEVICE=vulkan))
	GRADLOOM_TEST_DEVICES=reference,cpu,$(DEVICE) $(MAKE) test PYTEST_FLAGS='$(PYTEST_FLAGS) -k $(DEVICE)'

# Stand-ins for other systems, on x86-64 Debian with micromamba. They install into build/stand-ins.
SAMPLE := -m pytest -m "" --durations 5 @tests/stand_ins/sample.txt

test-windows:
	tests/stand_ins/windows.sh $(SAMPLE) tests/cli/test_other_systems.py

test-arm:
	tests/stand_ins/arm.sh $(SAMPLE) tests/render/test_targets.py::test_kernels_for_macos_link_and_run

# PoCL with fast maths stands in for shader compilers. Its cache is keyed by these flags too.
fast-maths: $(VENV)/group-test.stamp
	POCL_EXTRA_BUILD_FLAGS=-cl-fast-relaxed-math GRADLOOM_TEST_DEVICES=opencl $(BIN)/python -m pytest \
		tests/kernel/test_numerics.py tests/tensors/test_operations.py tests/tensors/test_pitfalls.py \
		-k "opencl or fast_maths" $(PYTEST_FLAGS)

lint: $(VENV)/group-lint.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/group-oracles.stamp
	$(BIN)/python docs/reference.py

# PyTorch, for the tests that compare with it; and that with JAX, for the benchmarks.
oracles: $(VENV)/group-oracles.stamp
peers: $(VENV)/group-peers.stamp

$(VENV)/gradloom.stamp: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gradloom needs Python 3.11 or later. Name one with: make PYTHON=python3.11")'
	@$(BIN)/python -m pip --version > /dev/null 2>&1 || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

# pip has had --group since 25.1, which is later than the pip that comes with Python 3.11.
$(VENV)/group-%.stamp: $(VENV)/gradloom.stamp
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --group $*
	@touch $@
