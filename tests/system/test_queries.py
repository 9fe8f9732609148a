"""What programs see inside a quota: its memory, its processes and nobody else's, on the right GPU."""

import json
import os

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, cuda, rm
from harness.machine import NEW_PID_NAMESPACE
from harness.needs import needs_namespaces, require
from harness.paths import CLI

# One release from each side of every change in how the driver lists processes and samples.
GENERATIONS = pytest.mark.parametrize("driver", [
    "515.65.01", "525", "535.104.05", "535.113.01", "560", "565", "570.133.07", "570.148.08", "580", "595"])
START_ON_A_THREAD = """
    import threading
    thread = threading.Thread(target=lambda: (cuda.start(), cuda.alloc(64 * MIB)))
    thread.start(); thread.join(); os.getpid()
"""
START_A_PAINTER = """
    import subprocess, sys
    code = "from harness import rm; c = rm.Client(); c.engine(rm.GRAPHICS); c.allocate(2**21); input('\\\\n')"
    painter = subprocess.Popen([sys.executable, "-uc", code], stdin=-1, stdout=-1)
    painter.stdout.readline(); painter.pid
"""
BE_BUSY = "cuda.start(); cuda.launch(cuda.function(), 10**12)"


@pytest.mark.parametrize("driver", ["515", "535", "545", "560", "580", "595"])
def test_every_api_gives_the_same_total_and_free(new_machine, driver):
    machine = new_machine("--driver", driver)
    job = machine.job("4G")
    assert job("cuda.init(); cuda.total_memory()") == 4 * GIB
    job("cuda.start(); cuda.alloc(GIB); c = rm.Client()")
    used = machine.agreed()
    free = 4 * GIB - used
    assert job("cuda.memory_info(), c.heap_info()") == ((free, 4 * GIB), (4 * GIB, free, free))
    assert job("nvml.memory(version=1)") == {"total": 4 * GIB, "used": used, "free": free}
    assert job("nvml.memory()") == {"total": 4 * GIB, "reserved": 0, "used": used, "free": free}
    for version in 1, 2:
        assert job(f"c.fb_info(7, 8, 9, 0x16, version={version})") == [4 * GIB] * 3 + [free]


def test_total_and_free_are_never_above_the_cards(machine):
    job, heap = machine.job("64G"), machine.gpu()["heap_size"]
    machine.worker()("rm.Client().allocate(GIB)")
    assert job("cuda.start(); cuda.memory_info()") == (heap - GIB - CONTEXT_BYTES, heap)
    assert job("nvml.memory()['total']") == heap


def test_a_neighbour_moves_no_figure_until_the_card_runs_short(machine):
    job, neighbour = machine.job("4G"), machine.worker()
    look = "cuda.memory_info(), nvml.memory(), nvml.processes()"
    before = job("cuda.start(); " + look)
    neighbour("cuda.start(); cuda.alloc(8 * GIB)")
    assert job(look) == before
    neighbour("address = cuda.alloc(6 * GIB)")
    assert job("cuda.memory_info()") == (machine.gpu()["heap_size"] - machine.used(), 4 * GIB)
    neighbour("cuda.free(address)")
    assert job(look) == before


def test_a_quota_that_only_measures_changes_no_answer(machine):
    job, neighbour = machine.job(), machine.worker()
    job("cuda.start()"), neighbour("cuda.start()")
    look = "cuda.memory_info(), nvml.memory(), nvml.processes()"
    assert job(look) == neighbour(look)
    assert machine.count() == CONTEXT_BYTES


def test_the_dead_leave_the_figures(machine):
    job, victim, monitor = (machine.job("4G") for _ in range(3))
    job("cuda.start()"), victim("cuda.start()")
    assert monitor("nvml.memory()['used']") == 2 * CONTEXT_BYTES
    machine.kill(victim)
    assert monitor("nvml.memory()['used'], nvml.processes()") == (
        CONTEXT_BYTES, list(machine.figures().items()))


@GENERATIONS
@pytest.mark.parametrize("contained", [False, pytest.param(True, marks=needs_namespaces)])
def test_process_lists_show_the_quotas_own_once_each(new_machine, driver, contained):
    machine = new_machine("--driver", driver)
    job = machine.job("4G", before=NEW_PID_NAMESPACE if contained else ())
    pid = job(START_ON_A_THREAD)
    painter = job(START_A_PAINTER)
    job("second = rm.Client(); second.engine(); second.allocate(2 * MIB)")
    for clash in pid, painter:
        machine.worker(env={"GPUSIM_HOST_PID": str(clash)})("cuda.start(); rm.Client().engine(rm.GRAPHICS)")
    before = machine.used()
    for version in 1, 2, 3:
        assert job(f"nvml.processes(version={version})") == [(pid, CONTEXT_BYTES + 66 * MIB)]
        assert job(f"nvml.processes(kind='Graphics', version={version})") == [(painter, 2 * MIB)]
    assert job("nvml.processes(1), sorted(second.pids())") == ([], sorted([pid, painter]))
    assert machine.used() == before
    job("painter.kill()")


