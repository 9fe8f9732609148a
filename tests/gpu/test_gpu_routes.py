"""By every route to video memory, our count is the driver's and the driver's stays within the quota."""
import re

import pytest
from harness import GIB, MIB
from harness.gpu import (NCCL_SETTINGS, QUOTA, cuda_workload, mib, python_workload, record, same_mib, settled,
                         vulkan_workload)

RUNTIME = "cudaErrorMemoryAllocation"
DRIVER = "CUDA_ERROR_OUT_OF_MEMORY"
TORCH = "OutOfMemoryError|CUDA error: out of memory"
CUDA_ROUTES = {
    "contexts": DRIVER, "driver": DRIVER, "plain": RUNTIME, "one-piece": RUNTIME, "odd-sized": RUNTIME,
    "pitched": RUNTIME, "vmm": DRIVER, "vmm-released": DRIVER, "vmm-woken": DRIVER, "async": RUNTIME,
    "pool": RUNTIME, "graph": RUNTIME, "array": RUNTIME, "mipmap": RUNTIME, "module-globals": DRIVER,
    "stack": RUNTIME, "local-memory": RUNTIME, "device-heap": RUNTIME + "|cudaErrorLaunchOutOfResources",
}
TORCH_ALLOCATORS = {"native": "backend:native", "expandable": "expandable_segments:True",
                    "cudaMallocAsync": "backend:cudaMallocAsync"}


