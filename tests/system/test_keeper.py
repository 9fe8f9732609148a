"""A quota lives as long as any of its processes, and the keeper lives no longer."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, rm
from harness.host import ALICE, SIMULATED, STAGED_CLI
from harness.host import TOTAL as HOST_TOTAL
from harness.ledger import ledger_path
from harness.machine import hold, preloading, python
from harness.needs import needs_namespaces
from harness.paths import CLI, LIBRARY, PROGRAMS
from harness.process import TIMEOUT, output, wait_until

DAEMONIZE = ["sh", "-c", 'exec 9<&0; setsid "$@" <&9 &', "sh"]
# What setproctitle does to the environment that /proc shows.
ERASE_ENVIRONMENT = """
    import ctypes
    start, end = map(int, open('/proc/self/stat').read().rpartition(')')[2].split()[47:49])
    ctypes.memset(start, 0, end - start)
    b'ledger' in open('/proc/self/environ', 'rb').read()"""
TOTAL = "rm.Client().heap_info()[0]"


def total_of_a_child(job):
    child = python(f"print({TOTAL})")
    return int(job(f"import subprocess; subprocess.check_output({child}, env=dict(os.environ))"))


def end_many_runs(machine):
    output(machine.run("sh", "-c", 'for i in $(seq 18); do "$0" run --name other$i true; done', CLI))


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def keeper_of(job):
    pid = job("os.getppid()")
    wait_until(lambda: Path(f"/proc/{pid}/comm").read_text() == "gq-keeper\n")
    return pid


@pytest.mark.parametrize("ending", ["exit", "kill", "killpg"])
def test_a_daemon_without_a_gpu_or_an_environment_keeps_its_quota(machine, ending):
    script = DAEMONIZE[2] + ("" if ending == "exit" else " wait")
    daemon = machine.job("2G", inside=["sh", "-c", script, "sh"])
    assert daemon(ERASE_ENVIRONMENT) is False
    if ending != "exit":
        getattr(os, ending)(daemon.process.pid, signal.SIGKILL)
    daemon.process.wait(TIMEOUT)
    wait_until(lambda: machine.quota()["exit_code" if ending == "exit" else "signal"] is not None)
    assert machine.quota()["signal"] == (None if ending == "exit" else signal.SIGKILL)
    keeper = keeper_of(daemon)
    os.utime(ledger_path(), (0, 0))
    end_many_runs(machine)
    assert machine.quota()["active"] and total_of_a_child(daemon) == 2 * GIB
    daemon.close_stdin()
    wait_until(lambda: is_gone(keeper))
    assert not machine.quota()["active"]


def test_the_keeper_holds_nothing_of_the_callers_and_removes_an_unused_quota(machine, tmp_path):
    with open(tmp_path / "inherited", "w") as inherited:
        result = machine.cli("run", "sh", "-c", 'sleep 1000 <&- >&- 2>&- & echo $! $PPID', cwd=tmp_path,
                             pass_fds=[inherited.fileno()], input="")
    daemon, keeper = map(int, output(result).split())
    try:
        held = {os.readlink(path) for path in Path(f"/proc/{keeper}/fd").iterdir()}
        assert not [name for name in held if name.startswith(("pipe:", "/dev/pts", str(tmp_path / "inh")))]
        assert os.readlink(f"/proc/{keeper}/cwd") == "/" and os.getsid(keeper) == keeper
        assert [quota["active"] for quota in machine.json("status")["quotas"]] == [True]
    finally:
        os.kill(daemon, signal.SIGKILL)
    wait_until(lambda: is_gone(keeper))
    assert os.listdir(os.environ["GPUQUOTA_DIR"]) == []


def test_run_leaves_no_process_behind(machine):
    script = "cat /proc/$0/task/$0/children"
    helpers = output(machine.run("sh", "-c", f'exec "$0" run sh -c \'{script}\' $$', CLI)).split()
    assert len(helpers) == 2 and not [pid for pid in helpers if Path("/proc", pid).exists()]


def test_run_survives_its_helpers(machine, tmp_path):
    job = machine.job("2G", flags=[f"--report={tmp_path}/r.json"])
    hold(job, 100)
    for pid in Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children").read_text().split():
        os.kill(int(pid), signal.SIGKILL)
    wait_until(lambda: job("os.getppid()") == job.process.pid)
    job.process.terminate()
    assert job.process.wait(TIMEOUT) == -signal.SIGTERM
    assert json.loads((tmp_path / "r.json").read_text())["signal"] == signal.SIGTERM


def test_a_prepared_quota_waits_for_its_task(machine):
    output(machine.cli("prepare", "q", "--memory", "2G"))
    end_many_runs(machine)
    assert machine.worker(*preloading(f"{ledger_path()}.so"))(TOTAL) == 2 * GIB


def test_keep_holds_a_quota_until_a_process_ends(machine):
    output(machine.cli("prepare", "q", "--memory", "2G"))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as step:
        output(machine.cli("keep", "q", "--pid", step.pid))
        os.utime(ledger_path(), (0, 0))
        output(machine.cli("run", "true"))
        assert machine.quota()["active"]
    wait_until(lambda: not machine.quota()["active"])
    assert machine.cli("keep", "q", "--pid", step.pid).returncode == 2
    wait_until(lambda: ledger_path().stat().st_mtime > 0)  # the keeper's last step
    os.utime(ledger_path(), (0, 0))
    output(machine.cli("run", "true"))
    assert not ledger_path().exists()


def test_the_link_is_restored_after_run_has_gone_and_under_constant_sigchld(machine):
    daemon = machine.job("2G", inside=DAEMONIZE)
    daemon.process.wait(TIMEOUT)
    link = Path(f"{ledger_path()}.so")
    link.unlink()
    daemon(f"""
        while not os.path.exists('{link}'):  # each round gives the keeper an orphan to reap
            if not os.fork():
                os.fork(); os._exit(0)
            os.wait()""")
    assert total_of_a_child(daemon) == 2 * GIB


def test_new_programs_are_limited_after_the_library_is_deleted(machine, tmp_path):
    library = Path(shutil.copy(LIBRARY, tmp_path))
    job = machine.worker(shutil.copy(CLI, tmp_path), "run", "--name", "q", "--memory", "2G", "--")
    job("0")
    library.unlink()
    assert f"{library} was deleted" in wait_until(job.stderr)[0]
    assert total_of_a_child(job) == 2 * GIB
    shutil.copy(LIBRARY, library)
    wait_until(lambda: os.readlink(f"{ledger_path()}.so") == str(library))


def test_run_does_not_call_a_job_idle_whose_link_was_deleted(machine):
    code = "import os; os.unlink(os.environ['GPUQUOTA_LEDGER'] + '.so')"
    result = machine.cli("run", "--memory", "2G", *python(code))
    assert "was deleted" in result.stderr and "opened a GPU" not in result.stderr


@needs_namespaces
def test_run_says_that_a_sandboxed_program_was_outside_the_quota(machine):
    sandbox = ["unshare", "--user", "--map-root-user", "--mount", "--pid", "--fork", "sh", "-c",
               'exec 2>/dev/null; mount -t tmpfs none "$GPUQUOTA_DIR"; exec "$@"', "sh"]
    result = machine.cli("run", "--memory", "2G", *sandbox, *python("cuda.start()"))
    [line] = result.stderr.splitlines()
    assert result.returncode == 0 and "neither counts nor limits" in line


@pytest.mark.parametrize("before", ["", "unshare --pid --fork --mount-proc", f"{STAGED_CLI} run --memory 3G"])
def test_a_user_that_a_static_program_switches_to_keeps_the_quota(host, before):
    shutil.copy(PROGRAMS / "become", host.path("/stage"))
    run = f"{before} {STAGED_CLI} run --name q --memory 2G --"
    result = host.shell(f"{SIMULATED} {run} /stage/become {ALICE} {HOST_TOTAL}")
    assert output(result) == "2048\n"
    [line] = result.stderr.splitlines()
    assert "the programs that it starts can be" in line


def test_a_user_outside_the_job_gets_no_access(host):
    job = host.worker(STAGED_CLI, "run", "--name", "q", "--memory", "2G", "--")
    link = job("os.environ['GPUQUOTA_LEDGER']") + ".so"
    stranger = host.worker(*preloading(link), user="bob")
    assert stranger("rm.status_of(rm.Client().allocate, MIB)") == rm.NO_MEMORY
    assert "Permission denied" in stranger.stderr()[0]


@pytest.mark.parametrize("used_a_gpu", [True, False])
def test_a_deleted_ledger_whose_name_is_used_again_gives_no_false_report(machine, used_a_gpu):
    first = machine.job("2G", flags=["--report"])
    hold(first, 100) if used_a_gpu else first("0")
    ledger_path().unlink()
    output(machine.cli("run", "--name", "q", "--memory", "4G", "--", "sh", "-c", "exit 0"))
    assert first.finish() == (0 if used_a_gpu else 125)
    said = "\n".join(first.stderr())
    assert "was deleted" in said and "No GPU memory was used" not in said and "opened a GPU, so" not in said
    assert (f"({CONTEXT_BYTES + 100 * MIB} bytes) of 2 GiB" in said) == used_a_gpu
