"""Inside a quota every tool shows the quota's memory and processes, and nothing of a neighbour's."""
import contextlib
import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import GIB, MIB
from harness.gpu import cuda_workload, mib, python_workload, record, same_mib, settled, vulkan_workload
from harness.paths import CLI

LIMIT = 3000 * MIB  # no card has this size
UNSHARE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


@pytest.fixture
def quota(machine):
    return machine.quota("--memory", f"{LIMIT // MIB}M")


def inspector_command(machine, child=()):
    if not shutil.which("nvidia-smi"):
        pytest.skip("nvidia-smi is not installed")
    return python_workload("inspector.py", machine.card.uuid, *child)


def start_neighbour(machine):
    neighbour = machine.start(cuda_workload())
    neighbour.ask("init")
    return neighbour


def namespace_prefix():
    if not shutil.which("unshare"):
        pytest.skip("unshare is not installed")
    for command in UNSHARE, [*UNSHARE, "--map-root-user"]:
        tried = subprocess.run([*command, "true"], capture_output=True, text=True)
        if tried.returncode == 0:
            return command
    pytest.skip(f"cannot make a PID namespace: {tried.stderr.strip()}")


def our_pids_by_local_pid(ancestor):
    """For each descendant of a process: its PID in its own namespace, and its PID in ours."""
    children = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            fields = dict(line.split(":", 1) for line in status.read_text(errors="replace").splitlines())
            if "NSpid" not in fields:
                pytest.skip("this kernel does not show PIDs across namespaces")
            children.setdefault(int(fields["PPid"]), []).append([int(pid) for pid in fields["NSpid"].split()])
    found = {}
    parents = [ancestor]
    while parents:
        for pids in children.get(parents.pop(), []):
            found[pids[-1]] = pids[0]
            parents.append(pids[0])
    return found


def assert_lists(sources, expected):
    """Each source lists just the expected processes, once each, with their bytes."""
    assert any(name.startswith("nvml") for name in sources)
    for name, listed in sources.items():
        assert sorted(pid for pid, _ in listed) == sorted(expected), f"{name} in {sources}"
        assert all(same_mib(used, expected[pid]) for pid, used in listed), f"{name}: {listed}, not {expected}"


def test_cuda_nvml_and_nvidia_smi_agree(machine, quota):
    inspector = quota.start(inspector_command(machine))
    idle = inspector.ask("memory")["sources"]
    assert idle == {source: [LIMIT, 0, LIMIT] for source in ("nvml-v1", "nvml-v2", "nvidia-smi")}
    assert quota.oracle.by_process() == {}, "looking made a context"

    inspector.ask("hold", GIB)
    sources = inspector.ask("memory")["sources"]
    drivers = quota.agreed_count("holding 1 GiB")
    record("total/used/free", driver_mib=mib(drivers),
           **{source: "/".join(map(mib, figures)) for source, figures in sources.items()})
    for source, (total, used, free) in sources.items():
        assert total == LIMIT, source
        assert same_mib(used, drivers) and same_mib(free, LIMIT - drivers), source


@pytest.mark.lengthy
def test_pytorch_total(quota):
    workload = quota.start(python_workload("frameworks.py", "torch", needs=["torch"]))
    workload.ask("init")
    memory = workload.ask("memory")
    assert (memory["total"], memory["device_total"]) == (LIMIT, LIMIT)
    assert same_mib(memory["free"], LIMIT - quota.agreed_count("after start"))


def test_vulkan_total_and_graphics_list(machine, quota):
    quota.oracle.graphics = True
    inside = quota.start(vulkan_workload(machine.card))
    neighbour = machine.start(vulkan_workload(machine.card))
    for workload in inside, neighbour:
        workload.ask("init")
        workload.ask("take", "vulkan", 256 * MIB)
    assert inside.ask("memory")["total"] == LIMIT
    assert neighbour.pid in machine.card.processes(graphics=True)
    sources = quota.start(inspector_command(machine)).ask("processes", "Graphics")["sources"]
    assert_lists(sources, {inside.pid: quota.oracle.by_process()[inside.pid]})


