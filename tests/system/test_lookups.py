"""CUDA's functions are counted however a program finds them."""

import shutil

import pytest
from harness.machine import preloading, python
from harness.paths import BUILD_DIR, CLI, LIBRARY, PROGRAMS, SANITIZER_RUNTIME
from harness.process import output

LIMITED = "plain 0 2, managed 0 2\n"
QUOTA = [CLI, "run", "--memory", "1G", "--"]
LOAD = PROGRAMS / "load_plugin"
PLUGINS = ["plugin", "plugin_bound_now", "plugin_by_dlsym", "plugin_by_next", "plugin_by_default",
           "plugin_by_libc_dlsym", "plugin_by_proc_address", "plugin_by_dlmopen"]


@pytest.mark.parametrize("how", ["local", "deep", "namespace"])
@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_is_limited_however_it_is_loaded_and_finds_cuda(machine, how, plugin):
    result = machine.run(*QUOTA, LOAD, how, PROGRAMS / f"lib{plugin}.so")
    assert output(result) == LIMITED and "warning" not in result.stderr


def test_a_namespace_that_starts_cuda_in_a_constructor_is_reported(machine):
    result = machine.run(*QUOTA, LOAD, "namespace", PROGRAMS / "libplugin_with_constructor.so")
    assert "dlmopen, where the quota cannot follow it" in result.stderr and result.stdout == ""


def test_threads_that_race_to_dlsym_after_a_deep_bound_load(machine):
    plugin = PROGRAMS / "libplugin_bound_now.so"
    assert output(machine.run(*QUOTA, PROGRAMS / "racing_lookups", plugin)) == LIMITED


@pytest.mark.parametrize("bind_now", ["", "1"])
def test_libcuda_preloaded_ahead_of_the_library(machine, bind_now):
    # ASan must come before libc, which libcuda would otherwise bring in first.
    preloads = preloading(BUILD_DIR / "sim/libcuda.so.1", LIBRARY, SANITIZER_RUNTIME)
    env = {"GPUQUOTA_MEMORY": "1G", "LD_BIND_NOW": bind_now}
    assert output(machine.run(*preloads, PROGRAMS / "linked", env=env)) == LIMITED


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
@pytest.mark.parametrize("plugin", ["plugin", "plugin_by_dlsym"])
def test_a_preload_that_hooks_dlsym_works_and_is_counted(machine, order, plugin):
    preloads = preloading(*[LIBRARY, PROGRAMS / "libinterposer.so"][::order])
    command = [*preloads, LOAD, "local", PROGRAMS / f"lib{plugin}.so"]
    result = machine.run(*command, env={"GPUQUOTA_MEMORY": "1G"})
    assert output(result) == LIMITED and result.stderr.count("interposed") == 2


@pytest.mark.parametrize("plugin", PLUGINS)
def test_two_copies_of_the_library(machine, tmp_path, plugin):
    copy = preloading(shutil.copy(LIBRARY, tmp_path))
    assert output(machine.run(*copy, *QUOTA, LOAD, "local", PROGRAMS / f"lib{plugin}.so")) == LIMITED


def test_launches_found_by_rtld_next_are_timed(machine):
    """The program runs for 200 ms of simulated GPU time, of which nothing is seen if the hook is bypassed."""
    job = machine.job("1G", flags=["--compute", "50"])
    job(f"""
        import ctypes
        finder = ctypes.CDLL({str(PROGRAMS / "libplugin_by_next.so")!r}).find
        finder.restype = ctypes.c_void_p
        cuda.start(); kernel = cuda.function()
        for _ in range(20):
            cuda.launch(kernel, 10 * MS, address=finder(b"cuLaunchKernel")); cuda.synchronize()""")
    assert machine.account()["gpu_seconds"] > 0.1


def test_dlvsym_gives_what_it_gives_without_the_library(machine):
    code = python("""
import ctypes
libc = ctypes.CDLL(None); libc.dlerror.restype = ctypes.c_char_p
for name in b"cuMemAllocManaged", b"dlsym", b"getpid":
    for version in b"GLIBC_2.2.5", b"GLIBC_2.17", b"NONE":
        print(bool(libc.dlvsym(ctypes.c_void_p(cuda.load()._handle), name, version)), libc.dlerror())""")
    bare = output(machine.run(*code))
    assert "True" in bare and output(machine.run(*QUOTA, *code)) == bare
