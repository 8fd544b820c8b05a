PYTHON ?= python3.15
# In an active conda environment, use `make BIN=$CONDA_PREFIX/bin …`.
BIN ?= .venv/bin

.PHONY: book test test-library test-notebooks test-all lint outputs

book: $(BIN)/lossbench
	$(BIN)/lossbench book $(if $(SCALE),--scale $(SCALE))

# Each half keeps about one core busy.
test: $(BIN)/lossbench
	$(MAKE) -j2 test-library test-notebooks

test-library: $(BIN)/lossbench
	$(BIN)/pytest -m "not slow" tests

test-notebooks: $(BIN)/lossbench
	$(BIN)/pytest --nbval --nbval-kernel-name python3 notebooks

test-all: test
	$(BIN)/pytest -m slow tests

lint: $(BIN)/lossbench
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Store new outputs for nbval. Know why they changed first.
outputs: $(BIN)/lossbench
	$(BIN)/python -m lossbench_lib.book $(NOTEBOOKS)

.venv/bin/lossbench: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --editable ".[dev,cluster]"
	touch $@
