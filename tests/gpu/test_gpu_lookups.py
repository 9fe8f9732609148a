"""The installed libcuda's functions are all accounted for, and are counted however they are looked up."""
import ctypes
from pathlib import Path

import pytest
from harness import cuda_symbols
from harness.paths import PROGRAMS


@pytest.fixture
def libcuda(card):
    ctypes.CDLL("libcuda.so.1")
    mapped = Path("/proc/self/maps").read_text().split()
    return next(Path(word) for word in mapped if "/libcuda.so" in word)


def test_every_function_that_allocates_or_launches_is_hooked_or_listed(libcuda):
    names = cuda_symbols.exported(libcuda)
    assert "cuMemAllocManaged" in names
    assert cuda_symbols.unexplained(names) == [], "hook these, or list them in harness/cuda_symbols.py"


@pytest.mark.parametrize("how, plugin", [
    ("local", "plugin_by_next"), ("local", "plugin_by_libc_dlsym"), ("local", "plugin_by_proc_address"),
    ("local", "plugin_by_dlmopen"), ("deep", "plugin_bound_now"), ("namespace", "plugin_bound_now"),
    ("namespace", "plugin_by_dlsym")])
def test_a_plugin_is_limited(machine, libcuda, how, plugin):
    """It asks for 64 MiB and for 1 GiB, plain and managed. The search path beats its own, the simulator's."""
    quota = machine.quota("--memory", "1G")
    command = ["env", f"LD_LIBRARY_PATH={libcuda.parent}", PROGRAMS / "load_plugin", how,
               PROGRAMS / f"lib{plugin}.so"]
    assert machine.output(quota.run + command) == "plain 0 2, managed 0 2\n"
    assert quota.status()["refusals"] > 0
