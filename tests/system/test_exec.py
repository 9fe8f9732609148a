"""Under `run`, a child keeps its quota whatever environment it is started with."""

import sys
from pathlib import Path

import pytest
from harness.paths import BUILD_DIR, CLI, LIBRARY
from harness.process import output

SIMULATOR = str(BUILD_DIR / "sim" / "libgpusim.so")
OWN = "librt.so.1"
TOTAL = "from harness import cuda; cuda.start(); print(cuda.memory_info()[1] >> 20)"
PRELUDE = """
import ctypes, os, subprocess, sys
libc = ctypes.CDLL(None, use_errno=True)
libc.popen.restype = ctypes.c_void_p
def array(*words): return (ctypes.c_char_p * (len(words) + 1))(*words, None)
script = b'''echo "$LD_PRELOAD|$KEPT|it's"'''
words = b"sh", b"-c", script
argv, envp, pid = array(*words), array(b"LD_PRELOAD=librt.so.1", b"KEPT=1"), ctypes.c_int()
def own_environ(): os.environ.clear(); os.environ.update(LD_PRELOAD="librt.so.1", KEPT="1")
"""
CALLS = {
    "execve": "libc.execve(b'/bin/sh', argv, envp)",
    "execvpe": "libc.execvpe(b'sh', argv, envp)",
    "execle": "libc.execle(b'/bin/sh', *words, None, envp)",
    "fexecve": "libc.fexecve(os.open('/bin/sh', os.O_RDONLY), argv, envp)",
    "execveat": "libc.execveat(os.open('/bin', os.O_RDONLY), b'sh', argv, envp, 0)",
    "posix_spawn": "libc.posix_spawn(ctypes.byref(pid), b'/bin/sh', None, None, argv, envp); os.wait()",
    "posix_spawnp": "libc.posix_spawnp(ctypes.byref(pid), b'sh', None, None, argv, envp); os.wait()",
    "execv": "own_environ(); libc.execv(b'/bin/sh', argv)",
    "execvp": "own_environ(); libc.execvp(b'sh', argv)",
    "execl": "own_environ(); libc.execl(b'/bin/sh', *words, None)",
    "execlp": "own_environ(); libc.execlp(b'sh', *words, None)",
    "system": "own_environ(); assert libc.system(script + b'; exit 3') == 3 << 8",
    "popen": "own_environ(); assert libc.pclose(ctypes.c_void_p(libc.popen(script, b'w'))) == 0",
    "vfork": "subprocess.run(words, env={'LD_PRELOAD': 'librt.so.1', 'KEPT': '1'})",
    "huge": "own_environ(); os.environ.update({f'V{i}': '' for i in range(3000)}); subprocess.run(words)",
}


@pytest.fixture
def run(machine, tmp_path):
    def run(*command, quota=(CLI, "run", "--name", "job", "--memory", "2G", "--"), **variables):
        return output(machine.run(*quota, *command, env={"GPUQUOTA_DIR": tmp_path, **variables})).strip()
    return run


@pytest.mark.parametrize("call", CALLS)
def test_every_call_puts_the_preload_back_and_keeps_the_childs_own(run, tmp_path, call):
    shown = run(sys.executable, "-c", PRELUDE + CALLS[call])
    assert shown == f"{tmp_path}/job.ledger.so:{OWN}:{SIMULATOR}|1|it's"


def test_a_filtered_child_is_limited(run):
    filtered = ('env -i GPUSIM_DIR="$GPUSIM_DIR" LD_LIBRARY_PATH="$LD_LIBRARY_PATH" PYTHONPATH="$PYTHONPATH" '
                f'LD_PRELOAD={OWN} "$@"')
    assert run("sh", "-c", filtered, "sh", sys.executable, "-c", TOTAL) == "2048"


def test_the_shell_of_system_has_the_hooks_too(run):
    code = "import os; os.unsetenv('LD_PRELOAD'); os.system('LD_PRELOAD= printenv LD_PRELOAD')"
    assert "job.ledger.so" in run(sys.executable, "-c", code)


def test_the_innermost_quota_stays_first(run, tmp_path):
    shown = run(CLI, "run", "--name", "inner", "--", "env", f"LD_PRELOAD={tmp_path}/job.ledger.so",
                "printenv", "LD_PRELOAD")
    names = [Path(item).name for item in shown.split(":")]
    assert names == ["inner.ledger.so", "job.ledger.so", "libgpusim.so"]


def test_a_list_that_has_the_quota_is_left_as_it_is(run, tmp_path):
    shown = run("sh", "-c", f'LD_PRELOAD="{OWN} $LD_PRELOAD" printenv LD_PRELOAD')
    assert shown == f"{OWN} {tmp_path}/job.ledger.so:{SIMULATOR}"


def test_an_unrelated_preload_that_was_dropped_stays_dropped(run, tmp_path):
    assert run("env", "-i", "env", LD_PRELOAD=OWN) == f"LD_PRELOAD={tmp_path}/job.ledger.so:{SIMULATOR}"


def test_no_environment_at_all_and_failure(run):
    code = ("assert libc.execve(b'/missing', argv, envp) == -1 and ctypes.get_errno() == 2; "
            "assert libc.system(None); libc.execve(b'/bin/sh', argv, None)")
    assert "job.ledger.so" in run(sys.executable, "-c", PRELUDE + code)


def test_without_run_nothing_is_added(run):
    assert run("env", "-i", "env", quota=(), LD_PRELOAD=LIBRARY) == ""
