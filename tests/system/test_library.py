"""The library as a guest: without the CLI, beside other preloads, and in the dynamic linker."""

import os
import re
import shutil
import subprocess

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, cuda, rm
from harness.ledger import ledger_path
from harness.machine import preloading, python
from harness.paths import BUILD_DIR, CLI, LIBRARY, PROGRAMS, ROOT, SANITIZER_RUNTIME, TESTS

TAKE = "rm.status_of(rm.Client().allocate, {})".format
NEIGHBOUR = PROGRAMS / "libneighbour.so"


def tool(*command):
    return subprocess.check_output([*command, LIBRARY], text=True)


def output(machine, *command, env=None):
    result = machine.run(*command, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_exports_only_what_it_interposes_and_what_the_python_module_calls():
    exported = {line.split()[-1] for line in tool("nm", "-D", "--defined-only").splitlines()}
    listed = (TESTS / "system" / "exports.txt").read_text().split()
    assert exported == set(listed), "a new hook belongs in exports.txt"


def test_it_links_to_libc_alone():
    needed = set(re.findall(r"NEEDED\s+(\S+?)\.so", tool("objdump", "-p")))
    allowed = {"libc", "libdl", "libpthread", "ld-linux-x86-64", "ld-linux-aarch64"}
    assert "libc" in needed and needed <= allowed | ({"libasan", "libubsan"} if SANITIZER_RUNTIME else set())


def test_a_process_without_a_gpu_gets_no_thread_file_or_output():
    code = python("""
import fcntl, termios
reader, writer = os.pipe(); os.write(writer, b"abc")
print(fcntl.ioctl(reader, termios.FIONREAD, bytes(4)), os.listdir("/proc/self/fd"),
      len(os.listdir("/proc/self/task")), ".ledger" in open("/proc/self/maps").read(),
      [line for line in open("/proc/self/status") if line.startswith(("SigBlk", "SigIgn", "Umask"))])""")
    env = {**os.environ, "PYTHONPATH": TESTS, "GPUQUOTA_MEMORY": "bad", "GPUQUOTA_TYPO": "1"}
    bare, loaded = (subprocess.run(code, env={**env, "LD_PRELOAD": preload}, capture_output=True)
                    for preload in ("", LIBRARY))
    assert (loaded.returncode, loaded.stdout, loaded.stderr) == (0, bare.stdout, b"")
    assert os.listdir(os.environ["GPUQUOTA_DIR"]) == []


def test_processes_without_a_ledger_share_the_default_quota(machine):
    first, second = machine.preloaded(MEMORY="1G"), machine.preloaded(MEMORY="1G")
    assert [job(TAKE(600 * MIB)) for job in (first, second)] == [0, rm.NO_MEMORY]
    assert machine.preloaded(MEMORY="2G")(TAKE(600 * MIB)) == 0
    assert machine.agreed("default") == 1200 * MIB


def test_a_named_ledger_keeps_its_first_limit(machine, tmp_path):
    for memory, status in ("1G", 0), ("8G", rm.NO_MEMORY):
        assert machine.preloaded(MEMORY=memory, LEDGER=tmp_path / "shared")(TAKE(GIB)) == status
    assert machine.agreed(tmp_path / "shared") == GIB


def test_a_program_that_clears_its_environment_keeps_its_limit(machine):
    job = machine.preloaded(MEMORY="1G")
    assert job("del os.environ['GPUQUOTA_MEMORY']; " + TAKE(2 * GIB)) == rm.NO_MEMORY


@pytest.mark.parametrize("policy", ["fail", "allow"])
@pytest.mark.parametrize("settings, cause", [
    ({"MEMORY": "4X"}, "not a unit"), ({"MEMORY": "1G", "LEDGER": "/dev/null/ledger"}, "/dev/null/ledger"),
    ({"MEMORY": "1G"}, "not a gpuquota ledger")])
def test_a_limit_is_never_silently_off(machine, settings, cause, policy):
    ledger_path("default").write_text("junk")
    job = machine.preloaded(**settings, ON_ERROR=policy)
    assert job("cuda.code_of(cuda.start)") == (cuda.OUT_OF_MEMORY if policy == "fail" else 0)
    [line] = job.stderr()
    assert cause in line and ("warning" in line) == (policy == "allow")


@pytest.mark.parametrize("copy_first", [False, True])
def test_of_two_copies_one_counts(machine, tmp_path, copy_first):
    copy = preloading(shutil.copy(LIBRARY, tmp_path))
    job = machine.job("2G", inside=copy) if copy_first else machine.job("2G", before=copy)
    job("cuda.start(); cuda.alloc(64 * MIB); cuda.alloc_managed(GIB)")
    assert machine.count() == CONTEXT_BYTES + 64 * MIB + GIB
    assert job("cuda.code_of(cuda.alloc, GIB)") == cuda.OUT_OF_MEMORY
    assert len(job.stderr()) == 1


@pytest.mark.parametrize("chain", [[LIBRARY], [LIBRARY, NEIGHBOUR], [NEIGHBOUR, LIBRARY]],
                         ids=["alone", "first", "last"])
def test_lookups_give_what_they_give_without_the_library(machine, chain):
    others = [library for library in chain if library != LIBRARY]
    bare = output(machine, *preloading(*others), PROGRAMS / "lookups")
    assert "curlish" in bare and "undefined symbol" in bare and "by $ORIGIN: ok" in bare
    assert "by RPATH: ok" in bare and f"next getppid: {'libneighbour' if others else 'libc'}.so" in bare
    assert output(machine, *preloading(*chain), PROGRAMS / "lookups") == bare


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
def test_another_preload_still_sees_ioctls_and_cuda_calls(machine, order):
    said = output(machine, *preloading(*[LIBRARY, NEIGHBOUR][::order]), PROGRAMS / "linked",
                  env={"GPUQUOTA_MEMORY": "1G"})
    assert said.startswith("plain 0 2, managed 0 2\n")
    assert re.search(r"the neighbour saw [1-9]\d* requests and 2 allocations", said)


@pytest.mark.parametrize("program", ["linked", "linked_with_asan"])
def test_a_program_that_links_libcuda_is_limited(machine, program, monkeypatch):
    monkeypatch.delenv("ASAN_OPTIONS", raising=False)
    if SANITIZER_RUNTIME:
        monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0:verify_asan_link_order=0")
    printed = output(machine, CLI, "run", "--memory", "1G", "--", PROGRAMS / program)
    assert printed == "plain 0 2, managed 0 2\n"


def deeply(machine, code):
    """Not in a worker: a sanitizer's runtime, once preloaded, forbids RTLD_DEEPBIND."""
    return output(machine, CLI, "run", "--name", "q", "--memory", "1G", "--",
                  *python("import ctypes\n" + code))


def test_libcuda_opened_with_deep_binding_is_limited(machine):
    assert deeply(machine, """
cuda.load(os.RTLD_DEEPBIND); cuda.start()
print([cuda.code_of(take, GIB) for take in (cuda.alloc, cuda.alloc_managed)])""") == "[2, 2]\n"


@pytest.mark.parametrize("mode", ["os.RTLD_LOCAL", "os.RTLD_DEEPBIND"])
@pytest.mark.parametrize("plugin", ["libplugin.so", "libplugin_bound_now.so", "libplugin_by_dlsym.so"])
def test_a_plugin_that_uses_libcuda_is_limited(machine, mode, plugin):
    said = deeply(machine, f"ctypes.CDLL({str(PROGRAMS / plugin)!r}, {mode}).take_memory()")
    assert said == "plain 0 2, managed 0 2\n"
    assert machine.gpu()["peak"] <= GIB


def test_the_demo_runs_into_its_quota_and_says_where():
    result = subprocess.run([ROOT / "demo/run"], capture_output=True, text=True,
                            env={**os.environ, "BUILD_DIR": BUILD_DIR})
    assert result.returncode == 0 and re.search("Running on the (GPU|simulator)", result.stdout)
    assert "512 MiB: out of memory" in result.stdout and "the limit is 2 GiB" in result.stderr
