# A thin front for CMake. README.md and docs/testing.md say what each target is for.
BUILD ?= build
CMAKE_FLAGS ?=
JOBS ?= $(shell nproc)
export BUILD_DIR = $(abspath $(BUILD))

# Debian's own Python, which is the one that sees Debian's pytest. The GPU targets need the one with PyTorch.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3) python3)
GPU_PYTHON ?= python3

CONFIGURE = cmake -S . -B $(BUILD) --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF $(CMAKE_FLAGS)
COMPILE = cmake --build $(BUILD) -j $(JOBS) -- --no-print-directory

.PHONY: all tests demo test test-gpu bench lint clean

all:
	@scripts/need build
	@$(CONFIGURE)
	@$(COMPILE)

tests:
	@scripts/need build test $(notdir $(wildcard scripts/packages/test-*))
	@$(CONFIGURE) -DGPUQUOTA_TESTS=ON
	@$(COMPILE)

demo: all
	@demo/run

test: tests
	ctest --test-dir $(BUILD) --output-on-failure -j $(JOBS)
	$(PYTHON) -m pytest -q -ra tests/model tests/system $(PYTEST_FLAGS)

test-gpu: tests
	$(if $(shell $(GPU_PYTHON) -c 'import pytest' 2>&1),$(PYTHON),$(GPU_PYTHON)) -m pytest -q -ra tests/gpu $(PYTEST_FLAGS)

bench: all
	$(GPU_PYTHON) bench/overhead.py $(if $(PRELOAD),--preload $(PRELOAD))
	$(GPU_PYTHON) bench/share.py

lint: tests
	@scripts/need lint
	@scripts/lint

clean:
	rm -rf $(BUILD)
