"""Limits as people type them, and which limit holds where two sources disagree."""

import pytest
from harness import GIB
from harness.cuda import OUT_OF_MEMORY
from harness.machine import python
from harness.paths import CLI


def totals(worker, gpus=1):
    return [worker(f"cuda.start({gpu}); cuda.memory_info()[1]") for gpu in range(gpus)]


def childs_total(parent, settings):
    variables = [f"GPUQUOTA_{name}={value}" for name, value in settings.items()]
    command = ["env", *variables, *map(str, python("cuda.start(); print(cuda.memory_info()[1])"))]
    return parent(f"import subprocess; int(subprocess.check_output({command!r}))")


def test_a_range_of_gpus_gets_the_limit(new_machine):
    machine = new_machine("--gpus", "3")
    for worker in machine.preloaded(MEMORY="0-1=2G,2=3G"), machine.job("0-1=2G", "3G"):
        assert totals(worker, 3) == [2 * GIB, 2 * GIB, 3 * GIB] and worker.stderr() == []
        worker.finish()


@pytest.mark.parametrize("text", ["2\u00a0G", "\u00a02G\u00a0", "0\u00a0=\u202f2G,1=2G", "\u201c2G\u201d"])
def test_typographic_characters_are_read_as_plain_ones(machine, text):
    assert totals(machine.job(text)) == totals(machine.preloaded(MEMORY=text)) == [2 * GIB]


@pytest.mark.parametrize("text, cause", [
    ("0:4G", "joined by =, not by a colon"), ("1-0=2G", "runs backwards"), ("0-1-2=2G", "names no GPU"),
    ("0/1=2G", "names no GPU"), ("0=2G 1=2G", "separated by commas"),
    ("MIG-ffff=2G", "no MIG instance MIG-ffff")])
def test_a_mistyped_limit_names_its_cause(machine, text, cause):
    result = machine.cli("run", "--memory", text, "--", "true")
    assert result.returncode == 125 and cause in result.stderr


def test_a_mig_instance_has_a_limit_of_its_own(new_machine):
    machine = new_machine("--gpus", "1", "--mig", "0=6G,6G")
    [gpu] = machine.state()["gpus"]
    first, second = (instance["uuid"] for instance in gpu["mig"])
    for instance, expected in (first, 2 * GIB), (second, 3 * GIB):
        job = machine.job(f"{first}=2G", "0=3G", env={"CUDA_VISIBLE_DEVICES": instance})
        assert totals(job) == [expected] and job.stderr() == []
    [selector] = [name for name in str(machine.quota()).split("'") if name.startswith(gpu["uuid"] + "/")]
    refused = machine.preloaded(MEMORY=f"{first}=2G")
    assert refused("cuda.code_of(cuda.start)") != 0 and "only gpuquota run and set" in refused.stderr()[0]
    assert totals(machine.preloaded(MEMORY=f"{selector}=2G")) == [2 * GIB]


@pytest.mark.parametrize("memory, visible, warning", [
    ("2=10G", "2", None), ("0=10G", "2", "GPU 2 has no limit, and CUDA_VISIBLE_DEVICES hides"),
    ("2=10G", "2,3", "GPU 3 has no limit; add a size")])
def test_run_warns_of_a_limit_that_holds_nothing_back(new_machine, memory, visible, warning):
    result = new_machine("--gpus", "4").cli("run", "--memory", memory, "--", "true",
                                            env={"CUDA_VISIBLE_DEVICES": visible})
    warnings = [line for line in result.stderr.splitlines() if "warning" in line]
    assert result.returncode == 0 and [warning in line for line in warnings] == ([True] if warning else [])


@pytest.mark.parametrize("memory, warns", [("16G", False), ("100G", True), ("4G,1=100G", True)])
def test_a_limit_above_the_card_is_reported_once_for_the_quota(new_machine, memory, warns):
    machine = new_machine("--gpus", "2")
    first, second = machine.job(memory), machine.job(memory)
    first("cuda.start(1)"), second("cuda.start(1)")
    assert ["100 GiB is more than the 15.8 GiB that GPU 1 has" in line for line in first.stderr()] == (
        [True] if warns else [])
    assert second.stderr() == []
    assert "200 GiB is more than the 15.8 GiB" in machine.cli("set", "q", "--memory", "200G").stderr


@pytest.mark.parametrize("memory, loads", [("100G", False), ("0=100G", True)])
def test_run_loads_nvml_only_for_a_limit_that_names_a_gpu(machine, memory, loads):
    result = machine.cli("run", "--memory", memory, "--", "true", env={"LD_DEBUG": "files"})
    assert result.returncode == 0 and ("libnvidia-ml" in result.stderr) == loads


def test_a_flag_for_one_gpu_keeps_the_variable_for_the_others(machine):
    assert totals(machine.job("1=3G", env={"GPUQUOTA_MEMORY": "2G"}), 2) == [2 * GIB, 3 * GIB]


@pytest.mark.parametrize("later, warnings", [
    ({"MEMORY": "8G"}, 1), ({"MEMORY": "2G", "HEADROOM": "4G"}, 1), ({"MEMORY": "2G", "MODE": "warn"}, 1),
    ({"MEMORY": "0=8G"}, 1), ({"MEMORY": "90%"}, 1), ({"COMPUTE": "50"}, 0), ({"MEMORY": "2G"}, 0)])
