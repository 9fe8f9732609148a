"""Kills, stops and random requests, checked against the simulated driver; threads under ThreadSanitizer."""

import platform
import subprocess

import pytest
from harness.paths import BUILD_DIR
from harness.stress import IS_FULL, SEED, STRESS, figures, under_quota

TSAN_BUILD = BUILD_DIR / "thread-sanitized"  # made by tests/stress/run
PATIENCE = 3000 if IS_FULL else 300


@pytest.fixture
def machine(new_machine):
    return new_machine("--gpus", 4)


def under_tsan(machine, memory, program, *arguments, **env):
    """Reports give offsets for addr2line, since the runtime can hang when it looks for names itself."""
    # Older runtimes cannot cope with the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    before = fixed if subprocess.run([*fixed, "true"], capture_output=True).returncode == 0 else []
    return under_quota(machine, memory, TSAN_BUILD / "tests" / "stress" / program, *arguments,
                       before=before, build=TSAN_BUILD, timeout=PATIENCE,
                       env={"TSAN_OPTIONS": "halt_on_error=1:symbolize=0", **env})


def test_kills_and_stops(machine):
    done = under_quota(machine, "32M", STRESS / "kills", SEED, 10_000 if IS_FULL else 1_000, timeout=PATIENCE)
    # A killed process lets go of the ledger a moment before the driver. If the ledger is removed in between,
    # the next process is right to say so.
    found = figures("kills", done, ("out of memory", "was deleted while in use, and its processes still run"))
    assert 32 - 8 < found["peak_mib"] <= 32, "no request, of up to 8 MiB, came near the limit"
    assert machine.gpu(0)["peak"] == 32 << 20
    assert found["replaced"] and found["removed"] and found["stops"]
    if IS_FULL:
        assert all(found["landed_in"].values()), "the signals missed a kind of work"


def test_random_operations_do_not_drift(machine):
    operations = 1_000_000 if IS_FULL else 100_000
    done = under_quota(machine, "64M", STRESS / "drift", SEED, operations, "forks", timeout=PATIENCE)
    found = figures("drift", done)
    assert found["operations"] >= operations and found["forks"] and found["execs"]
    assert all(succeeded for succeeded, _ in found["succeeded_of"].values())


def test_requests_from_many_threads_do_not_race(machine):
    done = under_tsan(machine, "64M", "drift", SEED, 100_000 if IS_FULL else 10_000, "threads")
    assert figures("requests under TSan", done)["checks"]


@pytest.mark.parametrize("policy", ["cap", "burst"])
def test_launches_from_many_threads_do_not_race(machine, policy):
    done = under_tsan(machine, "4096M", "cuda_threads", SEED, 60 if IS_FULL else 8,
                      GPUQUOTA_COMPUTE="50", GPUQUOTA_COMPUTE_POLICY=policy)
    assert figures(f"launches under TSan, {policy}", done, ())["launches"]
    assert machine.account()["gpu_seconds"] > 0
