# A thin front for CMake. README.md and docs/testing.md say what each target is for.
BUILD ?= build
CMAKE_FLAGS ?=
JOBS ?= $(shell nproc)
# Most tests wait for other processes, so several share a core.
TEST_PROCESSES ?= 6
TEST_FOLDERS ?= tests/system tests/sim
PREFIX ?= /usr/local
PROCESSOR ?= $(shell uname -m)
SYSROOTS ?= $(BUILD_DIR)/sysroots
export BUILD_DIR = $(abspath $(BUILD))

# Debian's own Python, which is the one that sees Debian's pytest. The GPU targets need the one with PyTorch.
PYTHON ?= $(firstword $(wildcard /usr/bin/python3) python3)
GPU_PYTHON ?= python3
export CMAKE_FLAGS JOBS PYTHON SYSROOTS

CONFIGURE = cmake -S . -B $(BUILD) --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF $(CMAKE_FLAGS)
COMPILE = cmake --build $(BUILD) -j $(JOBS) -- --no-print-directory

.PHONY: all tests demo test test-sanitized test-gpu test-slurm test-kubernetes test-portable test-package test-wheel test-browser stress fuzz bench lint install package clean

all:
	@scripts/need build
	@$(CONFIGURE)
	@$(COMPILE)

tests:
	@scripts/need build test $(notdir $(wildcard scripts/packages/test-*))
	@$(CONFIGURE) -DGPUQUOTA_TESTS=ON
	@$(COMPILE)
	@scripts/build-release $(or $(PLAIN_BUILD_DIR),$(BUILD_DIR))/released

demo: all
	@demo/run

test: tests
	ctest --test-dir $(BUILD) --output-on-failure -j $(JOBS)
	$(PYTHON) -m pytest -q -ra -n $(TEST_PROCESSES) --dist loadgroup $(TEST_FOLDERS) $(PYTEST_FLAGS)

# The simulator is never sanitized, so its own tests would only repeat. Logins need the plain build.
test-sanitized: tests
	@$(MAKE) --no-print-directory test BUILD=$(BUILD)-sanitized PLAIN_BUILD_DIR=$(BUILD_DIR) TEST_FOLDERS=tests/system \
		CMAKE_FLAGS='$(CMAKE_FLAGS) -DGPUQUOTA_SANITIZE=address,undefined'

test-gpu: tests
	$(if $(shell $(GPU_PYTHON) -c 'import pytest' 2>&1),$(PYTHON),$(GPU_PYTHON)) -m pytest -q -ra tests/gpu $(PYTEST_FLAGS)

test-slurm: tests
	@scripts/need slurm
	$(PYTHON) -m pytest -q -ra tests/deploy/test_slurm.py $(PYTEST_FLAGS)

test-kubernetes: tests
	@scripts/need kubernetes
	@scripts/kubernetes-tools
	$(PYTHON) -m pytest -q -ra tests/deploy/test_kubernetes.py $(PYTEST_FLAGS)

test-portable: tests
	@scripts/need portable
	@scripts/portable x86_64 test
	@scripts/portable aarch64 test
	$(PYTHON) -m pytest -q -ra tests/deploy/test_portable.py $(PYTEST_FLAGS)

test-package: tests package
	$(PYTHON) -m pytest -q -ra tests/deploy/test_package.py $(PYTEST_FLAGS)

test-wheel: tests
	@scripts/need wheel lint
	$(PYTHON) -m pytest -q -ra tests/deploy/test_wheel.py $(PYTEST_FLAGS)

test-browser: tests
	@scripts/need browser
	$(PYTHON) -m pytest -q -ra tests/browser $(PYTEST_FLAGS)

stress: tests
	tests/stress/run $(or $(SEED),1) full

fuzz:
	@scripts/need build test fuzz
	tests/fuzz/run 60

bench: all
	@missed=0; for bench in "overhead.py $(if $(PRELOAD),--preload $(PRELOAD))" reserve.py share.py priority.py scale.py metrics.py queue_latency.py suspend.py; do \
		$(GPU_PYTHON) bench/$$bench || missed=1; done; exit $$missed

lint: tests
	@scripts/need lint
	@scripts/lint

install: all
	@scripts/need install
	@manual=$$(mktemp -d) && trap 'rm -rf "$$manual"' EXIT && \
		$(PYTHON) scripts/manual.py $(BUILD)/gpuquota "$$manual" && \
		scripts/stage $(BUILD) "$$manual" "$(DESTDIR)$(PREFIX)"

package:
	@scripts/need build install wheel
	@scripts/package $(PROCESSOR)

clean:
	rm -rf $(BUILD)
