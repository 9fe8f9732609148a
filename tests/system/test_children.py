"""A child is never silently outside its parent's quota."""

import os
import shutil

import pytest
from harness.host import STAGED_LIBRARY
from harness.host import TOTAL as STAGED_TOTAL
from harness.ledger import ledger_path
from harness.machine import preloading, python
from harness.needs import needs_namespaces
from harness.paths import CLI, LIBRARY
from harness.process import output

TOTAL = python("cuda.start(); print(cuda.memory_info()[1] >> 20)")
QUOTA = [CLI, "run", "--name", "q", "--memory", "2G", "--"]
WARNING = "programs started from here are outside the quota"


def limits(kind, folder):
    return {"hami": {"CUDA_DEVICE_MEMORY_LIMIT": "2048m",
                     "CUDA_DEVICE_MEMORY_SHARED_CACHE": folder / "a.cache"},
            "own": {"GPUQUOTA_MEMORY": "2G", "GPUQUOTA_LEDGER": folder / "a.ledger"}}[kind]


@pytest.mark.parametrize("kind", ["hami", "own"])
def test_a_child_with_a_preload_of_its_own_keeps_the_library(machine, tmp_path, kind):
    command = [*preloading(LIBRARY), "env", "LD_PRELOAD=librt.so.1"]
    assert output(machine.run(*command, *TOTAL, env=limits(kind, tmp_path))) == "2048\n"
    listed = output(machine.run(*command, "printenv", "LD_PRELOAD", env=limits(kind, tmp_path)))
    assert listed.startswith(f"{LIBRARY}:librt.so.1:")


@pytest.mark.parametrize("kind", ["hami", "own"])
def test_each_missing_variable_is_restored(machine, tmp_path, kind):
    variables = limits(kind, tmp_path)
    for name, value in variables.items():
        shown = machine.run(*preloading(LIBRARY), "env", "-u", name, "printenv", name, env=variables)
        assert output(shown) == f"{value}\n"


def test_a_child_keeps_the_limit_that_a_reservation_implies(machine):
    command = [*preloading(LIBRARY), "env", "-u", "GPUQUOTA_RESERVE", "LD_PRELOAD=librt.so.1"]
    assert output(machine.run(*command, *TOTAL, env={"GPUQUOTA_RESERVE": "2G"})) == "2048\n"


@pytest.mark.parametrize("size", [1000, 60_000, 125_000])
@pytest.mark.parametrize("call", ["libc.system(command)",
                                  "libc.pclose(ctypes.c_void_p(libc.popen(command, b'w')))"],
                         ids=["system", "popen"])
def test_a_long_shell_command_full_of_quotes(machine, call, size):
    result = machine.run(*QUOTA, *python(f"""
import ctypes
libc = ctypes.CDLL(None); libc.popen.restype = ctypes.c_void_p
command = b": " + b"'' " * ({size} // 3) + b"; /usr/bin/printenv LD_PRELOAD; exit 3"
os.environ.clear()
print({call} >> 8)"""))
    listed, status = output(result).split()
    assert listed.startswith(f"{ledger_path('q')}.so") and status == "3"


def test_a_shell_command_with_no_room_for_the_variables_says_so(machine):
    longest = 32 * os.sysconf("SC_PAGESIZE") - 1
    code = f"os.environ.clear(); print(os.system(':' + ' ' * {longest - 1}) >> 8)"
    result = machine.run(*QUOTA, *python(code))
    assert output(result) == "127\n" and "leaves no room" in result.stderr


def test_a_deleted_link_is_recreated_for_the_next_child(machine):
    code = f"import sys; os.unlink('{ledger_path('q')}.so'); os.execv(sys.argv[1], sys.argv[1:])"
    result = machine.run(*QUOTA, *python(code), *TOTAL)
    assert output(result) == "2048\n" and WARNING not in result.stderr


def test_a_deleted_library_is_reported_once(machine, tmp_path):
    copy = shutil.copy(LIBRARY, tmp_path)
    code = python(f"import subprocess; os.unlink({copy!r}); subprocess.run('true'); os.system('true')")
    result = machine.run(*preloading(copy), *code, env={"GPUQUOTA_MEMORY": "2G"})
    assert result.stderr.count(f"{WARNING}, because {copy} cannot be loaded: No such file") == 1


@needs_namespaces
def test_a_sandbox_that_hides_the_quota_is_reported(machine):
    sandbox = 'mount -t tmpfs none "$GPUQUOTA_DIR" && exec true'
    result = machine.run(*QUOTA, "unshare", "--user", "--map-root-user", "--mount", "sh", "-c", sandbox)
    assert result.returncode == 0 and WARNING in result.stderr


@pytest.mark.parametrize("change", ["GPUQUOTA_DIR=/tmp/other", "GPUQUOTA_LEDGER=/tmp/other.ledger",
                                    "setpriv --reuid=alice", "setpriv --reuid=alice env -i"])
@pytest.mark.parametrize("is_machine_wide", [False, True])
def test_with_variables_alone_a_child_that_gets_a_second_quota_says_so(host, change, is_machine_wide):
    if is_machine_wide:
        host.preload()
    job = ["env", "GPUQUOTA_MEMORY=2G", f"LD_PRELOAD={'' if is_machine_wide else STAGED_LIBRARY}", "sh", "-c"]
    same = host.run(*job, f"{STAGED_TOTAL}; env -i {STAGED_TOTAL}")
    assert (same.stdout, same.stderr) == ("2048\n2048\n", "")
    other = host.run(*job, f"exec env {change} {STAGED_TOTAL}")
    [line] = other.stderr.splitlines()
    assert other.stdout == "2048\n" and "beside its job's (the default quota of user 0)" in line


def test_variables_are_restored_where_every_program_has_the_library(host):
    host.preload()
    assert host.total("env -u GPUQUOTA_MEMORY", env={"GPUQUOTA_MEMORY": "2G"}) == 2048


@needs_namespaces
def test_run_refuses_a_directory_in_which_links_are_not_followed(machine):
    script = 'mount -t tmpfs -o nosymfollow none "$GPUQUOTA_DIR" && exec "$@"'
    result = machine.run("unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, "sh", *QUOTA,
                         *TOTAL)
    assert (result.returncode, result.stdout) == (125, "") and "cannot be followed" in result.stderr
