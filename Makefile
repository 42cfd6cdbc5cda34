# Needs Python 3.11 or newer and make. Everything is installed into .venv. ARGS goes to the demo or to pytest.

PYTHON ?= python3
WORKERS ?= 4
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
SLOW_TESTS := tests/real_model tests/bench tests/deploy tests/mcp/official tests/frontends

# Tests start many processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# Without a nats-server of its own, a machine with Docker runs the official image.
DEMO_EXTRAS = $(if $(NATS_SERVER)$(shell command -v nats-server),,$(if $(shell command -v docker),[docker]))

.PHONY: bench demo install test check check-deploy test-frontends test-mcp test-real-model test-sommelier chaos constraints vendor

demo: .venv/installed-demo
	@$(BIN)/natter demo $(ARGS)

install: .venv/installed-dev

test: install
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal $(SLOW_TESTS:%=--ignore %) $(ARGS)

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The AI SDK's and AG-UI's own clients, and the React chat of the docs. Installs their npm packages into the user's cache.
test-frontends: install
	$(BIN)/pytest --timeout 600 tests/frontends $(ARGS)

# Downloads a model of 270 MB. llama-server comes from LLAMA_SERVER, PATH or micromamba.
test-real-model: .venv/installed-real-model
	$(BIN)/pytest --capture no --ignore tests/real_model/test_sommelier.py tests/real_model $(ARGS)

# The wine shop on PostgreSQL. Downloads an embedding model of 90 MB. The server comes from POSTGRES_BIN or micromamba.
test-sommelier: .venv/installed-sommelier
	$(BIN)/pytest tests/real_model/test_sommelier.py $(ARGS)

# MCP's conformance suite and reference server, through the bridge. They go into the user's cache. Node.js 22 comes from PATH or micromamba.
test-mcp: install
	$(BIN)/pytest tests/mcp/official $(ARGS)

# Kills, freezes and drains replicas and restarts NATS under load, in four setups. Takes about 20 minutes.
chaos: install
	$(BIN)/python -m tests.faults.chaos $(ARGS)

# Builds and runs the image, installs the chart on a real kube-apiserver, and has Prometheus scrape. Needs Debian and root.
check-deploy: export DEPLOY_TOOLS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/natter/deploy
check-deploy: install
	tests/deploy/install.sh "$$DEPLOY_TOOLS"
	$(BIN)/pytest --timeout 900 tests/deploy $(ARGS)

# Measures natter beside its peers, which it installs into the user's cache. Takes about 45 minutes.
bench: install
	$(BIN)/python -m tests.bench $(ARGS)

# Keeps the pins that still fit. ARGS=--upgrade moves them all.
constraints: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml $(wildcard tests/real_model/requirements*.txt) $(ARGS)

# Rebuilds the browser chat's NATS client and its licences.
VENDOR := $(CURDIR)/service/natter/demo/web/page/vendor
VENDORED := @nats-io/nats-core@3.5.0 @nats-io/nkeys@2.1.0 @nats-io/nuid@3.1.0 tweetnacl@1.0.3
vendor:
	rm -rf build/vendor && mkdir -p build/vendor $(VENDOR)
	npm install --prefix build/vendor --silent --no-save --ignore-scripts $(VENDORED) esbuild@0.28.2
	cd build/vendor && echo 'export * from "@nats-io/nats-core";' | node_modules/.bin/esbuild --bundle --minify \
		--format=esm --legal-comments=none --banner:js='// $(VENDORED). See LICENSES.txt.' > $(VENDOR)/nats-core.js
	cd build/vendor/node_modules && for pin in $(VENDORED); do \
		printf '===== %s\n\n' $$pin && cat $${pin%@*}/LICENSE && echo || exit 1; done > $(VENDOR)/LICENSES.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("natter needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed-demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.$(DEMO_EXTRAS)'
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed-demo

.venv/installed-real-model: tests/real_model/requirements.txt .venv/installed-dev
	$(INSTALL) --requirement $<
	@touch $@

.venv/installed-sommelier: tests/real_model/requirements-sommelier.txt .venv/installed-dev
	$(INSTALL) --requirement $<
	@touch $@
