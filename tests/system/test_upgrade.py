"""An upgrade under running jobs: the last release and this build share quotas and read each other's files."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, cuda
from harness.hami_cache import Cache
from harness.host import STAGED_LIBRARY
from harness.ledger import ledger_path
from harness.machine import preloading, python
from harness.monitoring import of_quota, samples, value
from harness.needs import require
from harness.paths import BUILD_DIR, PLAIN_BUILD_DIR, SANITIZER_RUNTIME
from harness.process import output, poll, wait_until

OLD, NEW = PLAIN_BUILD_DIR / "released", BUILD_DIR
BOTH_WAYS = pytest.mark.parametrize("first, second", [(OLD, NEW), (NEW, OLD)], ids=["old-new", "new-old"])
# Values for people to read, or that differ from one call to the next.
FREE_KEYS = {"explanation", "fix", "note", "elapsed_seconds"}


@pytest.fixture(autouse=True)
def released_build():
    require((OLD / "commit").exists(),
            f"the last release is not in {OLD}; `make tests` builds it, in a git clone with its full history")


def cli(machine, build, *words):
    return output(machine.run(build / "gpuquota", *words))


def report(machine, build, *words):
    return json.loads(cli(machine, build, *words, "--json"))


def account(machine, build, name="q"):
    return report(machine, build, "status", name)["quotas"][0]["gpus"][0]


def run_job(machine, build, *flags, name="q", before=(), env=None):
    return machine.worker(*before, build / "gpuquota", "run", "--name", name, *flags, "--", env=env)


def preload(machine, build, library=None, **variables):
    runtime = [SANITIZER_RUNTIME] if SANITIZER_RUNTIME and build == NEW else []
    worker = machine.worker(*preloading(library or build / "libgpuquota.so", *runtime), env=variables)
    worker("None")
    return worker


def assert_keeps(new, old, where=""):
    """Later releases may add keys, but keep each old one and its value."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), where
        for key in old.keys() - FREE_KEYS:
            assert_keeps(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old)):
            assert_keeps(*pair, f"{where}[{index}]")
    else:
        assert new == old, where


class Quota:
    """One quota of 4 GiB, which jobs of either build join through a ledger's path or through HAMi's cache."""

    def __init__(self, machine, path):
        self.machine, self.path = machine, path
        self.variables = ({"CUDA_DEVICE_MEMORY_SHARED_CACHE": path, "CUDA_DEVICE_MEMORY_LIMIT": "4g"}
                          if path.suffix == ".cache" else {"GPUQUOTA_LEDGER": path, "GPUQUOTA_MEMORY": "4G"})

    def join(self, build):
        worker = preload(self.machine, build, **self.variables)
        worker("cuda.start()")
        return worker

    def count(self):
        """The count, which the two commands and the driver must agree on."""
        counts = [account(self.machine, build, self.path)["used_bytes"] for build in (OLD, NEW)]
        assert counts == [self.machine.used()] * 2
        return counts[0]


@pytest.fixture(params=["job.ledger", "pod.cache"])
def quota(request, machine, tmp_path):
    return Quota(machine, tmp_path / request.param)


# The commands


@pytest.fixture(params=[OLD, NEW], ids=["old-jobs", "new-jobs"])
def refused(request, machine):
    """Two running jobs in the quota q, inside the quota outer, with every kind of memory and a refusal."""
    build = request.param
    outer = [build / "gpuquota", "run", "--name", "outer", "--memory", "50%", "--"]
    flags = ["--memory", "0=4G", "--memory", "6G", "--compute", "40", "--compute-policy", "burst"]
    jobs = [run_job(machine, build, *flags, before=outer, env={"RANK": rank}) for rank in (0, 1)]
    jobs[0]("cuda.start(); cuda.ipc_export(cuda.alloc(GIB)); cuda.alloc_managed(256 * MIB)")
    assert jobs[1]("cuda.start(); cuda.alloc(512 * MIB); cuda.code_of(cuda.alloc, 2 * GIB)") == (
        cuda.OUT_OF_MEMORY)
    return jobs


