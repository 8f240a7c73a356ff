BIN := .venv/bin
UV := $(shell command -v uv || echo .tools/uv/bin/uv)
# One more than the cores of a small machine, since the end-to-end tests spend much of their time waiting.
WORKERS ?= 3
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: setup demo test test-unit test-vllm lint proto lock tools bench-setup bench bench-routing bench-batch bench-estimates bench-tenants bench-ledger soak fuzz

setup: .venv/installed

$(UV):
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

.venv/installed: requirements.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python '>=3.11' .venv
	$(UV) pip install --quiet --python .venv --constraint requirements.lock --editable '.[envoy,nghttp2,tracing]' --group dev
	touch $@

demo: setup
	$(BIN)/extproc demo $(ARGS)

# In the order of their paths, so that the long end-to-end files start first and the short ones fill the end.
test: setup
	@scripts/install-tools || echo "Going on without them: tests whose programs are missing will skip."
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-unit: setup
	$(BIN)/pytest tests/unit -m "not postgres and not slow" $(ARGS)

# Against the vLLM at TEST_VLLM_ADDRESS, or else one that this installs and starts.
test-vllm: setup
	$(if $(TEST_VLLM_ADDRESS),,scripts/install-vllm)
	$(BIN)/pytest tests/vllm --timeout 1200 $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

proto: setup
	scripts/generate-stubs .

lock: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --all-extras \
		--group dev --group bench --group fuzz pyproject.toml --output-file requirements.lock

# The real servers that the tests run against.
tools: setup
	scripts/install-tools

bench-setup: setup
	$(UV) pip install --quiet --python .venv --constraint requirements.lock --group bench

bench: bench-setup
	$(BIN)/python -m bench.overhead $(ARGS)

bench-routing: bench-setup
	$(BIN)/python -m bench.routing $(ARGS)

bench-batch: setup
	$(BIN)/python -m bench.batch $(ARGS)

bench-ledger: setup
	$(BIN)/python -m bench.ledger $(ARGS)

bench-tenants: setup
	$(BIN)/python -m bench.tenants $(ARGS)

bench-estimates: setup
	$(BIN)/python -m bench.estimates $(ARGS)

soak: setup
	$(BIN)/python -m bench.soak $(ARGS)

fuzz: setup
	$(UV) pip install --quiet --python .venv --constraint requirements.lock --group fuzz
	$(BIN)/python -m bench.fuzz $(ARGS)
