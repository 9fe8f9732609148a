"""Tests on a real GPU. They look only at their own processes, so they can run in parallel (pytest -n 12).

BUILD_DIR         the build folder (default: build)
GPU_TEST_RESULTS  a file to which each test adds a line of figures
GPU_TEST_TIMEOUT  seconds that a workload may take over one command (default: 60)
GPU_TEST_SUSPENDS how often the training is suspended (default: 50)
"""
import itertools
from pathlib import Path

import pytest
from harness.gpu import GpuMachine
from harness.gpu_oracle import Card
from harness.paths import CLI, TESTS


def pytest_configure(config):
    config.addinivalue_line("markers", "lengthy: takes many seconds, mostly to import a framework")
    config.addinivalue_line("markers", "whole_card: fills the card, so it cannot run beside other tests")


def pytest_runtest_setup(item):
    if item.get_closest_marker("whole_card") and hasattr(item.config, "workerinput"):
        pytest.skip("it fills the card; run it without -n")


def pytest_collection_modifyitems(items):
    """Lengthy tests go first, each beside a short one, because xdist deals tests out in pairs."""
    places = [place for place, item in enumerate(items) if TESTS / "gpu" in item.path.resolve().parents]
    lengthy = [items[place] for place in places if items[place].get_closest_marker("lengthy")]
    short = [items[place] for place in places if items[place] not in lengthy]
    ordered = [item for pair in itertools.zip_longest(lengthy, short) for item in pair if item]
    for place, item in zip(places, ordered):
        items[place] = item


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    machine = getattr(item, "funcargs", {}).get("machine")
    if report.failed and isinstance(machine, GpuMachine):
        report.sections.append(("stderr of the workloads", machine.logs()))
        report.sections.append(("status of the quotas", machine.statuses()))


@pytest.fixture(scope="session")
def card():
    nvml = pytest.importorskip("pynvml", reason="the oracle needs the Python package nvidia-ml-py")
    try:
        found = Card(nvml)
    except nvml.NVMLError as error:
        pytest.skip(f"no NVIDIA GPU: {error}")
    assert CLI.exists(), f"{CLI} is not built; run make, or set BUILD_DIR"
    assert "libgpuquota" not in Path("/proc/self/maps").read_text(), "the oracle must run outside any quota"
    return found


@pytest.fixture
def machine(card, tmp_path):
    started = GpuMachine(card, tmp_path)
    yield started
    started.close()