def test_devices_command(machine, quota):
    quota.start_cuda()
    used = quota.agreed_count("with one context")
    devices = json.loads(machine.output([*quota.run, str(CLI), "devices", "--json"]))["devices"]
    [device] = [device for device in devices if device["uuid"] == machine.card.uuid]
    assert (device["cuda_ordinal"], device["index"], device["limit_bytes"]) == (0, 0, LIMIT)
    assert device["minor"] == machine.card.nvml.nvmlDeviceGetMinorNumber(machine.card.handle)
    # The driver reserves a little of the card, which NVML's total includes and CUDA's does not.
    assert device["size_bytes"] == pytest.approx(machine.card.memory().total, rel=0.05)
    assert same_mib(device["used_bytes"], used) and same_mib(device["free_bytes"], LIMIT - used)


def test_a_neighbour_moves_none_of_our_figures(machine, quota):
    inspector = quota.start(inspector_command(machine))
    inspector.ask("hold", GIB)
    neighbour = start_neighbour(machine)

    def figures():
        status = quota.status()
        return inspector.ask("memory")["sources"], status["used_bytes"], status["free_bytes"]

    before = figures()
    neighbour.ask("take", "driver", 2 * GIB)
    assert machine.card.processes()[neighbour.pid] > 2 * GIB
    if machine.card.memory().free < LIMIT:
        pytest.skip("the card has less left than the quota")
    assert figures() == before
    neighbour.ask("release")
    assert figures() == before


@pytest.mark.parametrize("where", ["host", "pid-namespace"])
def test_process_lists_beside_a_busy_neighbour(machine, quota, where):
    prefix = namespace_prefix() if where == "pid-namespace" else []
    inspector = machine.start(prefix + quota.run + inspector_command(machine, cuda_workload()))
    child = inspector.ask("start-child")["child"]
    seen_by_us = our_pids_by_local_pid(inspector.process.pid)
    assert (seen_by_us[child] != child) == bool(prefix)
    inspector.ask("hold", 256 * MIB)
    inspector.ask("tell-child", "init")
    inspector.ask("tell-child", "take", "driver", 512 * MIB)
    neighbour = start_neighbour(machine)
    neighbour.ask("stay-busy")
    inspector.ask("tell-child", "stay-busy")

    real = machine.card.processes()
    expected = {pid: real[seen_by_us[pid]] for pid in (inspector.pid, child)}
    assert neighbour.pid in real
    compute = inspector.ask("processes", "Compute")["sources"]
    graphics = inspector.ask("processes", "Graphics")["sources"]
    memory = inspector.ask("memory")["sources"]
    outsiders = settled(lambda: machine.card.sampled_pids() - set(seen_by_us.values()) - {0}, bool)
    sampled = set(inspector.ask("samples")["pids"])
    record(f"processes-{where}", driver=expected, nvidia_smi=compute["nvidia-smi"],
           sampled_inside=sorted(sampled), outsiders_sampled_outside=len(outsiders))

    assert_lists(compute, expected)
    assert_lists(graphics, {})
    assert all(same_mib(used, sum(expected.values())) for _, used, _ in memory.values()), memory
    assert outsiders, "the driver sampled no neighbour, so there was none to hide"
    assert sampled <= set(expected)


MONITORS = {
    "nvitop": "import json, nvitop; gpu = nvitop.Device(0); print(json.dumps([gpu.memory_total() >> 20, "
              "{pid: process.gpu_memory() >> 20 for pid, process in gpu.processes().items()}]))",
    "gpustat": "import json, gpustat; gpu = gpustat.new_query()[0]; print(json.dumps([gpu.memory_total, "
               "{process['pid']: process['gpu_memory_usage'] for process in gpu.processes}]))",
}


@pytest.mark.parametrize("monitor", MONITORS)
def test_monitors_show_the_quota_and_not_its_neighbour(machine, monitor):
    if not importlib.util.find_spec(monitor):
        pytest.skip(f"needs the Python package {monitor}")
    machine.start(cuda_workload()).ask("init")
    quota = machine.quota("--memory", "3000M")
    job = quota.start_cuda()
    job.ask("take", "driver", GIB)
    total, processes = json.loads(machine.output([*quota.run, sys.executable, "-c", MONITORS[monitor]]))
    record(monitor, total_mib=total, processes=processes)
    assert (total, processes) == (3000, {str(job.pid): quota.agreed_count("after the monitor") // MIB})
