"""gpuquota doctor passes where a limit holds, fails with the cause where it would not, and leaves no mark."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import GIB, MIB
from harness.deploy import copy_libraries
from harness.host import BOB, STAGED_CLI, STAGED_LIBRARY, PrivateHost
from harness.ledger import ledger_path
from harness.machine import NEW_PID_NAMESPACE, hold, preloading
from harness.needs import needs_namespaces
from harness.paths import CLI, LIBRARY, PROGRAMS, SANITIZER_RUNTIME, SIMULATOR
from harness.process import TIMEOUT, wait_until


def findings(done):
    report = json.loads(done.stdout)
    assert report["ok"] == (done.returncode == 0) and done.returncode in (0, 1)
    return [f"{check['status']} {check['name']}: {check['message']}" for check in report["checks"]]


def doctor(machine, *prefix, **env):
    return machine.run(*prefix, CLI, "doctor", "--json", env=env)


def in_quota(*options):
    return [CLI, "run", "--name", "q", *options, "--"]


def passes(done, *patterns):
    assert done.returncode == 0, done.stdout
    for pattern in patterns:
        assert any(re.match(pattern, line) for line in findings(done)), done.stdout


def fails(done, pattern):
    assert done.returncode == 1, done.stdout
    assert any(re.match(f"failed {pattern}", line) for line in findings(done)), done.stdout


def broken_driver(folder, library, entry):
    """A prefix that puts programs/broken_driver.c first on the search path, under this name."""
    shutil.copy(PROGRAMS / f"libbroken_{entry}.so", folder / library)
    return ["sh", "-c", 'LD_LIBRARY_PATH="$0:$LD_LIBRARY_PATH" exec "$@"', folder]


@pytest.mark.parametrize("driver", ["515", "535", "580"])
def test_outside_a_quota_it_proves_a_temporary_one(new_machine, driver):
    machine = new_machine("--driver", driver)
    passes(doctor(machine), *(f"ok enforcement: GPU {gpu}: counted 526 MiB" for gpu in (0, 1)))
    assert machine.gpu()["peak"] == 526 * MIB and machine.used() == 0
    assert list(ledger_path().parent.iterdir()) == []


def test_inside_a_quota_it_leaves_no_mark(machine):
    job = machine.job("2G")
    hold(job, 1000)
    terms = machine.quota()["memory_limits"]
    done = doctor(machine, *in_quota())
    passes(done, "ok limit: GPU 0: 2 GiB", "ok enforcement: GPU 0: counted 8 MiB",
           f"ok ledger: .*{ledger_path()}")
    assert done.stderr == "" and machine.quota()["memory_limits"] == terms
    account = machine.account()
    assert (account["refusals"], account["driver_failures"]) == (0, 0)
    assert account["peak_bytes"] == machine.agreed() + 8 * MIB
    assert sorted(path.name for path in ledger_path().parent.iterdir()) == ["q.ledger", "q.ledger.so"]
    assert job("cuda.code_of(cuda.alloc, GIB)") == 2


def test_a_full_quota_is_no_failure_and_gets_no_refusal(machine):
    hold(machine.job("1G"), 500)
    passes(doctor(machine, *in_quota()), "warning enforcement: GPU 0: only 6 MiB is free", "ok limit: GPU 0")
    assert machine.account()["refusals"] == 0


def test_as_a_containers_first_process(machine, tmp_path):
    ledger = tmp_path / "container.ledger"
    done = doctor(machine, *preloading(LIBRARY), GPUQUOTA_LEDGER=str(ledger), GPUQUOTA_MEMORY="25%")
    passes(done, "ok limit: GPU 1: 3.94 GiB", "ok enforcement: GPU 1")
    assert machine.preloaded(LEDGER=ledger)("cuda.start(); cuda.code_of(cuda.alloc, 4 * GIB)") == 2


def test_in_a_hami_pod(machine, tmp_path):
    library = shutil.copy(LIBRARY, tmp_path / "libvgpu.so")
    done = doctor(machine, *preloading(library), CUDA_DEVICE_MEMORY_LIMIT="3000m",
                  CUDA_DEVICE_MEMORY_SHARED_CACHE=f"{tmp_path}/one.cache")
    passes(done, "ok library: .*libvgpu.so", "ok limit: GPU 0: 2.93 GiB", "ok enforcement: GPU 0")
    assert machine.account(tmp_path / "one.cache")["refusals"] == 0


def test_nested_quotas_are_all_tested(machine):
    done = doctor(machine, *in_quota("--memory", "1G"), CLI, "run", "--name", "inner", "--memory", "2G", "--")
    passes(done, "ok limit: GPU 0: 1 GiB", "ok ledger: .*/q.ledger", "ok ledger: .*/inner.ledger")


@needs_namespaces
@pytest.mark.parametrize("driver", ["525", "550", "580"])
def test_in_a_pid_namespace(new_machine, driver):
    passes(doctor(new_machine("--driver", driver), *NEW_PID_NAMESPACE), "ok enforcement: GPU 0")


def test_a_quota_without_a_limit_gets_a_warning(machine):
    passes(doctor(machine, *in_quota("--memory", "0=1G")), "ok limit: GPU 0",
           "warning limit: GPU 1: .*no memory limit")


@pytest.mark.parametrize("env, cause", [
    ({"GPUQUOTA_MEMORY": "4G"}, "library: .*not loaded"),
    ({"GPUQUOTA_MEMORY": "lots"}, 'settings: GPUQUOTA_MEMORY "lots"'),
    ({"CUDA_DEVICE_MEMORY_LIMIT_0": "4096m"}, "library: .*not loaded"),
    ({"CUDA_DEVICE_MEMORY_LIMIT_0": "lots"}, "settings: CUDA_DEVICE_MEMORY_LIMIT_0"),
    ({"GPUQUOTA_DIR": "/proc/none"}, "ledger: cannot create the quota directory"),
    ({"CUDA_VISIBLE_DEVICES": ""}, "enforcement: starting CUDA failed"),
])
def test_bad_surroundings(machine, env, cause):
    fails(doctor(machine, **env), cause)


def test_a_preload_that_names_no_file(machine):
    fails(doctor(machine, *preloading("/nowhere/libgpuquota.so")), "library: .*not loaded.*/nowhere")


@pytest.mark.parametrize("policy", ["fail", "allow"])
def test_a_damaged_ledger(machine, tmp_path, policy):
    (tmp_path / "bad.ledger").write_text("garbage")
    done = doctor(machine, *preloading(LIBRARY), GPUQUOTA_LEDGER=f"{tmp_path}/bad.ledger",
                  GPUQUOTA_MEMORY="1G", GPUQUOTA_ON_ERROR=policy)
    fails(done, "ledger: .*is not a gpuquota ledger")


def test_warn_mode_does_not_hold(machine):
    fails(doctor(machine, *in_quota("--memory", "1G"), GPUQUOTA_MODE="warn"), "limit: .*only warns")


def test_a_newer_driver_is_judged_by_the_proof(new_machine):
    passes(doctor(new_machine("--driver", "620.10")), "warning driver: .*newer", "ok enforcement")
    changed = new_machine("--driver", "620.10", "--grow-alloc", "8")
    fails(doctor(changed), "enforcement: .*cannot read")
    assert doctor(changed, *in_quota("--memory", "1G"), GPUQUOTA_ON_ERROR="allow").returncode == 1


def test_memory_that_passes_the_library_unseen(machine):
    """Without its preload, the simulator's libcuda reaches the driver by a way of its own."""
    fails(doctor(machine, "env", "-u", "LD_PRELOAD"), "enforcement: GPU 0")


