# A front for CMake.
#
#   make        the libraries, scalemm-bench and the Python binding, in build/
#   make run    a checked, timed FP8 GEMM, on the GPU if there is one; it builds only what this machine can run
#   make test   the C and Python tests
#   make test-engines  the tests in real releases of vLLM and SGLang, which it installs; ENGINE_TESTS=all runs every case
#   make lint   formatting, static analysis and types; `make format` rewrites the formatting
#
# CMAKE_ARGS and PYTEST_ARGS are passed on, as in `make test CMAKE_ARGS=-DSCALEMM_CUDA=OFF PYTEST_ARGS="-k nvfp4"`.

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
PYTEST_ARGS ?= --numprocesses auto --maxprocesses 8

BIN := $(abspath $(VENV))/bin
# uv installs PyTorch in a fraction of pip's time. Like pip, it is to trust the system's certificates.
INSTALL := $(BIN)/uv pip install --native-tls --quiet --python $(BIN)/python
C_FILES = $(shell git ls-files '*.c' '*.h' '*.cu' '*.cuh')

# The system's CMake and Ninja are used if they will do; otherwise both come from the virtual environment.
CMAKE_VERSION := $(word 3,$(shell command -v ninja >/dev/null && cmake --version 2>/dev/null))
ifneq ($(firstword $(shell printf '%s\n' 3.25 $(or $(CMAKE_VERSION),0) | sort -V)),3.25)
TOOLS := $(VENV)/tools.installed
TOOL_PATH := PATH="$(BIN):$$PATH"
endif
CONFIGURE := $(TOOL_PATH) cmake -S . -G Ninja -DPython_EXECUTABLE=$(BIN)/python

# Unless all is built already, `make run` compiles for this machine alone, in a folder whose settings `make` never sees.
CARD := $(firstword $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -x '[0-9.]*' | tr -d .))
ifneq ($(wildcard $(BUILD)/scalemm-bench),)
RUN_BUILD := $(BUILD)
else ifeq ($(CARD),)
RUN_BUILD := $(BUILD)/cpu
RUN_ARGS := -DSCALEMM_CUDA=OFF
else
RUN_BUILD := $(BUILD)/sm_$(CARD)
RUN_ARGS := -DSCALEMM_PORTABLE_ARCHS=$(CARD) $(if $(filter 90,$(CARD)),,-DSCALEMM_KERNELS='^(device|convert|portable|stream)/')
endif

.PHONY: all run test test-engines lint format clean

all: $(TOOLS) $(VENV)/build.installed
	$(CONFIGURE) -B $(BUILD) $(CMAKE_ARGS)
	$(TOOL_PATH) cmake --build $(BUILD)

run: $(TOOLS)
	$(CONFIGURE) -B $(RUN_BUILD) $(RUN_ARGS) $(CMAKE_ARGS)
	$(TOOL_PATH) cmake --build $(RUN_BUILD) --target scalemm-bench
	$(RUN_BUILD)/scalemm-bench --routine gemm_fp8_nt_groupwise --m 256 --n 4096 --k 4096 --refcheck

test: all $(VENV)/test.installed
	$(TOOL_PATH) ctest --test-dir $(BUILD) --output-on-failure
	SCALEMM_LIBRARY_DIR=$(abspath $(BUILD)) $(BIN)/python -m pytest $(PYTEST_ARGS)

# Each engine pins its own PyTorch, and so has its own environment. Two run at a time, the slowest first.
ENGINES := vllm-oldest vllm-latest sglang
test-engines: all $(BIN)/uv
	$(MAKE) --jobs 2 --output-sync --no-print-directory $(ENGINES:%=test-%)

.PHONY: $(ENGINES:%=test-%)
$(ENGINES:%=test-%): test-%: $(VENV)/%/installed
	SCALEMM_LIBRARY_DIR=$(abspath $(BUILD)) tests/engines/run $(abspath $(<D))/bin/python tests/engines

$(VENV)/vllm-oldest/installed $(VENV)/vllm-latest/installed: requirements/vllm-common.txt
$(ENGINES:%=$(VENV)/%/installed): $(VENV)/%/installed: requirements/%.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --native-tls --quiet --python $(@D)/bin/python --no-deps --requirement $<
	@touch $@

lint: all $(VENV)/test.installed
	clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	.ci/tidy $(BUILD)

format: $(VENV)/test.installed
	clang-format -i $(C_FILES)
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

clean:
	rm -rf $(BUILD)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements/installer.txt

$(VENV)/%.installed: requirements/%.txt | $(BIN)/uv
	@echo "Installing $< into $(VENV)"
	@$(INSTALL) --requirement $<
	@touch $@