def test_status_keeps_every_figure(machine, refused):
    for name in "q", "outer":
        assert_keeps(report(machine, NEW, "status", name), report(machine, OLD, "status", name))
    [quota] = report(machine, NEW, "status", "q")["quotas"]
    assert (quota["active"], quota["parent"], quota["compute_percent"], quota["compute_policy"]) == (
        True, "outer", 40, "burst")
    gpu = quota["gpus"][0]
    assert [gpu[f"{kind}_bytes"] for kind in ("limit", "context", "data", "shared", "managed")] == [
        4 * GIB, 2 * CONTEXT_BYTES, 512 * MIB, GIB, 256 * MIB]
    assert {row["pid"]: row["rank"] for row in gpu["processes"]} == {
        job("os.getpid()"): rank for rank, job in enumerate(refused)}
    assert "used of 4 GiB" in cli(machine, NEW, "status", "q")


def test_explain_finds_the_same_cause_and_holders(machine, refused):
    found = report(machine, NEW, "explain", "q")
    assert_keeps(found, report(machine, OLD, "explain", "q"))
    assert (found["outcome"], found["cause"], len(found["holders"])) == ("out_of_memory", "quota_full", 2)
    assert "asked for 2 GiB on GPU 0" in " ".join(cli(machine, NEW, "explain", "q").split())


def test_top_shows_the_same_quotas_and_their_nesting(machine, refused):
    def ours(build):
        top = report(machine, build, "top")
        assert top["gpus"][0]["unmetered"] == []
        return {quota["name"]: quota for quota in top["quotas"]
                if Path(quota["ledger"]).parent == ledger_path().parent}

    quotas = ours(NEW)
    assert_keeps(quotas, ours(OLD))
    assert (quotas["q"]["parent_ledger"], quotas["outer"]["parent_ledger"]) == (
        str(ledger_path("outer")), None)


def test_metrics_keeps_every_family_and_sample(machine, refused):
    old, new = (report(machine, build, "metrics", "--hami-names") for build in (OLD, NEW))
    types = {family["name"]: family["type"] for family in new["metrics"]}
    for family in old["metrics"]:
        assert types[family["name"]] == family["type"]
        for sample in samples(old, family["name"], ledger=str(ledger_path())):
            assert value(new, family["name"], **sample["labels"]) == sample["value"], family["name"]
    assert of_quota(new, "gpuquota_memory_used_bytes") == machine.used() + 256 * MIB


@BOTH_WAYS
def test_set_changes_the_other_builds_running_quota(machine, first, second):
    job = run_job(machine, first, "--memory", "2G")
    job("cuda.start(); cuda.free(cuda.alloc(GIB))")
    assert job("cuda.code_of(cuda.alloc, 3 * GIB)") == cuda.OUT_OF_MEMORY
    cli(machine, second, "set", "q", "--memory", "6G", "--compute", "30", "--compute-policy", "burst",
        "--reset-peak")
    [quota] = report(machine, first, "status", "q")["quotas"]
    assert (quota["compute_percent"], quota["compute_policy"], quota["gpus"][0]["peak_bytes"]) == (
        30, "burst", CONTEXT_BYTES)
    assert job("cuda.alloc(3 * GIB); cuda.memory_info()") == (3 * GIB - CONTEXT_BYTES, 6 * GIB)
    cli(machine, second, "set", "q", "--memory", "0=1G")
    assert job("cuda.memory_info(), cuda.code_of(cuda.alloc, 2 * MIB)") == ((0, GIB), cuda.OUT_OF_MEMORY)


@BOTH_WAYS
def test_run_joins_a_live_name_and_replaces_an_ended_one(machine, first, second):
    job = run_job(machine, first, "--memory", "2G")
    job("cuda.start()")
    clash = machine.run(second / "gpuquota", "run", "--name", "q", "--memory", "3G", "--", "echo", "ran")
    assert (clash.returncode, clash.stdout) == (125, "")
    joiner = run_job(machine, second)
    assert joiner("cuda.start(); cuda.memory_info()") == (2 * GIB - 2 * CONTEXT_BYTES, 2 * GIB)
    assert (job.finish(), joiner.finish()) == (0, 0)
    assert run_job(machine, second, "--memory", "3G")("cuda.start(); cuda.memory_info()") == (
        3 * GIB - CONTEXT_BYTES, 3 * GIB)