def test_a_neighbours_bytes_cannot_be_asked_for(machine):
    neighbour = machine.worker()("cuda.start(); os.getpid()")
    assert machine.job("1G")(f"rm.Client().pid_info({neighbour})") == (0, 0, 0)


@needs_namespaces
def test_one_quota_in_two_namespaces_gives_each_caller_its_own_pids(machine):
    inside, outside = machine.job("4G", inside=NEW_PID_NAMESPACE), machine.job("4G")
    inside("cuda.start(); cuda.alloc(GIB)"), outside("cuda.start()")
    assert inside("nvml.processes()") == [(1, CONTEXT_BYTES + GIB)]
    assert dict(outside("nvml.processes()")) == machine.figures()
    assert machine.holders() == machine.figures()


@needs_namespaces
def test_the_pid_of_a_process_in_many_groups_is_found(machine):
    require(os.geteuid() == 0, "setting groups needs root")
    groups = ["setpriv", "--groups", ",".join(map(str, range(60000, 61000)))]
    job = machine.job("4G", inside=[*groups, "unshare", "--pid", "--kill-child", "--mount-proc"])
    job("cuda.start()")
    assert machine.holders() == machine.figures()


@needs_namespaces
@pytest.mark.parametrize("driver", ["515.65.01", "535", "560", "570.133.07", "580"])
def test_samples_never_show_a_neighbour(new_machine, driver):
    machine = new_machine("--driver", driver)
    contained, plain = machine.job("4G", name="a", before=NEW_PID_NAMESPACE), machine.job("4G", name="b")
    pids = [job(BE_BUSY + "; os.getpid()") for job in (contained, plain)]
    neighbour = machine.worker(env={"GPUSIM_HOST_PID": str(pids[0])})
    neighbour(BE_BUSY + "\nwhile len(nvml.utilisation()) < 3: time.sleep(0.05)")
    shown = [[sample[0] for sample in job("nvml.utilisation()")] for job in (contained, plain)]
    # In a namespace, a driver before 570 gives only host PIDs, which cannot be told apart.
    assert shown == [[pids[0]] if driver >= "570" else [], [pids[1]]]


TOTALS = "[(cuda.uuid(d), cuda.total_memory(d)) for d in range(cuda.device_count())]"


@pytest.mark.parametrize("visible, order, minors", [
    (None, None, [2, 0, 1, 3]), (None, "PCI_BUS_ID", [0, 1, 2, 3]), ("3,1", "PCI_BUS_ID", [3, 1]),
    ("0", None, [2]), ("{3},{0}", None, [3, 0]), ("{1:.12}", None, [1])])
def test_limits_follow_the_physical_gpu(new_machine, visible, order, minors):
    machine = new_machine("--gpus", "4", "--fastest", "2")
    uuids = [gpu["uuid"] for gpu in machine.state()["gpus"]]
    env = {"CUDA_VISIBLE_DEVICES": visible and visible.format(*uuids), "CUDA_DEVICE_ORDER": order}
    env = {name: value for name, value in env.items() if value}
    job = machine.job("0=1G", f"{uuids[1]}=2G", f"{uuids[2][:12]}=3G", "4G", env=env)
    assert job(TOTALS) == [(uuids[minor], (minor + 1) * GIB) for minor in minors]
    assert job("[nvml.memory(gpu)['total'] // GIB for gpu in range(4)]") == [1, 2, 3, 4]
    devices = machine.json("devices", env=env)["devices"]
    ordinals = [minors.index(minor) if minor in minors else None for minor in range(4)]
    assert [device["cuda_ordinal"] for device in devices] == ordinals
    assert [gpu["peak"] for gpu in machine.state()["gpus"]] == [0] * 4
    assert job(f"cuda.start(); cuda.code_of(cuda.alloc, {minors[0] + 1} * GIB)") == cuda.OUT_OF_MEMORY
    assert machine.agreed(minor=minors[0]) == CONTEXT_BYTES


