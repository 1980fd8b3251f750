MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode

export VLLM_NO_USAGE_STATS ?= 1

.PHONY: install serve test test-slow lint lock soak kvpress

install: .venv/installed

.venv/installed: pyproject.toml requirements-lock.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11+ is needed: set PYTHON=")'
	@echo "Installing vLLM and the plugin into .venv (about 9 GB)."
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet uv; }
	$(INSTALL) --python $(BIN)/python --constraint requirements-lock.txt --editable '.[dev,eval]'
	touch $@

# ARGS takes any flag of `kvevict serve`.
serve: install
	VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo \
		$(BIN)/kvevict serve '$(MODEL)' --host 127.0.0.1 --port $(PORT) $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock:
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable > requirements-lock.txt

soak: install
	$(BIN)/python -m tests.soak

.venv-kvpress/installed: | install
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-kvpress
	$(INSTALL) --python .venv-kvpress/bin/python kvpress==0.5.4 "$$(grep '^torch==' requirements-lock.txt)"
	touch $@

kvpress: .venv-kvpress/installed
	$(BIN)/python -m benchmarks.kvpress_parity .venv-kvpress/bin/python
