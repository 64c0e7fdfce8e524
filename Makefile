PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
VLLM_CPU ?= .vllm-cpu
BIN := .venv/bin

# The driver's CUDA version picks the extra. Without a GPU there is none.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA [A-Z ]*Version: *\([0-9]*\).*/\1/p')
EXTRAS := dev$(if $(CUDA),$(if $(filter 12,$(CUDA)),$(shell echo ,cu12),$(shell echo ,cu13)))

.PHONY: venv run test test-cards test-cards-quick test-containers test-install test-sglang test-systemd test-vllm lint

venv: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
ifeq ($(CUDA),12) # pip's own torch is built for CUDA 13, and uv knows where the others are.
	$(BIN)/pip install --constraint constraints.txt uv
	$(BIN)/uv pip install --python $(BIN)/python --constraint constraints.txt --torch-backend auto torch
endif
	$(BIN)/pip install --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

# The tests use only these libraries' Python files, so the wheels of one platform serve on all.
.venv/format-libraries: tests/format-libraries.txt | venv
	rm -rf $@
	$(BIN)/pip install --no-deps --python-version 3.11 --platform manylinux2014_x86_64 --target $@ --requirement $<

run: venv
	$(BIN)/inferd serve $(MODEL) $(ARGS)

# The tests start hundreds of processes, which should not each compile the sources.
test: venv .venv/format-libraries
	$(BIN)/python -m compileall -q kvd inferd shm kernels
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# Compiles every kernel for each card, without a GPU, and checks that it fits. This takes half an hour.
test-cards: venv
	for card in 80 86 89 90 100 120 121; do $(BIN)/python -m tests.cards.compile_for $$card $(ARGS) || exit 1; done

# The large 4-bit tiles, which barely fit a B200's tensor memory, and the 8-bit ones, which race on Hopper unless they wait.
# And the Gluon kernel, which Triton's interpreter cannot run.
test-cards-quick: venv
	$(BIN)/python -m tests.cards.compile_for 100 122b-gptq --only 'int4.*rows=(64|128)'
	$(BIN)/python -m tests.cards.compile_for 90 tests/cards/w8a16.json --only 'int8.*rows=128'
	$(BIN)/python -m tests.cards.compile_for 90 27b-groups-of-128 --only few_rows_int4

# Each way to install, with the real pip and package index.
test-install: venv
	$(BIN)/pytest tests/external/install $(ARGS)

# Against a real vLLM, built for the CPU with g++ unless VLLM_CPU holds such a build already.
test-vllm: venv $(VLLM_CPU)/env
	VLLM_CPU=$(VLLM_CPU) $(BIN)/pytest tests/external/vllm $(ARGS)

$(VLLM_CPU)/env:
	PYTHON=$(PYTHON) tests/external/vllm/build $(VLLM_CPU)

# Against SGLang's own server on the CPU. It compiles one small extension, with g++ and OpenSSL's headers.
test-sglang: venv .venv/sglang
	$(BIN)/pytest tests/external/sglang $(ARGS)

.venv/sglang: tests/external/sglang/requirements.txt | venv
	rm -rf $@
	$(BIN)/pip install --no-deps --no-compile --target $@ --requirement $<

# These two need root, and take a few minutes each.
test-containers: venv
	$(BIN)/pytest tests/deployment/containers.py $(ARGS)

test-systemd:
	tests/deployment/systemd.sh

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