@pytest.mark.parametrize("with_cli", [True, False])
def test_a_container_with_some_of_the_gpus_numbers_them_as_nvml_does(new_machine, monkeypatch, with_cli):
    machine = new_machine("--gpus", "4")
    uuids = [gpu["uuid"] for gpu in machine.state()["gpus"]]
    environment = machine.environment
    monkeypatch.setattr(machine, "environment", lambda extra: {**environment(extra), "GPUSIM_VISIBLE": "1,3"})
    job = machine.job("0=1G", "1=2G") if with_cli else machine.preloaded(MEMORY="0=1G,1=2G")
    assert job(TOTALS) == [(uuids[1], GIB), (uuids[3], 2 * GIB)]
    assert [(d["index"], d["minor"]) for d in machine.json("devices")["devices"]] == [(0, 1), (1, 3)]
    assert "no GPU 2" in machine.cli("run", "--memory", "2=1G", "--", "true").stderr


def test_containers_that_start_together_each_go_by_their_own_numbering(new_machine, monkeypatch):
    """The second takes the first one's word for which GPU it has opened."""
    machine = new_machine("--gpus", "4")
    environment, jobs = machine.environment, []
    for minors in "1,3", "3":
        visible = {"GPUSIM_VISIBLE": minors}
        monkeypatch.setattr(machine, "environment", lambda extra: {**environment(extra), **visible})
        jobs.append(machine.preloaded(MEMORY="0=1G,1=2G"))
        jobs[-1]("c = rm.Client(3)")
    assert [job("c.heap_info()[0]") for job in jobs] == [2 * GIB, GIB]
    for job in jobs:
        job("c.allocate(64 * MIB)")
    [gpu] = [gpu for gpu in machine.quota("default")["gpus"] if gpu["used_bytes"]]
    assert (gpu["uuid"], gpu["used_bytes"]) == (machine.gpu(3)["uuid"], 128 * MIB)


def test_each_mig_instance_has_the_limit_to_itself(new_machine):
    machine = new_machine("--mig", "0=4G,1G")
    instances = machine.gpu()["mig"]
    jobs = [machine.job("2G", env={"CUDA_VISIBLE_DEVICES": instance["uuid"]}) for instance in instances]
    totals = [job("cuda.start(); cuda.memory_info()[1]") for job in jobs]
    assert totals == [2 * GIB, instances[1]["size"]]
    assert jobs[0]("[cuda.code_of(cuda.alloc, GIB) for _ in range(2)]") == [0, cuda.OUT_OF_MEMORY]
    ours = {gpu["mig_instance"]: gpu["used_bytes"] for gpu in machine.quota()["gpus"] if gpu["used_bytes"]}
    assert ours == {instance["swizz_id"]: instance["used"] for instance in machine.gpu()["mig"]}
    for job, instance in zip(jobs, machine.gpu()["mig"]):
        assert job(f"nvml.processes({instance['uuid']!r})") == [(job("os.getpid()"), instance["used"])]
    assert jobs[0]("c = rm.Client(); c.subscribe(1); rm.status_of(c.allocate, GIB)") == rm.NO_MEMORY
    listed = machine.run(CLI, "run", "--name", "q", "--", CLI, "devices", "--json").stdout
    assert [d["used_bytes"] for d in json.loads(listed)["devices"] if d["mig_uuid"]] == list(ours.values())


def test_a_partitioned_gpu_as_a_whole_shows_the_use_of_its_instances(new_machine):
    machine = new_machine("--mig", "0=4G,8G")
    job = machine.job("2G", env={"CUDA_VISIBLE_DEVICES": machine.gpu()["mig"][0]["uuid"]})
    job("cuda.start()")
    memory = job("nvml.memory()")
    assert (memory["total"], memory["used"]) == (2 * GIB, CONTEXT_BYTES)


def test_devices_gives_the_real_size_beside_the_quotas_figures(machine):
    machine.job("1=2G")("cuda.start(1)")
    machine.worker()("for gpu in 0, 1: rm.Client(gpu).allocate(GIB)")
    inside = ["run", "--name", "q", "--", CLI, "devices"]
    devices, gpus = machine.json(*inside)["devices"], machine.state()["gpus"]
    heap = gpus[0]["heap_size"]
    for device, gpu in zip(devices, gpus):
        assert (device["uuid"], device["minor"], device["size_bytes"]) == (gpu["uuid"], gpu["minor"], heap)
        assert device["pci"].lower().endswith(gpu["pci"].lower()) and device["name"]
    assert [(d["limit_bytes"], d["used_bytes"], d["free_bytes"]) for d in devices] == [
        (None, GIB, heap - GIB), (2 * GIB, CONTEXT_BYTES, 2 * GIB - CONTEXT_BYTES)]
    row = machine.cli(*inside).stdout.splitlines()[2]
    assert all(part in row for part in (gpus[1]["uuid"], "2 GiB", "518 MiB"))
