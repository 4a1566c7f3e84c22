PYTHON ?= python3
PYTEST_FLAGS ?= --numprocesses 4 --dist loadfile --no-loadscope-reorder
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --no-compile
PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
export PATH := $(PATH):$(CURDIR)/.tools/bin
# The tests start hundreds of processes, which should not each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install dependencies package redis demo quick test collect test-clients test-vllm lint format docs

install: .venv/compiled redis

.venv/installed: pyproject.toml $(wildcard setup.py worker/kernels/c/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "blockq needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(MAKE) --no-print-directory --jobs 2 dependencies package
	touch $@

# The kernels compile while pip looks for the rest.
dependencies:
	$(BIN)/python scripts/requirements.py > .venv/requirements.txt
	$(INSTALL) --requirement .venv/requirements.txt

package:
	$(INSTALL) --no-deps --editable .

# pip compiles bytecode on one core. compileall uses all, and fails on a few files that nothing imports.
# The checks do without: they import a small part of it, and Python compiles that as it goes.
.venv/compiled: .venv/installed
	$(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib || true
	touch $@

redis:
	@sh scripts/install-redis.sh

demo: install
	$(BIN)/blockq run examples/questions.jsonl --chat --max-tokens 48 --temperature 0 --workers 1

quick: .venv/installed redis
	$(BIN)/pytest --numprocesses 2 --dist loadfile $$($(BIN)/python tests/selection.py)

test: .venv/installed redis
	$(MAKE) --no-print-directory --jobs 2 lint collect
	$(BIN)/pytest $(PYTEST_FLAGS)

# Compiles what the tests import once, and not in each of pytest's processes at the same time.
# The run itself reports what cannot be collected.
collect: .venv/installed
	$(BIN)/pytest --collect-only >/dev/null || true

# Other projects' clients pin many packages, so they get an environment that only borrows from ours.
test-clients: install .venv/clients/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" .venv/clients/bin/python -m pytest --confcutdir tests/clients tests/clients

.venv/clients/installed: tests/clients/requirements.txt | .venv/installed
	$(BIN)/python -m venv .venv/clients
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(PACKAGES)')')" \
		> "$$(.venv/clients/bin/python -c '$(PACKAGES)')/blockq.pth"
	.venv/clients/bin/pip install --quiet --disable-pip-version-check --no-warn-conflicts -r $<
	touch $@

# Needs a real vLLM, whose program VLLM names: make test-vllm VLLM=~/vllm/bin/vllm
test-vllm: install
	TEST_VLLM="$(or $(VLLM),vllm)" $(BIN)/pytest tests/vllm/real

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: install
	$(BIN)/python scripts/settings_page.py docs/settings.md
	$(BIN)/python scripts/requests_page.py docs/requests.md
