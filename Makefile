PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin

.PHONY: serve test test-slow test-clients lint

# Pass a model and flags with ARGS, as in: make serve ARGS="HuggingFaceTB/SmolLM2-360M-Instruct --port 8080"
serve: .venv/runtime
	$(BIN)/tooljig serve $(ARGS)

test: .venv/installed
	$(BIN)/pytest -m 'not slow' $(ARGS)

# The tests that start many processes or compile for a GPU: faults, the soak, Ray and the Docker commands.
test-slow: .venv/installed
	$(BIN)/pytest -m slow $(ARGS)

# Agent frameworks, the playground in Chromium, and a fuzzer. Needs node, npm and chromium.
test-clients: .venv/installed .venv-clients/installed
	SERVER_COMMAND=$(CURDIR)/$(BIN)/tooljig .venv-clients/bin/pytest -c tests/clients/pytest.ini tests/clients $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(TORCH) --editable .
	touch $@

.venv/installed: .venv/runtime
	$(BIN)/pip install $(TORCH) --editable '.[dev,ray]'
	touch $@

.venv-clients/installed: tests/clients/requirements.txt tests/clients/package.json
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --requirement tests/clients/requirements.txt
	npm install --prefix tests/clients --no-package-lock --no-audit --no-fund
	touch $@
