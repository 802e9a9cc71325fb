PYTHON ?= python3
BIN := .venv/bin
# pip would compile every file, on one core. These are most of them, and no start of a server waits for them.
UNUSED := /(tests?|testing/_internal|hypothesis|mpmath|mypyc?|networkx|openai|pip|selenium|setuptools|sympy|lexers)/
UNUSED := $(UNUSED)|/(agents|anthropic|joblib|mcp|narwhals|scipy|sentence_transformers|sklearn)/
UNUSED := $(UNUSED)|/torch/(_dynamo|_inductor|onnx)/|/client/(api|models)/[a-z]|/models/.*/(modeling|modular|image|video)_

.PHONY: install run test test-long pytest lint chaos bench gpu-kit e2e e2e-long chart generate lock

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@# The pip that comes with Python 3.11 takes three times as long to resolve these.
	$(BIN)/pip install --quiet --no-compile 'pip>=26'
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[engine,dev]'
	-$(BIN)/python -m compileall -qq -j0 -x '$(UNUSED)' .venv/lib
	touch $@

run: install
	@exec $(BIN)/hotseat up -f examples/two-models.yaml --device cpu:900Mi

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Side by side, since mypy uses one core.
test: install
	$(MAKE) --jobs=2 --no-print-directory lint pytest

pytest: install
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder -m 'not long'

test-long: install
	$(BIN)/pytest -m long

chaos: install
	$(BIN)/python -m tests.chaos

bench: install
	for name in restart_pause wake turns idle host_work gateway_delay large_requests growth decision shapes adapters quantized embeddings rag batch light_key affinity many_starts; do $(BIN)/python -m benchmarks.$$name || exit; done

# PROCESSOR=x86_64 or aarch64 builds it for another kind of machine than this one.
gpu-kit: install
	$(BIN)/python -m gpu_kit.build $(if $(PROCESSOR),--processor=$(PROCESSOR))

e2e: install
	e2e/run.sh

e2e-long: install
	e2e/run.sh -m long

# Needs helm. The second run has every optional part.
chart:
	helm lint --strict --kube-version 1.30.0 charts/hotseat
	helm lint --strict --kube-version 1.30.0 charts/hotseat --set gateway.apiKeySecret=keys,gpu.injection=cdi \
		--set 'watchNamespaces={team-a},networkPolicies.enabled=true,modelCache.enabled=true' \
		--set monitoring.podMonitors=true,monitoring.alerts=true,monitoring.dashboard=true
	helm package --destination dist charts/hotseat

generate: install
	$(BIN)/python -m hotseat_operator.api.codegen.crds .
	$(BIN)/python -m hotseat_operator.api.codegen.reference .

# Needs uv. The lock is a constraints file, so that it holds for torch's CPU and CUDA builds alike.
lock:
	echo torch==2.13.0 | uv pip compile --quiet --all-extras --no-header --no-annotate --python-version 3.11 \
		--python-platform x86_64-manylinux_2_28 --constraint - --output-file constraints.txt pyproject.toml
