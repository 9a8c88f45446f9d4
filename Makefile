PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
BIN := .venv/bin

.PHONY: demo test lint docs bench gpu arm

demo: .venv/has-demo
	$(BIN)/nopad demo

# The processes share the cores, so their idle threads must not spin.
test: .venv/has-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 \
		--dist loadgroup --no-loadscope-reorder

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

# The manual and the API reference, in build/docs/html. Any warning fails it.
docs: .venv/has-docs
	$(BIN)/python -m docs.site.build

# Either variable, if set, slows the peers' BLAS. ROWS picks rows by the start of their names.
bench: .venv/peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ROWS)

# No extra can hold these: OpenVINO requires a package that reports its use, and pyctcdecode an old
# NumPy. kenlm is compiled here; where that fails, pyctcdecode takes no part in rows with a model.
.venv/peers: .venv/has-bench
	$(BIN)/python -m pip install --quiet --no-deps openvino pyctcdecode pygtrie
	-$(BIN)/python -m pip install --quiet kenlm
	touch $@

gpu: .venv/has-dev .venv/has-bench
	$(BIN)/nopad info --check
	$(BIN)/pytest -q tests/gpu
	$(BIN)/python -m benchmarks --device cuda

# The NumPy side on an emulated Arm. That has no torch, so a run here first stores the answers.
ARM_TESTS := -q --answers=build/arm/answers @.ci/arm.txt
QEMU_CPU ?= max
arm: .venv/has-dev
	$(BIN)/pytest $(ARM_TESTS)
	QEMU_CPU=$(QEMU_CPU) nice $(BIN)/python .ci/arm.py -m pytest $(ARM_TESTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra, so that the demo does not install the test tools.
.venv/has-%: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable ".[$*]"
	touch $@
