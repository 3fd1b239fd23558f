# Needs only Python 3.11 or 3.12, pip and make. Everything is installed into .venv.
PYTHON ?= $(shell for p in python3 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' 2>/dev/null \
	&& echo $$p && break; done)
BIN := .venv/bin
PINS := $(shell nvidia-smi -L >/dev/null 2>&1 && echo gpu || echo base)
# uv leaves bytecode out by default, which would slow the start of every process.
BYTECODE ?= --compile-bytecode
INSTALL := $(BIN)/uv pip install --quiet $(BYTECODE) --python $(BIN)/python
EXPORT := $(BIN)/uv export --quiet --frozen --no-hashes --no-header --no-annotate --no-emit-project
# Three workers fill two cores, since many tests wait for other processes.
# Hundreds of processes import Flash, and without bytecode each would compile it again.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 3 --dist loadfile \
	--no-loadscope-reorder
SEED ?= 0
VLLM := $(if $(filter Linux,$(shell uname)),.venv/vllm/.installed)
# What vLLM imports as far as Flash uses it, beyond requirements/dev.txt.
VLLM_NEEDS := apache-tvm-ffi cbor2 einops llguidance \
	model-hosting-container-standards msgspec openai-harmony partial-json-parser prometheus-client \
	prometheus-fastapi-instrumentator py-cpuinfo pybase64 pyzmq torchvision uvloop watchfiles xgrammar
LIBRARIES := $(foreach name,agents openenv verifiers,.venv/$(name)/.installed)

.PHONY: install quickstart test-install test gpu-test lint docs pins

install: .venv/.$(PINS)

quickstart: install
	test -d quickstart || $(BIN)/flash init quickstart
	$(BIN)/flash train grpo quickstart/flash.yaml train.seed=$(SEED)

test-install: install .venv/.dev .venv/startup .venv/sky .venv/trl/.installed $(VLLM) $(LIBRARIES)

test: test-install
	$(PYTEST) $(if $(SLOW_UNTIL),--slow-until $(SLOW_UNTIL))

gpu-test: install .venv/.dev
	$(BIN)/pytest -s tests/gpu --confcutdir=tests/gpu --gsm8k=$(GSM8K)

lint: install .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m flash.config.reference > docs/config.md
	$(BIN)/flash schema > docs/config.schema.json

pins: $(BIN)/uv
	$(BIN)/uv lock --quiet
	$(EXPORT) --no-dev -o requirements/base.txt
	$(EXPORT) --no-dev --extra gpu --extra storage -o requirements/gpu.txt
	$(EXPORT) -o requirements/dev.txt

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Flash needs Python 3.11 or 3.12: make PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

# tests/startup.py says what this is for.
.venv/startup: | $(BIN)/uv
	cd .venv/lib/python*/site-packages && ln -sf ../../../../tests/startup.py tests_startup.py && \
	echo 'import os; "TESTS_CACHE_DIR" in os.environ and __import__("tests_startup")' >tests_startup.pth
	touch $@

# For one test. SkyPilot's pins differ from Flash's, so it is kept apart.
.venv/sky: | $(BIN)/uv
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@/bin/python skypilot==0.14.1

# For tests/published_templates.py, which reads only the wheel's chat templates.
.venv/trl/.installed: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --no-deps trl==1.20.0
	touch $@

# For the test of an agent framework. Flash's own environment has the rest of what it imports.
.venv/agents/.installed: | $(BIN)/uv
	$(INSTALL) --target $(@D) --no-deps openai-agents==0.30.0 griffelib==2.5.0 websockets==17.4
	touch $@

# For tests/environments/test_libraries.py. Neither installs beside Flash.
.venv/openenv/.installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python openenv==0.10.0
	touch $@

# Its own small tasksets come only with its source.
.venv/verifiers/.installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python verifiers==0.4.0
	$(BIN)/pip download --quiet --no-deps --no-binary verifiers verifiers==0.4.0 --dest $(@D)
	tar -xzf $(@D)/verifiers-0.4.0.tar.gz -C $(@D)/lib/python*/site-packages --strip-components 4 \
		verifiers-0.4.0/tests/v1/fixtures/echo_v1.py
	touch $@

# For tests/engines/test_vllm.py. It is kept apart, so that other tests see a machine without vLLM.
.venv/vllm/.installed: requirements/gpu.txt Makefile | $(BIN)/uv
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --no-deps -c $< \
		vllm $(VLLM_NEEDS)
	touch $@

.venv/.%: requirements/%.txt pyproject.toml | $(BIN)/uv
	$(INSTALL) -r $<
	$(INSTALL) --no-deps --editable .
	touch $@
