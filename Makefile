PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
WINDOWS ?= .venv-windows
BIN := $(VENV)/bin
# A file's tests stay on one worker, so that the datasets they share are prepared once.
# Each worker has one core, on which torch's threads would only wait for each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# Tests and benchmarks start many processes, and each would compile every module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-quick test-integration test-windows lint bench bench-limits bench-augment bench-training bench-in-place bench-sizes bench-pick bench-scale bench-jobs lock

demo: $(VENV)/.runtime
	$(BIN)/patchwell demo

test: test-quick test-integration

# No framework, server or browser is imported here. tests/conftest.py checks that.
test-quick: $(VENV)/.dev
	$(PYTEST) --ignore tests/integration

test-integration: $(VENV)/.dev
	$(PYTEST) tests/integration

# Windows' own Python under Wine. It needs Debian's wine and wine64, and micromamba.
test-windows: $(VENV)/.runtime
	.ci/windows $(WINDOWS) $(BIN)/python $(ARGS)

# The second run of mypy sees Windows' forms of the system calls, which the first passes over.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --follow-imports skip --cache-dir .mypy_cache/win32 pipeline/patchwell/fs/system
	$(BIN)/lint-imports

# Writes the generated pages, and builds the manual into site/.
docs: $(VENV)/.docs
	$(BIN)/python docs/generate.py
	$(BIN)/mkdocs build --strict

bench: $(PEERS)/.peers
	cd benchmarks && $(abspath $(PEERS))/bin/python -m peers $(ARGS)

bench-limits: $(PEERS)/.peers
	cd benchmarks && $(abspath $(PEERS))/bin/python -m peers.limits $(ARGS)

bench-augment: $(PEERS)/.augmenting
	cd benchmarks && $(abspath $(PEERS))/bin/python -m augmenting $(ARGS)

bench-training: $(PEERS)/.augmenting
	cd benchmarks && $(abspath $(PEERS))/bin/python -m augmenting.training $(ARGS)

bench-in-place: $(PEERS)/.peers
	$(PEERS)/bin/python benchmarks/in_place.py $(or $(TMPDIR),/tmp) $(ARGS)

bench-sizes: $(VENV)/.dev
	$(BIN)/python benchmarks/sizes.py $(or $(TMPDIR),/tmp) $(ARGS)

bench-pick: $(PEERS)/.augmenting
	$(PEERS)/bin/python benchmarks/picking.py $(ARGS)

bench-scale: $(VENV)/.runtime
	$(BIN)/python benchmarks/conversion_memory.py
	$(BIN)/python benchmarks/updates.py
	$(BIN)/python benchmarks/stacks.py
	$(BIN)/python benchmarks/tables.py

bench-jobs: $(VENV)/.dev
	$(BIN)/python benchmarks/jobs.py
	$(BIN)/python benchmarks/alike.py
	$(BIN)/python benchmarks/predicting.py
	$(BIN)/python benchmarks/targets.py
	$(BIN)/python benchmarks/cold_start.py

# Resolves afresh, so run it with the oldest Python supported: its pins then suit the newer ones too.
# Local version labels are cut, since they name a build that an index may not have.
lock:
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
	$(PYTHON) -m venv "$$scratch" && "$$scratch/bin/pip" install --quiet --no-compile --editable '.[dev]' && \
	{ echo '# The development environment. Written by `make lock`.'; \
	  "$$scratch/bin/pip" freeze --exclude-editable | sed 's/+.*//'; } > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Patchwell needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Patchwell into $(VENV); this takes a minute or two."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.docs: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[docs]'
	touch $@ $(VENV)/.runtime

# Most of the frameworks' modules are never imported, so compiling them all would be wasted.
# copick asks for zarr 2, which its models of pick lists don't need.
$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Patchwell and its development tools into $(VENV); this takes a few minutes."
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-compile --no-deps copick==1.31.0
	touch $@ $(VENV)/.runtime $(VENV)/.docs

# LitData asks for torchvision, which it doesn't need here and which has to match torch's build.
$(PEERS)/.peers: pyproject.toml constraints.txt benchmarks/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[s3]' --requirement benchmarks/peers/requirements.txt
	$(PEERS)/bin/pip install --quiet --no-compile --no-deps litdata==0.2.76
	touch $@

# batchgeneratorsv2 asks for batchgenerators, which it doesn't need here and which brings an old backport of argparse.
$(PEERS)/.augmenting: benchmarks/augmenting/requirements.txt $(PEERS)/.peers
	$(PEERS)/bin/pip install --quiet --no-compile --constraint constraints.txt --requirement $<
	$(PEERS)/bin/pip install --quiet --no-compile --no-deps batchgeneratorsv2==0.3.6
	touch $@