def test_mps(machine, tmp_path):
    passes(doctor(machine, CUDA_MPS_PIPE_DIRECTORY=str(tmp_path)))
    os.mkfifo(tmp_path / "control")
    passes(doctor(machine, CUDA_MPS_PIPE_DIRECTORY=str(tmp_path)), "warning platform: .*MPS",
           "ok enforcement")


def test_wsl(host):
    host.write("/tmp/release", "5.15.153.1-microsoft-standard-WSL2\n")
    host.check("mount --bind /tmp/release /proc/sys/kernel/osrelease")
    fails(host.cli("doctor", "--json"), "platform: this is WSL")


@pytest.mark.parametrize("library, function, check", [("libnvidia-ml.so.1", "nvmlInit_v2", "driver: NVML"),
                                                      ("libcuda.so.1", "cuInit", "enforcement: CUDA")])
def test_a_driver_that_hangs(machine, tmp_path, library, function, check):
    note, seconds = tmp_path / "pid", 1
    while True:
        done = machine.run(*broken_driver(tmp_path, library, function), CLI, "doctor", "--json",
                           "--timeout", seconds, env={"BROKEN_DRIVER_PID": note})
        if note.exists() and note.read_text():
            break
        seconds *= 2  # on a slow machine, the time was up before the call that hangs
        assert seconds < TIMEOUT, done.stdout
    fails(done, f"{check} gave no answer within {seconds} s")
    command_line = Path(f"/proc/{note.read_text()}/cmdline")
    wait_until(lambda: not subprocess.run(["cat", command_line], capture_output=True).stdout)
    assert list(ledger_path().parent.iterdir()) == []