def test_a_child_never_raises_the_default_quota_of_its_parent(machine, later, warnings):
    parent = machine.preloaded()
    parent("os.environ['GPUQUOTA_MEMORY'] = '2G'; cuda.start()")
    assert childs_total(parent, later) == 2 * GIB
    assert ["keeps its limits (memory 2 GiB)" in line for line in parent.stderr()] == [True] * warnings
    assert parent("cuda.code_of(cuda.alloc, 2 * GIB)") == OUT_OF_MEMORY


def test_a_launchers_child_never_raises_the_default_quota_in_use(machine):
    launcher, rank = machine.preloaded(MEMORY="2G"), machine.preloaded(MEMORY="2G")
    rank("cuda.start()")
    assert childs_total(launcher, {"MEMORY": "8G"}) == 2 * GIB


def test_another_job_raises_the_default_quota_and_says_so(machine):
    first, launcher = machine.preloaded(MEMORY="2G"), machine.preloaded(MEMORY="8G")
    first("cuda.start()")
    assert childs_total(launcher, {}) == 8 * GIB
    [line] = launcher.stderr()
    assert "takes this process's limits (memory 8 GiB) in place of its last (memory 2 GiB)" in line


def test_the_default_quota_takes_a_tighter_limit_at_once_and_a_looser_one_when_idle(machine):
    first, second = machine.preloaded(MEMORY="4G"), machine.preloaded(MEMORY="2G")
    assert totals(first) + totals(second) + totals(first) == [4 * GIB, 2 * GIB, 2 * GIB]
    first.finish(), second.finish()
    assert totals(machine.preloaded(MEMORY="8G")) == [8 * GIB]


def test_a_tighter_variable_that_cannot_apply_is_reported(machine, tmp_path):
    totals(machine.preloaded(MEMORY="4G", LEDGER=tmp_path / "job.ledger"))
    for worker in (machine.preloaded(MEMORY="2G", LEDGER=tmp_path / "job.ledger"),
                   machine.job("4G", inside=["env", "GPUQUOTA_MEMORY=2G"])):
        assert totals(worker) == [4 * GIB]
        [line] = worker.stderr()
        assert "keeps its limits (memory 4 GiB), not this process's (memory 2 GiB)" in line
    nested = machine.job("4G", inside=["env", "GPUQUOTA_MEMORY=2G", CLI, "run", "--"])
    assert totals(nested) == [2 * GIB] and nested.stderr() == []


def test_a_lack_of_descriptors_does_not_blame_a_missing_config_file(machine):
    worker = machine.preloaded(MEMORY="2G")
    worker("""import fcntl, resource
control = os.open('/dev/nvidiactl', os.O_RDWR)
most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (3, most))
try:
    fcntl.ioctl(control, 0xC020462B, bytearray(32))  # NV_ESC_RM_ALLOC
except OSError:
    pass
resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))""")
    [line] = worker.stderr()
    assert "Too many open files" in line and "gpuquota.conf" not in line


def test_a_launchers_child_that_raises_an_idle_default_quota_says_so(machine):
    launcher = machine.preloaded(MEMORY="2G")
    assert childs_total(launcher, {"MEMORY": "1G"}) == GIB and launcher.stderr() == []
    assert childs_total(launcher, {"MEMORY": "8G"}) == 8 * GIB
    [line] = launcher.stderr()
    assert "(memory 8 GiB) apply, although an ancestor was started with tighter ones" in line


@pytest.mark.parametrize("visible, warns", [("0", False), ("1", True)])
def test_the_library_warns_of_a_limit_that_is_numbered_as_cuda_does(machine, visible, warns):
    worker = machine.preloaded(MEMORY="0=2G")
    worker(f"os.environ['CUDA_VISIBLE_DEVICES'] = '{visible}'; cuda.start()")
    assert ["no memory limit on GPU 1. Limits number" in line for line in worker.stderr()] == [True] * warns


def test_an_idle_time_is_a_flag_or_a_variable_and_enough_for_a_quota(machine):
    variable = {"GPUQUOTA_IDLE_SUSPEND": "1h30m"}
    for name, flags, seconds in [("a", [], 5400), ("b", ["--idle-suspend=7d"], 604800),
                                 ("c", ["--idle-suspend=none"], None)]:
        job = machine.job(name=name, flags=flags, env=variable)
        assert job("os.environ.get('GPUQUOTA_IDLE_SUSPEND')") is None
        assert machine.quota(name)["idle_suspend_seconds"] == seconds
    assert "a different --idle-suspend" in machine.cli("run", "--name=a", "--idle-suspend=1h", "true").stderr
    machine.preloaded(IDLE_SUSPEND="10m")("cuda.start()")
    assert machine.quota("default")["idle_suspend_seconds"] == 600


@pytest.mark.parametrize("text, cause", [("0", "write none"), ("0s", "write none"), ("5x", "is not a unit")])
def test_a_bad_idle_time_is_named(machine, text, cause):
    for result in (machine.cli("run", "--idle-suspend", text, "true"),
                   machine.cli("run", "true", env={"GPUQUOTA_IDLE_SUSPEND": text})):
        assert result.returncode == 125 and cause in result.stderr
