"""The library in HAMi-core's place: the schedulers' variables, the cache file, and a careful rollout."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, GIB, MIB
from harness.hami_cache import Cache, leave_as_hami_core
from harness.host import PrivateHost
from harness.paths import CLI, LIBRARY, ROOT
from harness.process import poll, wait_until

CARD = 16 * GIB - 256 * MIB
OUT_OF_MEMORY = 2
SPIN = """
def spin(launches):
    kernel = cuda.function()
    for _ in range(launches):
        cuda.launch(kernel, 10 * MS)
        cuda.synchronize()
"""


class Pod:
    def __init__(self, machine, folder):
        self.machine, self.folder = machine, folder
        self.library = folder / "libvgpu.so"
        shutil.copy(LIBRARY, self.library)
        self.directory = folder / "containers" / "0f3a-77_main"
        self.directory.mkdir(parents=True)
        self.cache_path = self.directory / "5d1c.cache"
        self.log = folder / "stderr"

    def worker(self, *prefix, **variables):
        env = {"LD_PRELOAD": self.library, "GPUQUOTA_DIR": self.folder / "quotas",
               "CUDA_DEVICE_MEMORY_SHARED_CACHE": self.cache_path, **variables}
        return self.machine.worker(*prefix, env=env, log=self.log)

    def started(self, *prefix, **variables):
        worker = self.worker(*prefix, **variables)
        worker("cuda.start()")
        return worker

    def cli(self, *arguments):
        return subprocess.run([CLI, *arguments], capture_output=True, text=True,
                              env={"GPUQUOTA_DIR": str(self.folder / "quotas")})

    def status(self):
        report = json.loads(self.cli("status", self.cache_path, "--json").stdout)
        return report["quotas"][0] if "quotas" in report else report

    def hami_figures(self, name):
        text = self.cli("metrics", "--hami-names", "--dir", self.directory.parent).stdout
        pattern = rf'^{name}{{.*"0f3a-77".*vdevice_index="0".*}} (\S+)$'
        return [float(figure) for figure in re.findall(pattern, text, re.MULTILINE)]


@pytest.fixture
def pod(machine, tmp_path):
    return Pod(machine, tmp_path)


def total(worker, gpu=0):
    return worker(f"cuda.start({gpu}); cuda.memory_info()[1]")


def refuses(worker, size):
    return worker(f"cuda.code_of(cuda.alloc, {size})") == OUT_OF_MEMORY


def spin_until(worker, condition):
    def spin_and_check():
        worker("spin(10)")
        return condition()
    wait_until(spin_and_check)


@pytest.mark.parametrize("text, expected", [
    ("2048m", 2 * GIB), ("2G", 2 * GIB), ("2097152k", 2 * GIB), ("2147483648", 2 * GIB),
    ("1.5Gi", 1536 * MIB), ("0", CARD), ("0m", CARD), ("", CARD), ("64g", CARD)])
def test_sizes_are_read_as_hami_writes_them(pod, text, expected):
    assert total(pod.worker(CUDA_DEVICE_MEMORY_LIMIT=text, CUDA_OVERSUBSCRIBE="true")) == expected
    assert pod.log.read_text() == ""


@pytest.mark.parametrize("name, text", [("CUDA_DEVICE_MEMORY_LIMIT_1", "2x"), ("CUDA_DEVICE_SM_LIMIT", "-5"),
                                        ("CUDA_DEVICE_MEMORY_SHARED_CACHE", "relative.cache")])
def test_a_malformed_variable_is_named_and_never_means_no_limit(pod, name, text):
    assert pod.worker(**{name: text})("cuda.code_of(cuda.start)") != 0
    assert f'{name} "{text}"' in pod.log.read_text()


def test_an_indexed_limit_wins_and_counts_by_nvml_index(pod):
    worker = pod.worker(CUDA_DEVICE_MEMORY_LIMIT="3g", CUDA_DEVICE_MEMORY_LIMIT_1="2g",
                        CUDA_DEVICE_MEMORY_LIMIT_0="0", CUDA_VISIBLE_DEVICES="1,0",
                        CUDA_DEVICE_SM_LIMIT="30", CUDA_DEVICE_SM_LIMIT_1="150")
    assert (total(worker, 0), total(worker, 1)) == (2 * GIB, 3 * GIB)
    cache = Cache(pod.cache_path)
    assert [(cache.limit(gpu), cache.sm_limit(gpu)) for gpu in (0, 1)] == [(3 * GIB, 30), (2 * GIB, 100)]
    assert cache.uuids() == [gpu["uuid"] for gpu in pod.machine.state()["gpus"]]


def test_the_cache_shows_the_drivers_figures(pod):
    first, second = (pod.started(CUDA_DEVICE_MEMORY_LIMIT_0="4096m") for _ in range(2))
    cache = Cache(pod.cache_path)
    first("address = cuda.alloc(GIB + 1)")
    data = GIB + 2 * MIB
    assert cache.processes() == {first.process.pid: (CONTEXT_BYTES, 0, data, CONTEXT_BYTES + data),
                                 second.process.pid: (CONTEXT_BYTES, 0, 0, CONTEXT_BYTES)}
    assert {pid: row[3] for pid, row in cache.processes().items()} == pod.machine.figures()
    assert refuses(second, 2 * GIB)
    first("cuda.free(address)")
    assert cache.used() == 2 * CONTEXT_BYTES
    assert sorted(os.listdir(pod.directory)) == ["5d1c.cache"]
    assert (cache["priority"], cache["utilization_switch"]) == (1, 1)


def test_shared_memory_is_shown_once(pod):
    owner, guest = (pod.started(CUDA_DEVICE_MEMORY_LIMIT="4g") for _ in range(2))
    guest(f"cuda.ipc_open({owner('cuda.ipc_export(cuda.alloc(GIB))')!r})")
    assert Cache(pod.cache_path).used() == 2 * CONTEXT_BYTES + GIB


def test_racing_processes_leave_the_cache_true(pod):
    workers = [pod.started(CUDA_DEVICE_MEMORY_LIMIT="8g") for _ in range(3)]
    for worker in workers:
        worker.send("for _ in range(200): cuda.free(cuda.alloc(64 * MIB))\ncuda.alloc(32 * MIB)")
    for worker in workers:
        worker.receive()
    assert Cache(pod.cache_path).used() == 3 * (CONTEXT_BYTES + 32 * MIB)


def test_dead_slots_are_zeroed(pod):
    killed, survivor = (pod.started(CUDA_DEVICE_MEMORY_LIMIT="4g") for _ in range(2))
    cache = Cache(pod.cache_path)
    killed.kill()
    survivor(SPIN)
    spin_until(survivor, lambda: list(cache.processes()) == [survivor.process.pid])
    assert survivor.finish() == 0
    assert cache.processes() == {} and cache["proc_num"] >= 2 and cache.dead_slots_are_zero()


def test_a_forked_child_that_exits_leaves_its_parents_slot(pod):
    worker = pod.started(CUDA_DEVICE_MEMORY_LIMIT="4g")
    worker("import ctypes; os.waitpid(os.fork() or ctypes.CDLL(None).exit(0), 0)")
    assert list(Cache(pod.cache_path).processes()) == [worker.process.pid]


def test_a_restart_keeps_the_record_and_takes_a_changed_limit(pod):
    before = pod.started(CUDA_DEVICE_MEMORY_LIMIT_0="1g")
    cache = Cache(pod.cache_path)
    assert refuses(before, GIB)
    before.kill()
    after = pod.worker(CUDA_DEVICE_MEMORY_LIMIT_0="2g", CUDA_TASK_PRIORITY=0)
    assert total(after) == 2 * GIB and not refuses(after, GIB)
    assert (cache.limit(), cache.used(), cache["priority"]) == (2 * GIB, CONTEXT_BYTES + GIB, 0)
    assert pod.status()["gpus"][0]["refusals"] > 0
    after.kill()
    assert total(pod.worker(CUDA_DEVICE_MEMORY_LIMIT_0="0")) == CARD


@pytest.mark.parametrize("variables", [{"CUDA_DEVICE_MEMORY_LIMIT_0": "12g"}, {"GPUQUOTA_MEMORY": "12G"},
                                       {"GPUQUOTA_MODE": "warn", "GPUQUOTA_HEADROOM": "8G"}])
def test_no_variable_lifts_a_limit_in_use(pod, variables):
    pod.started(CUDA_DEVICE_MEMORY_LIMIT="2g")
    assert refuses(pod.started(**variables), GIB)


def test_a_process_without_the_limit_may_arrive_first(pod):
    early = pod.started()
    assert total(pod.worker(CUDA_DEVICE_MEMORY_LIMIT_0="2g")) == 2 * GIB
    assert refuses(early, GIB)


def test_run_inside_a_pod_is_charged_to_both(pod):
    worker = pod.worker(CLI, "run", "--memory", "50%", "--", CUDA_DEVICE_MEMORY_LIMIT="4g")
    assert total(worker) == 2 * GIB
    assert Cache(pod.cache_path).used() == CONTEXT_BYTES


def test_caches_in_one_shared_directory_are_separate_quotas(pod):
    for name, size in ("a", 1), ("b", 2):
        worker = pod.worker(CUDA_DEVICE_MEMORY_SHARED_CACHE=pod.folder / f"{name}.cache",
                            CUDA_DEVICE_MEMORY_LIMIT=f"{size}g")
        assert total(worker) == size * GIB
    assert list(pod.folder.glob("*.ledger")) == []


def test_a_cache_with_another_ending_has_the_ledger_beside_it(pod):
    cache = pod.directory / "region"
    assert total(pod.worker(CUDA_DEVICE_MEMORY_SHARED_CACHE=cache, CUDA_DEVICE_MEMORY_LIMIT="2g")) == 2 * GIB
    assert sorted(os.listdir(pod.directory)) == ["region", "region.ledger"]
    assert Cache(cache).used() == CONTEXT_BYTES


def test_kai_makes_its_own_directory(pod):
    worker = pod.worker("sh", "-c", 'umask 077; exec "$@"', "sh", CUDA_DEVICE_MEMORY_SHARED_CACHE="",
                        CONTAINER_VGPU_MOUNT=pod.folder, POD_UID="9c", CONTAINER_NAME="app",
                        CUDA_DEVICE_MEMORY_LIMIT="2048m")
    assert total(worker) == 2 * GIB
    directory = pod.folder / "containers" / "9c_app"
    assert Cache(directory / "usage.cache").used() == CONTEXT_BYTES
    assert {path.name: path.stat().st_mode & 0o777 for path in [directory, *directory.iterdir()]} == {
        "9c_app": 0o777, "usage.cache": 0o666}


def test_a_file_that_is_no_cache_is_spared_and_never_means_no_limit(pod):
    pod.cache_path.write_text("precious")
    assert pod.worker(CUDA_DEVICE_MEMORY_LIMIT="2g")("cuda.code_of(cuda.start)") != 0
    assert pod.cache_path.read_text() == "precious" and os.listdir(pod.directory) == ["5d1c.cache"]
    assert f"cache file cannot hold the quota: {pod.cache_path} is not a" in pod.log.read_text()


@pytest.mark.parametrize("is_left_over, count", [(True, 1), (True, 30), (False, 30)])
def test_processes_that_start_at_once_share_the_one_file(pod, is_left_over, count):
    left = leave_as_hami_core(pod.cache_path) if is_left_over else None
    inode = left and pod.cache_path.stat().st_ino
    workers = [pod.worker(CUDA_DEVICE_MEMORY_LIMIT="2g") for _ in range(count)]
    gate = pod.folder / "gate"
    with open(gate, "w") as closed:
        fcntl.flock(closed, fcntl.LOCK_EX)
        for worker in workers:
            worker(f"import fcntl; gate = open({str(gate)!r})")
            worker.send("fcntl.flock(gate, fcntl.LOCK_SH); client = rm.Client(0); client.allocate(2 * MIB)")
    for worker in workers:
        worker.receive()
    gpu, cache = pod.status()["gpus"][0], left or Cache(pod.cache_path)
    assert (gpu["limit_bytes"], gpu["used_bytes"], len(gpu["processes"])) == (2 * GIB, count * 2 * MIB, count)
    assert (cache.limit(), cache.used(), cache.used(1)) == (2 * GIB, count * 2 * MIB, 0)
    assert not any(module for _, module, _, _ in cache.processes().values())
    assert os.listdir(pod.directory) == ["5d1c.cache"] and pod.log.read_text() == ""
    assert not left or pod.cache_path.stat().st_ino == inode


def test_a_cache_without_a_ledger_is_no_damage(pod):
    leave_as_hami_core(pod.cache_path)
    (pod.directory / ".cache").mkdir()
    result = pod.cli("metrics", "--dir", pod.directory.parent)
    assert "\ngpuquota_unreadable_ledgers 0\n" in result.stdout
    assert "5d1c" not in result.stdout + result.stderr
    (pod.directory / ".cache").rmdir()
    for subcommand in "status", "explain":
        for path in pod.cache_path, pod.directory:
            result = pod.cli(subcommand, path)
            assert result.returncode == 1 and "5d1c.cache holds no ledger" in result.stderr


def test_the_node_may_name_the_cache_or_the_directory(pod):
    assert refuses(pod.started(CUDA_DEVICE_MEMORY_LIMIT="1g"), GIB)
    for path in pod.cache_path, pod.directory:
        [quota] = json.loads(pod.cli("status", path, "--json").stdout)["quotas"]
        explained = json.loads(pod.cli("explain", path, "--json").stdout)["quota"]
        assert quota["name"] == explained["name"] == "5d1c" and explained["gpus"][0]["refusals"] > 0
    assert "no container's directory" in pod.cli("status", pod.folder).stderr


def test_a_cache_of_an_earlier_life_gives_way(pod):
    earlier = pod.started(CUDA_DEVICE_MEMORY_SHARED_CACHE=pod.directory / "0ld.cache",
                          CUDA_DEVICE_MEMORY_LIMIT="1g")
    assert total(pod.worker(CUDA_DEVICE_MEMORY_LIMIT="2g")) == 2 * GIB
    assert "several active quotas" in pod.cli("status", pod.directory).stderr
    earlier.kill()
    assert pod.cli("status", pod.directory).stdout.startswith("5d1c (active)")
    assert pod.hami_figures("hami_vgpu_memory_limit_bytes") == [2 * GIB]


def has_pacing_thread(worker):
    tasks = Path(f"/proc/{worker.process.pid}/task")
    return any(name.read_text() == "gpuquota\n" for name in tasks.glob("*/comm"))


@pytest.mark.parametrize("policy, switch", [("disable", 1), ("default", 0)])
def test_a_container_whose_pacing_is_turned_off_does_not_wait_for_the_monitor(pod, policy, switch):
    worker = pod.started(CUDA_DEVICE_SM_LIMIT=50, GPU_CORE_UTILIZATION_POLICY=policy)
    cache = Cache(pod.cache_path)
    cache["recent_kernel"], cache["utilization_switch"] = -1, switch
    worker(SPIN + "spin(2)")
    assert (cache["recent_kernel"], cache["utilization_switch"]) == (-1, switch)
    cache["recent_kernel"] = 0
    worker("spin(2)")
    assert cache["recent_kernel"] == 2


def hold_back(cache, *workers):
    """Tells the container to wait, and returns once a launch is waiting."""
    cache["recent_kernel"] = -1
    for worker in workers:
        worker.send("cuda.launch(cuda.function(), 1000)")
    wait_until(lambda: cache["utilization_switch"] > 1)


@pytest.mark.parametrize("share", [0, 50, 100])
def test_priorities_hold_with_any_share_while_the_monitor_runs(pod, share):
    worker = pod.started(CUDA_DEVICE_MEMORY_LIMIT="2g", CUDA_DEVICE_SM_LIMIT=share)
    cache = Cache(pod.cache_path)
    hold_back(cache, worker)
    for _ in range(3):
        cache["utilization_switch"] = 1  # all that a pass of the monitor writes while "wait" stands
        wait_until(lambda: cache["utilization_switch"] > 1)
    assert not worker.has_answered() and cache["recent_kernel"] == -1
    cache["recent_kernel"] = 0
    worker.receive()
    assert cache["recent_kernel"] == 2 and pod.log.read_text() == ""


def test_launches_continue_with_a_warning_once_the_monitor_has_stopped(pod):
    workers = [pod.started(CUDA_DEVICE_SM_LIMIT=50) for _ in range(2)]
    cache = Cache(pod.cache_path)
    hold_back(cache, *workers)
    cache["utilization_switch"] -= 21  # the heartbeat is in seconds
    for worker in workers:
        worker.receive()
    assert cache["recent_kernel"] == 2 and cache["utilization_switch"] != 0
    [line] = pod.log.read_text().splitlines()
    assert "HAMi's monitor" in line and "has not run for 20 s" in line


def test_a_container_without_a_share_shows_its_utilisation(pod):
    worker = pod.started(CUDA_DEVICE_MEMORY_LIMIT="2g")
    assert pod.hami_figures("hami_container_last_kernel_elapsed_seconds") == []
    started = time.time()
    worker(SPIN)
    spin_until(worker, lambda: Cache(pod.cache_path).sm_util() > 0)
    [elapsed] = pod.hami_figures("hami_container_last_kernel_elapsed_seconds")
    assert has_pacing_thread(worker) and 0 <= elapsed <= time.time() - started + 2


@pytest.mark.parametrize("share", [0, 50])
def test_with_timing_off_only_a_share_brings_the_thread(pod, share):
    assert pod.cli("bake", pod.library, "GPUQUOTA_TIMING=off").returncode == 0
    worker = pod.started(CUDA_DEVICE_MEMORY_LIMIT="2g", CUDA_DEVICE_SM_LIMIT=share)
    worker(SPIN + "spin(30)")
    if share:
        wait_until(lambda: has_pacing_thread(worker))
    assert has_pacing_thread(worker) == bool(share) == bool(Cache(pod.cache_path).last_kernel_time())


def test_launches_show_in_the_cache_and_wait_for_the_monitor(pod):
    worker = pod.started(CUDA_DEVICE_MEMORY_LIMIT="2g", CUDA_DEVICE_SM_LIMIT=90, CUDA_TASK_PRIORITY=3)
    worker(SPIN)
    cache, started = Cache(pod.cache_path), time.time()
    cache["recent_kernel"] = -1
    worker.send("cuda.launch(cuda.function(), 1000)")
    assert not poll(worker.has_answered, timeout=0.5)
    assert (cache["recent_kernel"], cache.last_kernel_time()) == (-1, 0)
    cache["recent_kernel"] = 0
    worker.receive()
    assert (cache["recent_kernel"], cache["priority"]) == (2, 3)
    assert started - 2 <= cache.last_kernel_time() <= time.time()
    spin_until(worker, lambda: 0 < cache.sm_util() <= 100)


@pytest.mark.parametrize("policy, switch, is_paced", [
    ("default", 1, True), ("default", 0, False), ("FORCE", 0, True), ("disable", 1, False)])
def test_the_policy_and_the_monitor_decide_whether_the_share_holds(pod, policy, switch, is_paced):
    worker = pod.started(CUDA_DEVICE_SM_LIMIT=10, GPU_CORE_UTILIZATION_POLICY=policy)
    Cache(pod.cache_path)["utilization_switch"] = switch

    def has_waited():
        return pod.status()["gpus"][0]["wait_seconds"] > 0

    worker(SPIN)
    if is_paced:
        spin_until(worker, has_waited)
    else:
        worker("spin(30)")
    assert worker.finish() == 0 and has_waited() == is_paced


def test_warn_mode_refuses_nothing_and_records_the_overrun(pod):
    worker = pod.started(CUDA_DEVICE_MEMORY_LIMIT="1g", GPUQUOTA_MODE="warn")
    assert not refuses(worker, GIB)
    gpu = pod.status()["gpus"][0]
    assert (gpu["refusals"], gpu["overruns"], gpu["peak_bytes"] - gpu["limit_bytes"]) == (0, 1, CONTEXT_BYTES)
    assert "warning: over the limit" in pod.log.read_text()


def test_headroom_adds_to_the_limit(pod):
    worker = pod.started(CUDA_DEVICE_MEMORY_LIMIT="1g", GPUQUOTA_HEADROOM="518M")
    assert not refuses(worker, GIB) and refuses(worker, 2 * MIB)
    assert Cache(pod.cache_path).limit() == GIB + CONTEXT_BYTES


def test_baked_defaults_apply_and_variables_beat_them(pod):
    assert pod.cli("bake", pod.library, "GPUQUOTA_MODE=warn", "headroom=1G").returncode == 0
    assert json.loads(pod.cli("bake", pod.library, "--json").stdout)["defaults"] == [
        "GPUQUOTA_MODE=warn", "headroom=1G"]
    for prefix in [], [CLI, "run", "--"]:
        worker = pod.worker(*prefix, CUDA_DEVICE_MEMORY_LIMIT="1g")
        assert total(worker) == 2 * GIB and not refuses(worker, 2 * GIB)
        worker.finish()
    worker = pod.worker(CUDA_DEVICE_MEMORY_LIMIT="1g", GPUQUOTA_MODE="enforce", GPUQUOTA_HEADROOM="0")
    assert total(worker) == GIB and refuses(worker, GIB)
    assert pod.cli("bake", pod.library, "--clear").returncode == 0
    assert pod.library.read_bytes() == LIBRARY.read_bytes()


@pytest.mark.parametrize("setting, cause", [
    ("mode=wran", "enforce or warn"), ("warn", "NAME=value"), ("memory=4G", "cannot be baked"),
    ("ledger=/tmp/x", "cannot be baked"),
    ("headrom=1G", "did you mean GPUQUOTA_HEADROOM"), ("ledger=/" + "x" * 1100, "1023 bytes")])
def test_bake_refuses_bad_settings_and_leaves_the_file(pod, setting, cause):
    result = pod.cli("bake", pod.library, setting)
    assert result.returncode == 2 and cause in result.stderr
    assert pod.library.read_bytes() == LIBRARY.read_bytes()


def test_bake_refuses_another_file(pod):
    pod.library.write_text("HAMi-core, say")
    result = pod.cli("bake", pod.library, "mode=warn")
    assert result.returncode == 1 and "is not gpuquota's library" in result.stderr


POD_VARIABLES = {"CUDA_DEVICE_MEMORY_LIMIT_0": "2048m",
                 "CUDA_DEVICE_MEMORY_SHARED_CACHE": "/tmp/vgpu/5d1c.cache"}
ON_THE_NODE = "/run/containers/0f3a_main"


def mount_as_a_scheduler_does(host):
    host.check(f"mkdir -p /tmp/vgpu {ON_THE_NODE} && chmod 777 {ON_THE_NODE} && "
               f"mount --bind {ON_THE_NODE} /tmp/vgpu && cp /stage/libgpuquota.so /stage/libvgpu.so")
    host.preload("/stage/libvgpu.so")


def test_override_file_and_fallback_cache(tmp_path):
    with PrivateHost(tmp_path) as host:
        host.preload()
        host.write("/overrideEnv", "CUDA_DEVICE_MEMORY_LIMIT=5g\nOTHER=1\n\nCUDA_DEVICE_MEMORY_LIMIT=3g\r\n")
        assert host.total(env={"CUDA_DEVICE_MEMORY_LIMIT": "8g"}) == 3072
        assert host.total("env -i", user="alice") == 3072
        assert Cache(host.path("/tmp/cudevshr.cache")).limit() == 3 * GIB
        assert not host.path("/tmp/cudevshr.ledger").exists()


def test_a_pods_limit_survives_ssh_env_i_and_sudo(tmp_path):
    with PrivateHost(tmp_path) as host:
        mount_as_a_scheduler_does(host)
        assert host.total(host.start_sshd("alice", POD_VARIABLES) + " 'umask 077;'") == 2048
        assert sorted(os.listdir(host.path(ON_THE_NODE))) == ["5d1c.cache"]
        assert host.total("env -i", "bob", POD_VARIABLES) == 2048
        host.allow_sudo("bob")
        assert host.total("sudo", "bob", POD_VARIABLES) == 2048


def test_the_first_process_of_a_pod_may_have_lost_the_variables(tmp_path):
    with PrivateHost(tmp_path, POD_VARIABLES) as host:
        mount_as_a_scheduler_does(host)
        assert host.total() == 2048


def test_the_exporters_manifest_finds_each_schedulers_containers(tmp_path):
    manifest = (ROOT / "deploy" / "kubernetes" / "exporter.yaml").read_text()
    places = " ".join(f"--dir {place}" for place in re.findall(r"- --dir\n +- (\S+)", manifest))
    uid = "0f3a1c52-7d1e-4b7a-9c55-2f1f6a0d8e1"
    with PrivateHost(tmp_path) as host:
        host.hide("/usr/local")
        host.preload()
        for digit, (pod_name, folder) in enumerate([("hami", "vgpu"), ("volcano", "vgpu/vgpu")]):
            directory = f"/usr/local/{folder}/containers/{uid}{digit}_main"
            host.check(f"mkdir -p {directory} /var/log/pods/team_{pod_name}_{uid}{digit}/main")
            host.worker(env={**POD_VARIABLES, "CUDA_DEVICE_MEMORY_SHARED_CACHE": f"{directory}/a.cache"})(
                "cuda.start()")
        host.write("/etc/ld.so.preload", "")
        as_in_the_pod = "setpriv --bounding-set=-all,+sys_ptrace"
        text = host.check(f"{as_in_the_pod} /stage/gpuquota metrics {places} --hami-names")
    used = re.findall(r'^hami_vgpu_memory_used_bytes{.*\bpod="(\w+)".*} ([1-9]\d*)$', text, re.MULTILINE)
    assert sorted(used) == [("hami", str(CONTEXT_BYTES)), ("volcano", str(CONTEXT_BYTES))]
