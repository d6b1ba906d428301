VENV := .venv
# The extra "cuda" is installed where there is an NVIDIA driver.
CUDA := $(shell python3 -c "import ctypes; ctypes.CDLL('libcuda.so.1'); print(',cuda')" 2>/dev/null)
# For the targets that install nothing: the virtual environment if there is one.
PYTHON ?= $(firstword $(wildcard $(VENV)/bin/python) python3)

.PHONY: demo test lint test-gpu test-slow test-sanitizer bench

demo: $(VENV)/.models
	$(VENV)/bin/legato transcribe examples/sample.flac --model openai/whisper-tiny

test: $(VENV)/.dev
	$(VENV)/bin/pytest -q -n auto --dist worksteal

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

test-gpu:
	LEGATO_REQUIRE_GPU=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 12 --dist worksteal

test-slow:
	$(PYTHON) -m pytest -q -m slow

# API errors are left out because cuda-bindings asks the driver for functions that it may lack.
SANITIZE := LEGATO_REQUIRE_GPU=1 compute-sanitizer --error-exitcode 1 --report-api-errors no
SANITIZED := -m pytest -q -m gpu tests/compiler tests/ops/test_samples.py \
	$(patsubst %,tests/backends/cuda/test_%.py,attention attention_options attention_persistent \
		conv_kernels convolution gated_delta gemm grouped lstm_gru quantized_matmul scan_sort \
		scatter state_space alignment factorizations iir jacobi)

# racecheck is too slow for the 65552 heads of one test, and the 20,000 tokens of another.
test-sanitizer:
	$(SANITIZE) --tool memcheck $(PYTHON) $(SANITIZED)
	$(SANITIZE) --tool racecheck $(PYTHON) $(SANITIZED) --host-control -k "not more_heads and not long_memory"

bench:
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks

$(VENV)/bin/pip:
	python3 -m venv $(VENV)

$(VENV)/.models $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet $(PIP_OPTIONS) --editable ".[$*$(CUDA)]"
	touch $@
