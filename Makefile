# `make demo` and `make test` do all their own set-up. To choose an interpreter: make test PYTHON=python3.13
PYTHON ?= python3
export PYTHON
# Python compiles what it imports, and keeps that, which is far quicker than having pip compile every package.
unexport PYTHONDONTWRITEBYTECODE
VENV ?= .venv
BIN = $(VENV)/bin
# Tests often wait for a server, so even two cores are best used by this many.
WORKERS ?= 4

.PHONY: demo test test-long test-oldest faults lint servers

demo: $(VENV)/.installed servers
	@$(BIN)/pgsluice demo

test: $(VENV)/.installed-dev servers
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=worksteal -ra

# The slower variants that `make test` leaves out.
test-long: $(VENV)/.installed-dev servers
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=worksteal -ra -m long

# The same tests with every dependency at the oldest version that pyproject.toml allows. ARGS can name other tests.
test-oldest: servers
	$(PYTHON) -m venv $(VENV)/oldest
	sed -nE '/^dependencies/,/^plot/{/^plot/d; s/.*"(.+)>=(.+)".*/\1==\2/p;}' pyproject.toml >$(VENV)/oldest/pins.txt
	$(VENV)/oldest/bin/pip install --quiet --editable '.[dev]'
	$(VENV)/oldest/bin/pip install --quiet --no-warn-conflicts --requirement $(VENV)/oldest/pins.txt
	$(VENV)/oldest/bin/pytest --numprocesses=$(WORKERS) --dist=worksteal -ra $(or $(ARGS),tests/producer tests/faults/test_tls.py tests/ops/test_demo.py)

# A quarter of an hour of faults. For example: make faults ARGS="--queue postgres --minutes 5 --seed 2"
faults: $(VENV)/.installed-dev servers
	PYTHONPATH=tests $(BIN)/python -m faults.harness $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

servers:
	@sh ops/install.sh postgres redis

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "error: Python 3.11 or later is needed: name one with make PYTHON=python3.11" >&2; exit 1; }
	@sh ops/install.sh venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	@touch $@ $(VENV)/.installed
