PYTHON ?= python3
# Most tests wait on sockets and timers, so more of them than there are cores can run at once.
JOBS ?= 4
BIN := .venv/bin
# An install compiles the pump, so it is done again when one of these changes.
BUILT_FROM := pyproject.toml hatch_build.py proxy/net/pump.py proxy/net/c_calls.pxd

.PHONY: run demo test lint format bench bench-provider bench-micro bench-faults bench-instructions clean

run: .venv/.run
	$(BIN)/seamline serve --console $(ARGS)

demo: .venv/.run
	$(BIN)/seamline demo $(ARGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses $(JOBS) --dist worksteal $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: .venv/.bench
	$(BIN)/python -m bench run $(ARGS)

bench-provider: .venv/.bench
	$(BIN)/python -m bench provider $(ARGS)

bench-faults: .venv/.bench
	$(BIN)/python -m bench faults $(ARGS)

bench-instructions: .venv/.bench
	$(BIN)/python -m bench instructions $(ARGS)

bench-micro: .venv/.dev
	$(BIN)/pytest bench/micro --benchmark-columns=median,iqr,rounds $(ARGS)

clean:
	rm -rf .venv .tools bench-results proxy/net/*.so

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Seamline needs Python 3.11 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.run: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

# The real client, for tests/e2e. It is never taken from PATH, where it would have someone's login and settings.
.PHONY: claude-code
claude-code:
	npm install --silent --ignore-scripts --no-save --prefix .tools @anthropic-ai/claude-code@2.1.358