def walk_route(quota, workload, route, expected_error, least_growth=GIB // 2):
    """Asks for 1 GiB, twice the quota, then a little. Checks at the end, so that a failure shows it all."""
    counts = {"start": quota.counts()}
    errors = {}
    for step, size in ("1 GiB", GIB), ("twice the quota", 2 * QUOTA), ("a smaller request", 256 * MIB):
        errors[step] = workload.error_of("take", route, size)
        counts[step] = quota.counts()
        errors[f"release after {step}"] = workload.error_of("release")
    counts["end"] = quota.counts()
    status = quota.status()
    refusal = errors.pop("twice the quota")
    record(route, ours_mib="/".join(mib(ours) for ours, _ in counts.values()),
           driver_mib="/".join(mib(drivers) for _, drivers in counts.values()),
           driver_max_mib=mib(quota.oracle.maximum), our_peak_mib=mib(status["peak_bytes"]),
           refusals=status["refusals"], error=repr(refusal[:80]))

    assert quota.oracle.maximum <= QUOTA
    assert {step: error for step, error in errors.items() if error != "no error"} == {}
    assert re.search(expected_error, refusal), f"twice the quota gave: {refusal}"
    assert {step: (mib(ours), mib(drivers)) for step, (ours, drivers) in counts.items()
            if not same_mib(ours, drivers)} == {}, "our count and the driver's differ"
    assert counts["1 GiB"][1] > 0, "the oracle does not see the workload"
    assert counts["1 GiB"][1] - counts["start"][1] >= least_growth, "the route took too little memory"
    assert quota.oracle.maximum - MIB < status["peak_bytes"] <= QUOTA


@pytest.mark.parametrize("route", CUDA_ROUTES)
def test_cuda(machine, route):
    quota = machine.quota()
    workload = quota.start_cuda()
    walk_route(quota, workload, route, CUDA_ROUTES[route])
    workload.ask("launch")


@pytest.mark.parametrize("route", ["dlopen", "deepbind"])
def test_libcuda_opened_at_run_time(machine, route):
    quota = machine.quota()
    workload = quota.start(python_workload("frameworks.py", route))
    workload.ask("init")
    walk_route(quota, workload, route, DRIVER)
    assert quota.status()["refusals"] > 0
    assert len([line for line in workload.messages() if "out of memory" in line]) == 1


def test_vulkan(machine):
    quota = machine.quota()
    quota.oracle.graphics = True
    workload = quota.start(vulkan_workload(machine.card))
    workload.ask("init")
    walk_route(quota, workload, "vulkan", "VK_ERROR_OUT_OF_DEVICE_MEMORY")


@pytest.mark.lengthy
def test_gpt2_training_step(machine):
    quota = machine.quota()
    workload = quota.start(python_workload("frameworks.py", "gpt2", needs=["torch", "transformers"]))
    workload.ask("init")
    walk_route(quota, workload, "gpt2-training", TORCH)


@pytest.mark.lengthy
def test_jax_preallocates_from_the_quota(machine):
    quota = machine.quota()
    workload = quota.start(python_workload("frameworks.py", "jax", needs=["jax", "jax_plugins"]))
    pool = workload.ask("init")["pool"]
    walk_route(quota, workload, "jax", "RESOURCE_EXHAUSTED", least_growth=0)
    assert pool == pytest.approx(0.75 * QUOTA, rel=0.01)
    assert quota.oracle.maximum > pool


@pytest.mark.lengthy
@pytest.mark.parametrize("allocator", TORCH_ALLOCATORS)
def test_pytorch(machine, allocator):
    quota = machine.quota()
    workload = quota.start(python_workload("frameworks.py", "torch", needs=["torch"]),
                           {"PYTORCH_CUDA_ALLOC_CONF": TORCH_ALLOCATORS[allocator]})
    assert workload.ask("init")["allocator"] == allocator
    walk_route(quota, workload, f"torch-{allocator}", TORCH)
    memory = workload.ask("memory")
    assert (memory["total"], memory["device_total"]) == (QUOTA, QUOTA)


@pytest.mark.lengthy
def test_nccl(machine):
    quota = machine.quota()
    workload = quota.start(python_workload("frameworks.py", "nccl", needs=["torch"]), NCCL_SETTINGS)
    workload.ask("init")
    walk_route(quota, workload, "nccl", TORCH)


@pytest.mark.lengthy
def test_cupy(machine):
    quota = machine.quota()
    workload = quota.start(python_workload("frameworks.py", "cupy", needs=["cupy"]))
    workload.ask("init")
    walk_route(quota, workload, "cupy", "OutOfMemoryError")


def test_sleep_gives_memory_back_and_wake_takes_it_again(machine):
    quota = machine.quota()
    workload = quota.start_cuda()
    workload.ask("take", "vmm", 3 * GIB)
    awake = quota.agreed_count("at first")
    for _ in range(3):
        workload.ask("sleep")
        asleep = quota.agreed_count("asleep")
        assert asleep == awake - 3 * GIB
        workload.ask("wake")
        assert quota.agreed_count("awake") == awake

    workload.ask("sleep")
    workload.ask("take", "driver", 2 * GIB)
    error = workload.error_of("wake")
    quota.agreed_count("after a refused wake")
    record("sleep-and-wake", awake_mib=mib(awake), asleep_mib=mib(asleep),
           driver_max_mib=mib(quota.oracle.maximum), error=repr(error[:80]))
    assert DRIVER in error
    assert quota.oracle.maximum <= QUOTA


def everyone(workloads, *words):
    """Gives all of them a command at the same moment, and returns their errors."""
    for workload in workloads:
        workload.send(*words)
    return [workload.receive(may_fail=True).get("error", "no error") for workload in workloads]


def test_four_processes_race_and_inherit_from_a_killed_one(machine):
    piece = 32 * MIB  # of the route "driver"
    quota = machine.quota()
    racers = [quota.start(cuda_workload()) for _ in range(4)]
    assert everyone(racers, "init") == ["no error"] * 4
    errors = everyone(racers, "take", "driver", QUOTA)
    assert all(DRIVER in error for error in errors), errors
    full = quota.agreed_count("after the race")
    assert QUOTA - piece < full <= QUOTA

    before = quota.oracle.by_process()
    assert len(before) == 4
    victim = max(racers, key=lambda racer: before[racer.pid])
    racers.remove(victim)
    victim.kill()
    # No `status` here: the survivors must find out by themselves that the memory is free.
    assert victim.pid not in settled(quota.oracle.by_process, lambda listed: victim.pid not in listed)
    errors = everyone(racers, "take", "driver", QUOTA)
    refilled = quota.agreed_count("after the kill")
    record("race-of-four", full_mib=mib(full), killed_held_mib=mib(before[victim.pid]),
           refilled_mib=mib(refilled), driver_max_mib=mib(quota.oracle.maximum))
    assert all(DRIVER in error for error in errors), errors
    assert QUOTA - piece < refilled
    assert quota.oracle.maximum <= QUOTA


def test_quota_smaller_than_a_context(machine):
    quota = machine.quota("--memory", "64M")
    workload = quota.start(cuda_workload())
    error = workload.error_of("init")
    ours, drivers = quota.counts()
    record("smaller-than-a-context", ours_mib=mib(ours), driver_mib=mib(drivers),
           driver_max_mib=mib(quota.oracle.maximum), error=repr(error[:80]), said=workload.messages())
    assert DRIVER in error
    assert same_mib(ours, drivers)
    assert quota.oracle.maximum <= 64 * MIB
    refusals = [line for line in workload.messages() if "out of memory" in line]
    assert len(refusals) == 1 and "context" in refusals[0]