def test_a_driver_that_crashes(machine, tmp_path):
    fails(doctor(machine, *broken_driver(tmp_path, "libnvidia-ml.so.1", "nvmlInit_v2")),
          "driver: the check crashed in NVML")


def test_checks_that_never_ran_have_not_passed(machine, tmp_path):
    fails(doctor(machine, *broken_driver(tmp_path, "libnvidia-ml.so.1", "nvmlInit_v2"),
                 BROKEN_DRIVER_EXITS="1"), r"driver: the check crashed in NVML \(it exited\)")


def test_warn_mode_would_not_hold_in_a_new_quota(machine):
    fails(doctor(machine, GPUQUOTA_MODE="warn"), "settings: the mode is warn")


@pytest.mark.parametrize("options", [["--gpus", "1", "--mig", "0=6G,6G"], ["--unified"], ["--no-tags"]])
def test_other_kinds_of_gpu_pass_inside_and_outside_a_quota(new_machine, options):
    machine = new_machine(*options)
    passes(doctor(machine), "ok enforcement")
    passes(doctor(machine, *in_quota("--memory", "3G")), "ok limit: .*3 GiB", "ok enforcement")
    fails(doctor(machine, *in_quota("--memory", "3G"), GPUQUOTA_MODE="warn"), "limit: .*only warns")


def test_a_limit_that_the_card_or_the_cgroup_undercuts_gets_a_warning(machine, new_machine):
    passes(doctor(machine, *in_quota("--memory", "100G")), "warning limit: .*holds nothing back")
    capped = new_machine("--driver", "615", "--cgroup-limit", "3000M")
    passes(doctor(capped, *in_quota("--memory", "4G")), "warning limit: .*2.93 GiB.*cgroup", "ok enforcement")


def test_gaps_in_a_limit_get_warnings(machine):
    passes(doctor(machine, GPUQUOTA_MEMROY="1G"), "warning settings: GPUQUOTA_MEMROY")
    passes(doctor(machine, *in_quota("--memory", "1G"), GPUQUOTA_MANAGED="ignore"),
           "warning limit: .*managed memory")
    assert machine.cli("run", "--", CLI, "doctor").stdout.endswith("read the warnings above.\n")
    ledger_path("bad").write_text("garbage")
    passes(doctor(machine), "warning capacity: .*bad.ledger")


@pytest.mark.parametrize("text, cause", [
    ("[user alcie]\nmemory = 4G\n", "alcie"),
    ("[user bob]\nmemroy = 4G\n", "MEMROY"),
    (f"[user bob]\nmemory = 4G\n[user {BOB}]\nmemory = 8G\n", "line"),
])
def test_the_config_file_is_checked_for_every_user(host, text, cause):
    host.write("/etc/gpuquota.conf", f"[users]\nmemory = 2G\n{text}")
    host.preload()
    for user, code in (None, 2), ("alice", 0):
        fails(host.cli("doctor", "--json", user=user), f"config: .*{cause}")
        done = host.cli("status", user=user)
        assert done.returncode == code and re.search(f"gpuquota.conf.*{cause}", done.stderr, re.I)
    done = host.cli("status", "--json")  # as a script of root's calls it
    assert done.returncode == 0 and re.search(cause, done.stderr)


@pytest.mark.parametrize("change, cause", [
    ("rm /etc/ld.so.preload", "not in force: /etc/ld.so.preload: No such file"),
    ("sed -i '1s/^/# /' /etc/ld.so.preload", "names no libgpuquota.so that loads"),
    ("sed -i '1s/stage/gone/' /etc/ld.so.preload", "names no libgpuquota.so that loads"),
    (r"sed -i '1s/$/\r/' /etc/ld.so.preload", "names no libgpuquota.so that loads"),
    ("sed -i '1c /stage/sim/libcuda.so.1' /etc/ld.so.preload", "names no libgpuquota.so that loads"),
    ("sed -i '1s|^/||' /etc/ld.so.preload", "give its full path"),
    ("chmod 600 /etc/ld.so.preload", r"chmod a\+r /etc/ld.so.preload"),
    ("chmod 600 /etc/gpuquota.conf", r"chmod a\+r /etc/gpuquota.conf"),
    (f"chmod 750 {STAGED_LIBRARY}", rf"chmod a\+r {STAGED_LIBRARY}"),
    (f"chmod 700 /root; cp {STAGED_LIBRARY} /root; ln -sf /root/libgpuquota.so /stage", r"chmod a\+x /root$"),
    ("sed -i '1i mode = warn' /etc/gpuquota.conf", "mode = warn"),
    ("sed -i '2i mode = warn' /etc/gpuquota.conf", r"mode = warn for \[users\]"),
])
def test_limits_that_are_not_in_force_for_everyone(host, change, cause):
    host.write("/etc/gpuquota.conf", "[users]\nmemory = 2G\n[user root]\nmemory = none\n")
    host.preload()
    passes(host.cli("doctor", "--json"), "ok config: .*in force")
    host.check(change)
    fails(host.cli("doctor", "--json"), f"config: .*{cause}")
    fails(host.cli("run", "--memory", "1G", "--", STAGED_CLI, "doctor", "--json"), "config: ")


