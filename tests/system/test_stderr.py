"""The library's messages go to stderr, wherever that is, and never into a file that only has its number."""

import pytest
from harness import rm
from harness.machine import python
from harness.paths import CLI

PRELUDE = """
import ctypes, subprocess
libc = ctypes.CDLL(None)
def c_open(flags=0): return libc.open(path.encode(), os.O_WRONLY | os.O_CREAT | flags, 0o600)
"""
CLOSED = ["sh", "-c", 'exec "$@" 2>&-', "sh"]


def file_after_a_refusal(machine, tmp_path, code, inside=()):
    path = tmp_path / "file"
    program = python(f"path = {str(path)!r}{PRELUDE}{code}\n"
                     "os._exit(rm.status_of(rm.Client().allocate, 2 * GIB))")
    done = machine.run(CLI, "run", "--memory", "1G", "--", *inside, *program)
    assert done.returncode == rm.NO_MEMORY, done.stderr
    return path.read_text()


@pytest.mark.parametrize("inside, code", [
    (CLOSED, "assert c_open() == 2"),
    ((), "os.close(2); assert c_open() == 2"),
    ((), "os.close(2); assert c_open(os.O_APPEND) == 2"),
    ((), "os.close(2); data = open(path, 'w'); assert data.fileno() == 2"),
    ((), "os.dup2(os.open('/dev/null', os.O_WRONLY), 2); os.close(2); assert c_open() == 2"),
], ids=["started-closed", "open", "append", "python", "after-a-redirection"])
def test_a_data_file_gets_no_message(machine, tmp_path, inside, code):
    assert file_after_a_refusal(machine, tmp_path, code, inside) == ""


@pytest.mark.parametrize("code", [
    "fd = c_open(); os.dup2(fd, 2); os.close(fd)",
    "os.dup2(c_open(), 2, inheritable=False)",
    "fd = c_open(); os.close(2); assert libc.dup(fd) == 2",
    "libc.freopen(path.encode(), b'w', ctypes.c_void_p.in_dll(libc, 'stderr'))",
    "os.dup2(c_open(), 2)\nfor _ in range(3): subprocess.run('true', stderr=subprocess.PIPE)",
    "os.dup2(c_open(), 1); os.close(2); assert c_open(os.O_APPEND) == 2",
], ids=["dup2", "dup3", "dup", "freopen", "then-vfork", "same-as-stdout"])
def test_a_log_that_stderr_is_redirected_to_gets_the_message(machine, tmp_path, code):
    assert "gpuquota: out of memory" in file_after_a_refusal(machine, tmp_path, code)


def test_a_program_that_started_without_stderr_may_redirect_it(machine, tmp_path):
    code = "os.open('/dev/null', os.O_RDONLY); os.dup2(c_open(), 2)"
    assert "gpuquota: out of memory" in file_after_a_refusal(machine, tmp_path, code, CLOSED)


def test_a_log_at_its_size_limit_raises_no_signal(machine, tmp_path):
    code = """import resource, signal
first = rm.Client(); first.allocate(MIB); os.dup2(c_open(), 2); os.lseek(2, GIB, os.SEEK_SET)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_FSIZE, (GIB, GIB))"""
    assert file_after_a_refusal(machine, tmp_path, code) == ""
