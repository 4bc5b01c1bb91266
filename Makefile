PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: docs faults slow setup demo test lint runner upstream conformance trust

setup: $(VENV)/.dev

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m ensurepip > /dev/null
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# One stamp for each extra, so that `make demo` installs no more than it needs.
$(VENV)/.base: pyproject.toml setup.py | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable .
	touch $@

$(VENV)/.%: pyproject.toml setup.py | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[$*]'
	touch $@

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest --quiet --numprocesses auto

slow: $(VENV)/.dev
	$(BIN)/python -m pytest --quiet --numprocesses auto -m slow

# Turns each rule off, and shows that the fault which it is for is still there.
faults: $(VENV)/.dev
	$(BIN)/python -m pytest --quiet --numprocesses auto -m faults backends

docs: $(VENV)/.dev
	$(BIN)/python -m conformance.catalogue

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/cmake: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python 'cmake>=3.28'

runner: $(VENV)/.base | $(BIN)/cmake
	$(BIN)/cmake -S . -B build -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE=$(abspath $(BIN))/python
	$(BIN)/cmake --build build

# Takes hours, and resumes: make upstream EXECUTORCH=<a checkout> [ARGS='--device ...']
upstream: $(VENV)/.dev $(VENV)/.upstream runner
	$(BIN)/python -m upstream_suites $(if $(EXECUTORCH),--checkout $(EXECUTORCH)) $(ARGS)

# Takes over an hour, and resumes: make conformance [ARGS='--target TOSA --seed 3']
conformance: $(VENV)/.dev
	worst=0; for sweep in ops modules programs chains layers sequences; do \
		$(BIN)/python -m conformance $$sweep --shrink $(ARGS); code=$$?; \
		[ $$code -le 1 ] || exit $$code; worst=$$((worst | code)); \
	done; exit $$worst

# Takes about ten minutes: make trust [ARGS='--seed 3']
trust: $(VENV)/.dev
	$(BIN)/python -m conformance.trust $(ARGS)