@pytest.mark.parametrize("line, warning", [
    ("mode = warn", f"mode = warn for user {BOB}"), ("memory = 7=1G", f"user {BOB} a limit for GPU 7"),
    ("memory = GPU-ffff=1G", "a limit for GPU GPU-ffff")])
def test_another_users_limit_that_holds_nothing_back(host, line, warning):
    host.write("/etc/gpuquota.conf", f"[users]\nmemory = 2G\n[user bob]\n{line}\n")
    host.preload()
    passes(host.cli("doctor", "--json"), f"warning config: .*{warning}")


def test_a_config_file_that_is_a_broken_link_is_no_missing_one(host):
    host.check("ln -s /unmounted/gpuquota.conf /etc/gpuquota.conf")
    host.preload()
    fails(host.cli("doctor", "--json"), "config: cannot read /etc/gpuquota.conf")
    assert "cannot read /etc/gpuquota.conf" in host.shell("/stage/total", "alice").stderr


def test_a_config_file_without_limits_needs_no_preload(host):
    host.write("/etc/gpuquota.conf", "compute_policy = burst\n")
    passes(host.cli("doctor", "--json"), "ok config: .*sets no limit")


def test_text_ends_with_the_verdict(machine):
    assert machine.cli("doctor").stdout.endswith("would hold.\n")
    done = machine.cli("doctor", env={"GPUQUOTA_MEMORY": "1G"})
    assert done.returncode == 1 and re.search(r"^failed +library ", done.stdout, re.M)
    assert done.stdout.endswith("cannot be relied on here.\n")
    assert machine.cli("doctor", "--timeout", "soon").returncode == 2


def test_under_the_config_file_and_ld_so_preload_as_another_user(tmp_path):
    with PrivateHost(tmp_path, sanitized=True) as host:
        host.write("/etc/gpuquota.conf", "GPUQUOTA_MEMORY=3G\n")
        fails(host.cli("doctor", "--json", user="alice"), "library: .*not loaded")
        host.preload(SANITIZER_RUNTIME, STAGED_LIBRARY)
        passes(host.cli("doctor", "--json", user="alice"), "ok limit: GPU 0: 3 GiB", "ok enforcement")
        gpus = host.quota("gpuquota-system")["gpus"]
        assert [(gpu["limit_bytes"], gpu["refusals"]) for gpu in gpus] == [(3 * GIB, 0)] * 2


def test_in_a_bare_image(tmp_path):
    """Nothing but libc, the driver, the two files, /proc and a /tmp."""
    with PrivateHost(tmp_path, sanitized=True) as host:
        host.check("mkdir /image /image/proc /image/tmp && mount -t proc proc /image/proc && cd /stage && "
                   "cp -a gpuquota libgpuquota.so gpuquota-sim sim /image")
        for program in CLI, LIBRARY, SIMULATOR:
            copy_libraries(program, host.path("/image"))
        for prefix in [], ["/gpuquota", "run", "--memory", "1G", "--"]:
            done = host.run("chroot", "/image", "/gpuquota-sim", "--", *prefix, "/gpuquota", "doctor",
                            "--json")
            passes(done, "ok enforcement: GPU 1")


@pytest.mark.parametrize("driver, idle, status, words", [
    ("595", "1h", "ok", "can suspend"), ("550", "none", "ok", "cannot suspend"),
    ("550", "1h", "warning", "idle_suspend has no effect")])
def test_it_says_whether_the_driver_can_suspend(new_machine, driver, idle, status, words):
    result = new_machine("--driver", driver).cli("doctor", "--json", env={"GPUQUOTA_IDLE_SUSPEND": idle})
    [check] = [check for check in json.loads(result.stdout)["checks"] if check["name"] == "suspend"]
    assert check["status"] == status and words in check["message"]
