MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?
export PROMPT
# Of the reinforcement-learning notebook, whose saved outputs are those of a full run.
RL_STEPS ?= 2

BIN := .venv/bin
OLDEST := .venv/oldest
NEWEST := .venv/newest
WITHOUT_FLAX := $(wildcard $(foreach name,backends compiled emulated fp8 scan,tests/attention/*/test_$(name).py))
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PINS := pyproject.toml constraints.txt
ON_LINUX := $(filter Linux,$(shell uname -s))
HAS_DRIVER := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))

.PHONY: run test test-slow test-slow-tenth test-oldest test-oldest-slow test-newest test-wheel notebooks lint

run: .venv/.core $(if $(HAS_DRIVER),.venv/.cuda)
	$(BIN)/jax-runner generate --model "$(MODEL)" --chat -- "$$PROMPT"

# The CUDA plugin compiles for GPUs even where there is none.
test: .venv/.dev $(if $(ON_LINUX),.venv/.cuda)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

test-slow:
	$(MAKE) test ARGS="-m slow $(ARGS)"

# The commit's hash chooses the tenth, so that CI comes to run every slow case. A copy without history takes the first.
test-slow-tenth:
	$(MAKE) test-slow ARGS="--verbose --tenth-for $$(git rev-parse HEAD || echo 0) $(ARGS)"

# With every dependency at its lower bound. Mosaic and XLA differ between versions both ways, so it compiles programs too.
test-oldest: .venv/.oldest
	$(OLDEST)/bin/python -m pytest --numprocesses 2 --dist worksteal -m 'oldest and not slow' $(ARGS)

test-oldest-slow:
	$(MAKE) test-oldest ARGS="-m 'oldest and slow' $(ARGS)"

# No flax imports beside the newest JAX yet, so this runs the kernels of attention/, which need none.
test-newest: .venv/.newest
	JAX_PLATFORMS=cpu $(NEWEST)/bin/python -m pytest --numprocesses 2 --dist worksteal -m 'oldest and not slow' \
		$(WITHOUT_FLAX) $(ARGS)

# As a user installs it: with no constraints, so that a new release of a dependency that breaks it shows here.
test-wheel:
	scripts/test-wheel

# To save the outputs: make notebooks RL_STEPS=30 ARGS="--inplace --timeout 3600"
notebooks: .venv/.notebooks $(if $(HAS_DRIVER),.venv/.cuda)
	RL_STEPS=$(RL_STEPS) PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/jupyter execute --timeout 600 $(ARGS) notebooks/*.ipynb

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	python="$$(scripts/find-python)" && "$$python" -m venv --clear .venv

.venv/.core: $(PINS) | $(BIN)/python
	@echo "Installing jax-runner into .venv"
	$(INSTALL) .
	@touch $@

.venv/.dev: .venv/.core
	@echo "Installing the development tools"
	$(INSTALL) ".[dev,server]"
	@touch $@

.venv/.notebooks: .venv/.core
	@echo "Installing Jupyter and what the notebooks use"
	$(INSTALL) ".[notebooks,server]"
	@touch $@

.venv/.cuda: .venv/.core
	@echo "Installing JAX's CUDA plugin (about 5 GB)"
	$(INSTALL) ".[cuda12]"
	@touch $@

# It shares only CUDA with .venv. Seeing the rest would mix in packages and plugins that the old versions can't have.
.venv/.oldest: constraints-oldest.txt .venv/.cuda
	@echo "Installing the oldest supported dependencies into $(OLDEST)"
	$(BIN)/python -m venv --clear $(OLDEST)
	awk -F == 'NR == FNR { old[$$1]; next } !($$1 in old)' constraints-oldest.txt constraints.txt > $(OLDEST)/others.txt
	$(OLDEST)/bin/python -m pip install --quiet --constraint $(OLDEST)/others.txt \
		--requirement constraints-oldest.txt hypothesis jsonschema pytest pytest-xdist
	ln -s "$$($(BIN)/python -c '$(SITE_PACKAGES)')/nvidia" "$$($(OLDEST)/bin/python -c '$(SITE_PACKAGES)')"
	@touch $@

.venv/.newest: constraints-newest.txt constraints.txt | $(BIN)/python
	@echo "Installing the newest JAX into $(NEWEST)"
	$(BIN)/python -m venv --clear $(NEWEST)
	grep -v '^jax' constraints.txt > $(NEWEST)/others.txt
	$(NEWEST)/bin/python -m pip install --quiet --constraint $(NEWEST)/others.txt --requirement constraints-newest.txt \
		einops huggingface_hub hypothesis pytest pytest-xdist safetensors tokenizers
	@touch $@
