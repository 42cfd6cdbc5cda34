# Needs Python 3.11 or newer and make. Everything is installed into .venv. ARGS goes to the demo or to pytest.

PYTHON ?= python3
WORKERS ?= 4
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt
SLOW_TESTS := tests/real_model tests/bench tests/deploy tests/mcp/official tests/frontends

# Tests start many processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# The chat page needs the gateway, and a PDF needs files. Without a nats-server of its own, a machine with Docker runs the official image.
COMMA := ,
DEMO_EXTRAS = gateway files $(if $(NATS_SERVER)$(shell command -v nats-server),,$(if $(shell command -v docker),docker))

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

# Measures natter beside its peers, which it installs into the user's cache. Takes over an hour.
bench: install
	$(BIN)/python -m tests.bench $(ARGS)

# Keeps the pins that still fit. ARGS=--upgrade moves them all.
constraints: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		--output-file constraints.txt pyproject.toml $(wildcard tests/real_model/requirements*.txt) $(ARGS)

# Rebuilds the browser libraries and their licences.
WEB_VENDOR := service/natter/gateways/http/web/vendor
WEB_PINS := preact@11.3.0 htm@3.1.1 marked@18.4.4 dompurify@3.5.2 oauth4webapi@3.8.9 eventsource-parser@3.1.2 \
	chart.js@4.6.4 @kurkle/color@0.6.6
NATS_VENDOR := tests/web/vendor
NATS_PINS := @nats-io/nats-core@3.5.0 @nats-io/nkeys@2.1.0 @nats-io/nuid@3.1.0 tweetnacl@1.0.3
BUNDLE := (cd build/vendor && node_modules/.bin/esbuild --bundle --minify --format=esm --legal-comments=none \
	--banner:js='// Built by `make vendor`. LICENSES.txt has the versions and licences.')
licences = for pin in $(1); do printf '===== %s\n\n' $$pin && cat build/vendor/node_modules/$${pin%@*}/LICENSE* && echo || exit 1; done
vendor:
	rm -rf build/vendor && mkdir -p build/vendor $(WEB_VENDOR) $(NATS_VENDOR)
	npm install --prefix build/vendor --silent --no-save --ignore-scripts $(WEB_PINS) $(NATS_PINS) esbuild@0.28.2
	echo 'export * from "preact"; export * from "preact/hooks"; export { default as htm } from "htm";' | $(BUNDLE) > $(WEB_VENDOR)/preact.js
	echo 'export { Marked } from "marked"; export { default as DOMPurify } from "dompurify";' | $(BUNDLE) > $(WEB_VENDOR)/markdown.js
	echo 'export * from "oauth4webapi";' | $(BUNDLE) > $(WEB_VENDOR)/oauth.js
	echo 'export { createParser } from "eventsource-parser";' | $(BUNDLE) > $(WEB_VENDOR)/sse.js
	echo 'import { Chart, BarController, BarElement, CategoryScale, LinearScale, Tooltip } from "chart.js";' \
		'Chart.register(BarController, BarElement, CategoryScale, LinearScale, Tooltip); export { Chart };' | $(BUNDLE) > $(WEB_VENDOR)/chart.js
	echo 'export * from "@nats-io/nats-core";' | $(BUNDLE) > $(NATS_VENDOR)/nats-core.js
	$(call licences,$(WEB_PINS)) > $(WEB_VENDOR)/LICENSES.txt
	$(call licences,$(NATS_PINS)) > $(NATS_VENDOR)/LICENSES.txt

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("natter needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/installed-demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$(subst $() ,$(COMMA),$(strip $(DEMO_EXTRAS)))]'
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
