"""gpuquota run and status as commands: settings, bad input, signals, exit codes, names and clean-up."""

import contextlib
import os
import pty
import re
import shutil
import signal
import subprocess

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, rm
from harness.ledger import ledger_path
from harness.machine import NEW_PID_NAMESPACE, preloading
from harness.needs import needs_namespaces
from harness.paths import CLI, LIBRARY, PROGRAMS
from harness.process import TIMEOUT, wait_until


def gpuquota(*words, program=CLI, **run):
    return subprocess.run([program, *map(str, words)], capture_output=True, text=True, timeout=TIMEOUT, **run)


@contextlib.contextmanager
def start(script, *prefix):
    """A shell script under `run`, once it has printed a line."""
    with subprocess.Popen([*prefix, CLI, "run", "--", "sh", "-c", script], start_new_session=True,
                          stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_help_version_and_mistaken_subcommands():
    assert re.fullmatch(r"gpuquota \d+\.\d+\.\d+\n", gpuquota("--version").stdout)
    for subcommand in "run", "status", "devices":
        assert f"\n  {subcommand} " in gpuquota("--help").stdout
        assert gpuquota(subcommand, "--help").stdout.startswith(f"Usage: gpuquota {subcommand}")
        assert gpuquota("help", subcommand).stdout == gpuquota(subcommand, "--help").stdout
    for words, hint in ([], "Usage"), (["stauts"], "status"), (["status", "--jsn"], "--jsn"):
        result = gpuquota(*words)
        assert (result.returncode, result.stdout) == (2, "") and hint in result.stderr


@pytest.mark.parametrize("size, expected", [
    ("4g", 4 * GIB), (" '4 GiB' ", 4 * GIB), ("1.5G", 1536 * MIB), ("4096m", 4 * GIB), ("25%", 4032 * MIB)])
def test_sizes_as_people_type_them(machine, size, expected):
    assert machine.job(size)("rm.Client().heap_info()[0]") == expected


@pytest.mark.parametrize("words, cause", [
    (["--memory", "-1"], "negative"), (["--memory", "4,5G"], "comma"), (["--memory", "4X"], "not a unit"),
    (["--memory", ""], "empty"), (["--memory", "9" * 30 + "G"], "too large"),
    (["--memory", "4096"], "no unit"), (["--memory", "0"], "zero"),
    (["--memory", "7=4G"], "no GPU 7"), (["--memory", "GPU-0123456=4G"], "no GPU GPU-0123456"),
    (["--memory", "1G", "--memory", "2G"], "already 1 GiB"), (["--compute", "101"], "1 to 100"),
    (["--name", ""], "1 to 64"), (["--name", "x" * 65], "1 to 64"), (["--nonsense"], "no option --nonsense")])
def test_bad_input_is_named_and_nothing_is_run(machine, words, cause):
    result = machine.cli("run", *words, "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    [line] = result.stderr.splitlines()
    assert cause in line
    assert os.listdir(os.environ["GPUQUOTA_DIR"]) == []


@pytest.mark.parametrize("name, value", [
    ("MEMORY", "lots"), ("ON_ERROR", "maybe"), ("DIR", "relative"), ("DIR", "/dev/null/quotas")])
def test_a_bad_variable_is_named_and_nothing_is_run(machine, name, value):
    result = machine.cli("run", "--", "echo", "ran", env={f"GPUQUOTA_{name}": value})
    assert (result.returncode, result.stdout) == (125, "")
    assert f"GPUQUOTA_{name}" in result.stderr and value in result.stderr


def test_an_unknown_variable_gets_one_warning_with_the_nearest_name(machine):
    for job in machine.job("1G", env={"GPUQUOTA_MEMROY": "4G"}), machine.preloaded(MEMROY="4G"):
        job("cuda.start()")
        [line] = job.stderr()
        assert "GPUQUOTA_MEMROY" in line and "GPUQUOTA_MEMORY?" in line


def test_a_gpu_left_without_a_limit_gets_a_warning(machine):
    assert "GPU 1 has no limit" in machine.cli("run", "--memory", "0=1G", "--", "true").stderr
    assert "has no limit" not in machine.cli("run", "--memory", "0=1G", "--memory", "2G", "--", "true").stderr


@pytest.mark.parametrize("command, status", [
    (["true"], 0), (["sh", "-c", "exit 42"], 42), (["sh", "-c", "kill -TERM $$"], -signal.SIGTERM),
    (["sh", "-c", "kill -KILL $$"], -signal.SIGKILL), (["/no/such/program"], 127),
    (["/dev/null"], 126), ([], 125)])
def test_run_exits_as_the_command_did(command, status):
    assert gpuquota("run", "--memory", "1G", "--", *command).returncode == status


def test_the_command_gets_its_arguments_input_and_signal_state_unchanged():
    def unusual():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    command = ["grep", "-hE", "--color=never", "^Sig[BI]|^Umask|a b", "/proc/self/status", "-"]
    bare = gpuquota(*command[1:], program="grep", input="a b\n", preexec_fn=unusual)
    assert gpuquota("run", *command, input="a b\n", preexec_fn=unusual).stdout == bare.stdout
    assert "SigIgn" in bare.stdout and "a b" in bare.stdout


@pytest.mark.parametrize("name", ["TERM", "HUP", "USR1", "USR2", "WINCH"])
def test_signals_are_passed_on(name):
    with start(f"trap 'exit 7' {name}; echo; while :; do sleep 0.02; done") as process:
        process.send_signal(getattr(signal, "SIG" + name))
        assert process.wait(TIMEOUT) == 7


def test_the_terminals_interrupt_reaches_the_command_and_spares_run():
    pid, terminal = pty.fork()
    if not pid:
        os.execv(CLI, [CLI, "run", "sh", "-c", "trap 'exit 7' INT; echo; while :; do sleep 0.02; done"])
    os.read(terminal, 100)
    os.write(terminal, b"\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    os.close(terminal)


@needs_namespaces
def test_as_pid_1_it_reaps_orphans_and_passes_signals_on():
    script = """
        orphan=$(sh -c 'true & echo $!'); while [ -e /proc/$orphan ]; do sleep 0.02; done
        echo; echo $PPID; (kill -TERM $PPID; sleep 100) & wait"""
    with start(script, *NEW_PID_NAMESPACE) as process:
        assert process.stdout.readline() == "1\n"
        assert process.wait(TIMEOUT) == 128 + signal.SIGTERM


def test_a_live_name_keeps_its_limit_and_an_ended_one_takes_a_new_one(machine):
    job = machine.job("1G")
    job("cuda.start()")
    result = machine.cli("run", "--name", "q", "--memory", "2G", "--", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "") and "gpuquota set q" in result.stderr
    assert machine.job()("rm.Client().heap_info()[:2]") == (GIB, GIB - CONTEXT_BYTES)
    for worker in machine.workers:
        worker.finish()
    assert machine.job("2G")("rm.Client().heap_info()[0]") == 2 * GIB


def test_runs_that_start_at_once_share_one_quota(machine):
    jobs = [machine.job("8M") for _ in range(8)]
    assert sorted(job("rm.status_of(rm.Client().allocate, 2 * MIB)") for job in jobs) == [0] * 4 + [0x51] * 4
    assert machine.agreed() == 8 * MIB


def test_odd_names_and_commands_stay_text(machine):
    name = '../a b:"ü"\\'
    machine.job("1G", name=name, inside=["sh", "-c", 'exec "$@"', "\x1b[2J\n"])("cuda.start()")
    [quota] = machine.json("status")["quotas"]
    assert quota["name"] == name and "?[2J?" in quota["command"]
    assert os.path.dirname(quota["ledger"]) == os.environ["GPUQUOTA_DIR"]


def test_no_variable_of_a_childs_lifts_the_limit(machine, tmp_path):
    lifted = ["GPUQUOTA_MEMORY=8G", f"GPUQUOTA_LEDGER={tmp_path}/mine", "GPUQUOTA_MODE=warn"]
    for changes in lifted, ["-u", "GPUQUOTA_LEDGER", "-u", "GPUQUOTA_DIR"]:
        job = machine.job("1G", inside=["env", *changes])
        assert job("rm.status_of(rm.Client().allocate, 2 * GIB)") == rm.NO_MEMORY


def test_a_daemon_keeps_the_quota_after_run_has_gone(machine):
    daemon = machine.worker(CLI, "run", "--memory", "1G", "--", "sh", "-c", 'exec 9<&0; "$@" <&9 &', "sh")
    assert daemon.process.wait(TIMEOUT) == 0
    assert machine.cli("run", "true").returncode == 0
    assert daemon("c = rm.Client(); [rm.status_of(c.allocate, GIB) for _ in range(2)]") == [0, rm.NO_MEMORY]
    [quota] = machine.json("status")["quotas"]
    assert quota["active"] and quota["gpus"][0]["used_bytes"] == GIB
    daemon.process.stdin.close()
    wait_until(lambda: not machine.quota(quota["name"])["active"])


def test_old_quotas_are_cleaned_up_and_live_ones_are_not(machine):
    machine.job("1G", name="live")("cuda.start()")
    for name in "old", "recent":
        gpuquota("run", "--name", name, "true")
    for name in "old", "live":
        os.utime(ledger_path(name), (0, 0))
    gpuquota("run", "true")
    assert {name.split(".")[0] for name in os.listdir(os.environ["GPUQUOTA_DIR"])} == {"live", "recent"}


def test_commands_that_cannot_be_limited_get_a_warning(tmp_path):
    setuid, script = tmp_path / "setuid", tmp_path / "script"
    shutil.copy(shutil.which("true"), setuid)
    setuid.chmod(0o4755)
    script.write_text(f"#!{PROGRAMS / 'static'}\n")
    script.chmod(0o755)
    for command, cause in (PROGRAMS / "static", "statically"), (script, "statically"), (setuid, "setuid"):
        result = gpuquota("run", "--memory", "1G", "--", command)
        assert result.returncode == 0 and cause in result.stderr and "cannot be limited" in result.stderr
    assert "cannot be limited" not in gpuquota("run", "--memory", "1G", "--", "true").stderr


@pytest.mark.parametrize("content, cause", [
    (None, "cannot find"), (lambda: b"text", "does not load"),
    (lambda: LIBRARY.read_bytes()[:5000], "does not load"),
    (lambda: (PROGRAMS / "libneighbour.so").read_bytes(), "not gpuquota's library")])
def test_a_library_that_cannot_load_stops_the_run(tmp_path, content, cause):
    if content:
        (tmp_path / LIBRARY.name).write_bytes(content())
    result = gpuquota("run", "--memory", "1G", "--", "echo", "ran", program=shutil.copy(CLI, tmp_path))
    assert (result.returncode, result.stdout) == (125, "") and cause in result.stderr


def test_status_shows_limit_use_peak_refusals_and_processes(machine):
    assert "No quotas" in machine.cli("status").stdout
    job = machine.job("2G", env={"RANK": "3"})
    job("cuda.start(); cuda.free(cuda.alloc(GIB))")
    pid = job("rm.status_of(rm.Client().allocate, 2 * GIB); os.getpid()")
    text = machine.cli("status").stdout
    assert "518 MiB used of 2 GiB, peak 1.51 GiB, 1 refused" in text and f" {pid} " in text
    account = machine.account()
    assert (account["limit_bytes"], account["free_bytes"]) == (2 * GIB, 2 * GIB - CONTEXT_BYTES)
    [process] = account["processes"]  # once, though it has two clients
    assert [process[key] for key in ("pid", "rank", "used_bytes", "peak_bytes", "refusals")] == [
        pid, 3, CONTEXT_BYTES, CONTEXT_BYTES + GIB, 1]
    machine.kill(job)
    quota = machine.quota()
    assert (quota["active"], quota["signal"], quota["gpus"][0]["processes"]) == (False, signal.SIGKILL, [])


def test_status_gives_each_gpu_its_own_compute_share(machine, tmp_path):
    cache = tmp_path / "pod.cache"
    shares = {"CUDA_DEVICE_SM_LIMIT": "30", "CUDA_DEVICE_SM_LIMIT_1": "60"}
    job = machine.worker(*preloading(LIBRARY), env={"CUDA_DEVICE_MEMORY_SHARED_CACHE": str(cache), **shares})
    job("for gpu in 0, 1: rm.Client(gpu).allocate(MIB)")
    assert [gpu["compute_percent"] for gpu in machine.quota(cache)["gpus"]] == [30, 60]


def test_status_names_what_it_cannot_read_and_shows_the_rest(machine):
    gpuquota("run", "--name", "good", "true")
    ledger_path("junk").write_text("junk")
    os.mkfifo(ledger_path("pipe"))
    result = machine.cli("status")
    assert "good" in result.stdout and "junk.ledger" in result.stderr and "pipe.ledger" in result.stderr
    for name in "junk", "absent":
        result = machine.cli("status", name)
        assert result.returncode == 1 and name in result.stderr
