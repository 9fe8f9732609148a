"""Drivers with a cgroup limit of their own, and GPUs with no memory of their own."""

import os

import pytest
from harness import GIB, MIB, cuda, rm
from harness.process import output

CAP = 3000 * MIB
MACHINE_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
TOTALS = "cuda.total_memory(), cuda.memory_info()[1]"


def started(job):
    job("cuda.start()")
    return job


def test_driver_615_gives_no_warning_and_shows_a_raised_limit(new_machine):
    machine = new_machine("--driver", "615")
    job = started(machine.job("2G"))
    output(machine.cli("set", "q", "--memory", "8G"))
    assert job(TOTALS) == (8 * GIB, 8 * GIB) and job.stderr() == []


@pytest.mark.parametrize("memory, total", [(["8G"], CAP), (["2G"], 2 * GIB), ([], CAP)])
def test_the_total_is_the_lower_of_the_quota_and_the_cgroup_limit(new_machine, memory, total):
    job = started(new_machine("--driver", "615", "--cgroup-limit", "3000M").job(*memory))
    assert job(TOTALS) == (total, total)


@pytest.mark.parametrize("first", ["2G", "8G"])
def test_a_changed_limit_shows_up_to_the_cgroup_limit(new_machine, first):
    machine = new_machine("--driver", "615", "--cgroup-limit", "3000M")
    job = started(machine.job(first))
    for size in 1024, 2500:
        output(machine.cli("set", "q", "--memory", f"{size}M"))
        assert job(TOTALS) == (size * MIB, size * MIB)
    output(machine.cli("set", "q", "--memory", "12G"))
    assert all(job("cuda.memory_info()[0]") <= total <= CAP for total in job(TOTALS))


@pytest.mark.parametrize("options", [[], ["--unified"], ["--driver", "615", "--cgroup-limit", "3000M"]])
def test_a_quota_that_only_measures_changes_no_answer(new_machine, options):
    machine = new_machine(*options)
    workers = started(machine.job()), started(machine.worker())
    measured, bare = (worker("cuda.total_memory(), cuda.memory_info()") for worker in workers)
    assert measured == bare


def test_a_unified_gpu_is_limited_and_shows_the_quota(new_machine):
    machine = new_machine("--unified")
    job, neighbour = started(machine.job("1G")), started(machine.worker())
    context = machine.count()
    job("held = cuda.alloc(256 * MIB)")
    used = context + 256 * MIB
    assert job("cuda.code_of(cuda.alloc, 256 * MIB)") == cuda.OUT_OF_MEMORY
    assert machine.count() == machine.figures()[job("os.getpid()")] == used
    assert job("cuda.total_memory(), cuda.memory_info()") == (GIB, (GIB - used, GIB))
    assert job("nvml.processes()") == [row for row in neighbour("nvml.processes()") if used in row]
    assert len(job("nvml.processes()")) == 1
    job("cuda.free(held)")
    assert machine.count() == context and not any("warning" in line for line in job.stderr())


def test_a_percentage_of_a_unified_gpu_is_of_the_machines_memory(new_machine):
    machine = new_machine("--unified")
    job = started(machine.job("50%"))
    assert job("cuda.total_memory()") == pytest.approx(MACHINE_BYTES / 2, abs=2 * MIB)
    assert job("cuda.code_of(cuda.alloc_managed, 64 * MIB)") == 0
    assert job(f"cuda.code_of(cuda.alloc_managed, {MACHINE_BYTES // 2})") == cuda.OUT_OF_MEMORY


@pytest.mark.parametrize("take", ["c.allocate({}, class_id=0x3E)", "c.allocate({}, 'heap', attr=1 << 25)",
                                  "c.alloc_memory(0x3E, {})"])
@pytest.mark.parametrize("is_unified", [False, True])
def test_system_memory_counts_only_on_a_unified_gpu(new_machine, take, is_unified):
    machine = new_machine(*["--unified"] * is_unified)
    job = machine.job("64M")
    job("c = rm.Client(); c.register()")
    statuses = [job(f"rm.status_of(lambda: {take.format(40 * MIB)})") for _ in range(2)]
    assert statuses == [0, rm.NO_MEMORY if is_unified else 0]
    assert machine.agreed() == 40 * MIB * is_unified


def test_memory_imported_on_a_unified_gpu_is_counted(new_machine):
    machine = new_machine("--unified")
    job, outsider = started(machine.job("1G")), started(machine.worker())
    context = machine.count()
    job(f"cuda.ipc_open({outsider('cuda.ipc_export(cuda.alloc(64 * MIB))')})")
    assert machine.count() == context + 64 * MIB


def test_the_simulator_can_refuse_tags_as_gvisor_does(new_machine):
    worker = new_machine("--no-tags").worker()
    worker("c = rm.Client(); handle, _ = c.allocate(MIB)")
    for call in "c.set_tag, handle, 1", "c.get_tag, handle", "c.heap_info":
        assert worker(f"rm.status_of({call})") != 0


def test_a_unified_gpu_is_as_free_as_the_machines_memory(new_machine):
    for device in new_machine("--unified").json("devices")["devices"]:
        assert 0 < device["free_bytes"] < MACHINE_BYTES


def test_without_tags_each_holder_of_shared_memory_is_charged_and_warned(new_machine):
    machine = new_machine("--no-tags")
    exporter, importer = jobs = [machine.job("4G") for _ in range(2)]
    importer("cuda.start()")
    handle = exporter("cuda.start(); cuda.ipc_export(cuda.alloc(GIB))")
    before = machine.count()
    importer(f"cuda.ipc_open({handle})")
    assert machine.count() == before + GIB
    for job in jobs:
        [line] = job.stderr()
        assert "gVisor" in line and "Each holder now pays" in line