@BOTH_WAYS
def test_clean_up_spares_the_other_builds_live_quota_and_removes_its_ended_one(machine, first, second):
    run_job(machine, first, name="live")("cuda.start()")
    cli(machine, first, "run", "--name", "ended", "--", "true")
    for name in "live", "ended":
        os.utime(ledger_path(name), (0, 0))
    cli(machine, second, "run", "--", "true")
    assert {name.split(".")[0] for name in os.listdir(ledger_path().parent)} == {"live"}


@BOTH_WAYS
def test_a_quota_nests_in_one_of_the_other_build(machine, first, second):
    outer = [first / "gpuquota", "run", "--name", "outer", "--memory", "2G", "--"]
    job = run_job(machine, second, "--memory", "8G", before=outer)
    assert job("cuda.start(); cuda.alloc(GIB); cuda.code_of(cuda.alloc, GIB)") == cuda.OUT_OF_MEMORY
    for build in OLD, NEW:
        assert [account(machine, build, name)["used_bytes"] for name in ("outer", "q")] == [
            CONTEXT_BYTES + GIB] * 2
        assert report(machine, build, "explain", "q")["failure"]["quota"] == "outer"


def test_a_running_job_starts_a_child_after_the_files_were_replaced(machine, tmp_path):
    """As a package manager does it. The child then loads the new library, under the old `run`."""
    def install(build):
        for name in "gpuquota", "libgpuquota.so":
            os.replace(shutil.copy(build / name, tmp_path / "next"), tmp_path / name)

    install(OLD)
    job = run_job(machine, tmp_path, "--memory", "2G")
    job("import subprocess; cuda.start(); cuda.alloc(512 * MIB)")
    install(NEW)
    child = python("cuda.start(); print(*cuda.memory_info(), cuda.code_of(cuda.alloc, GIB))")
    assert job(f"subprocess.check_output({child}, text=True)") == (
        f"{1536 * MIB - 2 * CONTEXT_BYTES} {2 * GIB} {cuda.OUT_OF_MEMORY}\n")
    assert account(machine, tmp_path)["peak_bytes"] == 2 * CONTEXT_BYTES + 512 * MIB
    assert job.finish() == 0


# The libraries


@BOTH_WAYS
def test_the_libraries_share_one_limit(quota, first, second):
    jobs = [quota.join(first), quota.join(second)]
    room = 4 * GIB - 2 * CONTEXT_BYTES
    for holder, other in jobs, reversed(jobs):
        holder(f"block = cuda.alloc({room})")
        assert other("cuda.memory_info(), cuda.code_of(cuda.alloc, 2 * MIB)") == (
            (0, 4 * GIB), cuda.OUT_OF_MEMORY)
        assert dict(other("nvml.processes()")) == quota.machine.figures()
        assert quota.count() == 4 * GIB
        holder("cuda.free(block)")
    assert quota.count() == 2 * CONTEXT_BYTES


@BOTH_WAYS
def test_racing_libraries_fill_the_limit_exactly(quota, first, second):
    jobs = [quota.join(build) for build in (first, second) * 2]
    for job in jobs:
        job.send("""
            c = rm.Client()
            for _ in range(300):
                if not rm.status_of(c.allocate, GIB, handle=7): c.free(7)""")
    for job in jobs:
        job.receive()
    for job in jobs:
        job.send("while not rm.status_of(c.allocate, 2 * MIB): pass")
    for job in jobs:
        job.receive()
    assert quota.count() == quota.machine.gpu()["peak"] == 4 * GIB


