PYTHON ?= $(shell command -v python3.15 || echo python3)
PYTEST_ARGS ?= -n 6

# Without cached bytecode, each process that the tests start recompiles the client libraries.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALLED := .venv/.installed
LOWEST := build/lowest
BROKERS := $(BIN)/python -m contract_tests.brokers
CHECK_VERSION := import sys; sys.version_info >= (3, 15) or \
	sys.exit("mqkit requires Python 3.15 or later; set PYTHON= to its path")

.PHONY: demo test test-lowest lint faults bench brokers brokers-stop

demo: $(INSTALLED)
	$(BIN)/python examples/orders.py

test: lint
	$(BROKERS) run $(BIN)/python -m pytest $(PYTEST_ARGS)

# The tests, with each dependency at the lowest version that pyproject.toml allows.
test-lowest: $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python .venv $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) pyproject.toml --extra all --no-deps \
		--resolution lowest-direct --output-file $(LOWEST)/floors.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --editable ".[all]" --group dev \
		--constraints $(LOWEST)/floors.txt
	$(BROKERS) run $(LOWEST)/bin/python -m pytest $(PYTEST_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(INSTALLED)
	$(BROKERS) run $(BIN)/python -m contract_tests.faults $(ARGS)

bench: $(INSTALLED)
	$(BROKERS) run $(BIN)/python -m benchmarks $(ARGS)

brokers: $(INSTALLED)
	$(BROKERS) start

brokers-stop: $(INSTALLED)
	$(BROKERS) stop

$(INSTALLED): pyproject.toml $(BIN)/uv
	$(BIN)/uv pip install --quiet --python .venv --editable ".[all]" --group dev
	touch $@

# Rebuild .venv if its interpreter is missing or too old.
ifneq ($(shell $(BIN)/python -c '$(CHECK_VERSION)' 2>/dev/null && echo supported),supported)
.PHONY: $(BIN)/uv
endif

$(BIN)/uv:
	@$(PYTHON) -c '$(CHECK_VERSION)'
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet uv
