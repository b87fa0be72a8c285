# Each target creates .venv, and installs into it what that target needs. ARGS is passed to the command.
VERSION := $(shell cat .python-version)
# The interpreter is the one on PATH. If that is missing, it is downloaded into .python. PYTHON overrides both.
PYTHON ?= $(shell python$(VERSION) -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null || echo .python/bin/python)
DOWNLOADED_PYTHON := $(filter .python/%,$(PYTHON))
BIN := .venv/bin
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo .venv/has-gpu)

.PHONY: serve test test-quick lint check-console loadtest benchmark qualify
.PRECIOUS: .venv/has-%

serve: .venv/has-base $(GPU)
	$(BIN)/crowncount serve $(ARGS)

test: .venv/has-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-quick: .venv/has-dev
	$(BIN)/pytest tests/survey tests/engines/test_batcher.py -k "not 50000" $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The console's JavaScript. This is the only target that needs Node.js.
check-console: .venv/has-base node_modules/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" npm run --silent types
	npm run --silent lint
	npm test --silent

node_modules/ready: package.json
	npm install --silent
	@touch $@

loadtest: .venv/has-loadtest $(GPU)
	$(BIN)/python -m loadtest.run $(ARGS)

benchmark: .venv/has-benchmark .venv-peers/ready $(GPU)
	$(BIN)/python -m loadtest.benchmark $(ARGS)

qualify: .venv/has-benchmark .venv-peers/ready $(GPU)
	$(BIN)/python -m loadtest.qualify $(ARGS)

# The peers need a different build of OpenCV, so they have a separate environment.
.venv-peers/ready: loadtest/peers/requirements.txt .python-version | $(DOWNLOADED_PYTHON)
	$(PYTHON) -m venv --clear .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	@touch $@

.python/bin/python:
ifneq ($(shell command -v micromamba),)
	micromamba create --yes --quiet --prefix "$(CURDIR)/.python" --channel conda-forge python=$(VERSION)
else
	python3 -m venv --clear .python/installer
	.python/installer/bin/pip install --quiet uv
	.python/installer/bin/uv venv --python $(VERSION) --allow-existing .python
endif

# The file name includes the version, so that a .venv of another Python is replaced.
.venv/python-$(VERSION): | $(DOWNLOADED_PYTHON)
	test -x $(BIN)/python$(VERSION) || $(PYTHON) -m venv --clear .venv
	@touch $@

.venv/has-base: pyproject.toml .venv/python-$(VERSION)
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/has-%: pyproject.toml .venv/python-$(VERSION)
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