@BOTH_WAYS
def test_shared_memory_is_charged_once_and_outlives_its_exporter(quota, first, second):
    exporter, importer = quota.join(first), quota.join(second)
    importer(f"address = cuda.ipc_open({exporter('cuda.ipc_export(cuda.alloc(GIB))')})")
    exporter("fd = cuda.vmm_export(cuda.vmm_create(512 * MIB))")
    quota.machine.pass_fd(exporter, importer)
    importer("handle = cuda.vmm_import(fd); os.close(fd)")
    assert quota.count() == 2 * CONTEXT_BYTES + 1536 * MIB
    exporter.kill()
    assert quota.count() == CONTEXT_BYTES + 1536 * MIB
    assert importer("cuda.code_of(cuda.alloc, 2 * GIB)") == cuda.OUT_OF_MEMORY
    importer(f"cuda.ipc_close(address); cuda.vmm_release(handle); cuda.alloc({4 * GIB - CONTEXT_BYTES})")
    assert quota.count() == 4 * GIB


@BOTH_WAYS
def test_a_library_reclaims_what_the_others_dead_process_held(quota, first, second):
    doomed, survivor = quota.join(first), quota.join(second)
    doomed("cuda.alloc(2 * GIB); cuda.alloc_managed(512 * MIB)")
    assert survivor("cuda.code_of(cuda.alloc, GIB)") == cuda.OUT_OF_MEMORY
    doomed.kill()
    survivor(f"cuda.alloc({4 * GIB - CONTEXT_BYTES})")
    assert quota.count() == 4 * GIB


@BOTH_WAYS
def test_hamis_monitor_sees_the_processes_of_both(machine, tmp_path, first, second):
    quota = Quota(machine, tmp_path / "pod.cache")
    jobs = [quota.join(first), quota.join(second)]
    cache = Cache(quota.path)
    for job in jobs:
        job("cuda.alloc(GIB)")
        assert {pid: row[3] for pid, row in cache.processes().items()} == machine.figures()
    assert jobs[0].finish() == 0
    assert (cache.limit(), list(cache.processes())) == (4 * GIB, [jobs[1].process.pid])


@BOTH_WAYS
def test_one_library_waits_for_gpu_time_that_the_other_used(quota, first, second):
    quota.variables["CUDA_DEVICE_SM_LIMIT" if quota.path.suffix == ".cache" else "GPUQUOTA_COMPUTE"] = 1
    debtor, waiter = quota.join(first), quota.join(second)
    debtor("cuda.launch(cuda.function(), 1500 * MS); cuda.synchronize()")  # 150 s at 1%
    wait_until(lambda: account(quota.machine, second, quota.path)["gpu_seconds"] > 1.4)
    waiter.send("cuda.launch(cuda.function(), MS); cuda.synchronize()")
    assert not poll(waiter.has_answered, timeout=0.5)
    cli(quota.machine, first, "set", quota.path, "--compute", "100")
    waiter.receive()


# Stored files


def test_a_report_keeps_every_key_and_figure(machine, tmp_path):
    def without_pids(build):
        code = "cuda.start(); cuda.free(cuda.alloc(GIB)); cuda.code_of(cuda.alloc, 8 * GIB); exit(5)"
        machine.run(build / "gpuquota", "run", "--name", "q", "--memory", "4G", f"--report={tmp_path}/r.json",
                    "--", *python(code))
        return json.loads(re.sub(r'(pid": *)\d+', r"\g<1>0", (tmp_path / "r.json").read_text()))

    old, new = without_pids(OLD), without_pids(NEW)
    assert_keeps(new, old)
    assert (new["exit_code"], new["gpus"][0]["peak_bytes"]) == (5, CONTEXT_BYTES + GIB)


@BOTH_WAYS
def test_a_profile_takes_in_the_other_librarys_events(machine, tmp_path, first, second):
    job = run_job(machine, first, f"--profile={tmp_path}/p.json")
    job("cuda.start()")
    guest = preload(machine, second, GPUQUOTA_LEDGER=ledger_path())
    guest("cuda.start(); cuda.free(cuda.alloc(GIB))")
    # Otherwise the job ends in the profile at the last poll, which may be before the guest began.
    job("cuda.alloc(2 * MIB)")
    assert (guest.finish(), job.finish()) == (0, 0)
    events = json.loads((tmp_path / "p.json").read_text())["traceEvents"]
    assert max(event["args"]["bytes"] for event in events if event["name"] == "total") == (
        2 * CONTEXT_BYTES + GIB)


@pytest.mark.parametrize("built", [OLD, NEW], ids=["old-library", "new-library"])
@BOTH_WAYS
def test_baked_defaults_are_read_and_changed_by_the_other_command(machine, tmp_path, built, first, second):
    library = shutil.copy(built / "libgpuquota.so", tmp_path / "libvgpu.so")

    def total(name):
        pod = preload(machine, built, library, CUDA_DEVICE_MEMORY_LIMIT="1g",
                      CUDA_DEVICE_MEMORY_SHARED_CACHE=tmp_path / f"{name}.cache")
        return pod("cuda.start(); cuda.memory_info()[1]")

    cli(machine, first, "bake", library, "GPUQUOTA_MODE=warn", "headroom=1G")
    assert report(machine, second, "bake", library)["defaults"] == ["GPUQUOTA_MODE=warn", "headroom=1G"]
    assert total("before") == 2 * GIB
    cli(machine, second, "bake", library, "headroom=2G")
    assert total("after") == 3 * GIB


CONFIG = """\ufeff# Every form that the last release read.\r
export GPUQUOTA_MEMORY = "0=5 GiB, 8G"
headroom = 1G ; for contexts
mode = enforce
managed = charge
on_error = fail
timing = off
[users]
memory = 2G
compute = 50
compute-policy = burst
[user bob, 61003]
memory = 3G
[user root]
memory = none
"""


@BOTH_WAYS
def test_a_config_file_and_its_running_quotas_survive_a_new_system_wide_preload(host, first, second):
    def install(build):
        source = PLAIN_BUILD_DIR if build == NEW else build
        shutil.copy(source / "libgpuquota.so", host.path("/stage/next"))
        host.check(f"chmod 755 /stage/next && mv /stage/next {STAGED_LIBRARY}")

    users = "alice", "bob", "carol", None
    host.write("/etc/gpuquota.conf", CONFIG)
    install(first)
    host.preload()
    totals = [host.total(user=user) for user in users]
    running = host.worker(user="alice")
    running("cuda.start(); cuda.alloc(GIB)")
    install(second)
    assert [host.total(user=user) for user in users] == totals == [3072, 4096, 4096, 6144]
    assert host.worker(user="alice")("cuda.start(); cuda.code_of(cuda.alloc, GIB)") == cuda.OUT_OF_MEMORY
    assert host.worker()("cuda.start(); cuda.memory_info()[0]") == 5 * GIB - 3 * CONTEXT_BYTES
    assert running.stderr() == []


def test_the_released_build_shares_a_ledger_that_has_more_than_32_gpus(new_machine):
    split = [word for gpu in range(1, 6) for word in ("--mig", f"{gpu}=" + ",".join(["1G"] * 7))]
    machine = new_machine("--gpus", "6", *split)
    new = run_job(machine, NEW, "--memory", "64M")
    new("clients = [rm.Client(0)]; clients[0].allocate(32 * MIB)")
    for gpu in range(1, 6):
        for instance in machine.gpu(gpu)["mig"]:
            new(f"c = rm.Client({gpu}); c.subscribe({instance['swizz_id']}); clients.append(c)")
            new("c.allocate(MIB)")
    old = run_job(machine, OLD)
    old("c = rm.Client(0)")
    assert old("[rm.status_of(c.allocate, size) == 0 for size in (32 * MIB, 1)]") == [True, False]
    assert account(machine, OLD)["used_bytes"] == 64 * MIB
    cli(machine, OLD, "set", "q", "--memory", "32M")
    assert new("rm.status_of(c.allocate, 32 * MIB)") != 0
    [quota] = report(machine, NEW, "status", "q")["quotas"]
    assert sum(gpu["used_bytes"] for gpu in quota["gpus"]) == (64 + 35) * MIB
