"""Shared libraries that bear a framework's file name and do nothing but make a CUDA call for the test."""

import shutil
import subprocess

SOURCE = """
int relay(int (*function)(void *, unsigned long), void *address, unsigned long size)
{
    return function(address, size);
}
"""
NAMES = {"torch": "libc10_cuda.so", "nccl": "libnccl.so.2", "cublas": "libcublas.so.13",
         "jax": "xla_cuda_plugin.so", "tensorflow": "libtensorflow_framework.so.2", "vllm": "vllm/_C.abi3.so",
         "odd": "<img src=x>\x1b.so"}


def build(folder):
    """Returns code that defines load(name) and take(name, size) in a worker."""
    (folder / "vllm").mkdir()
    subprocess.run(["cc", "-O0", "-shared", "-fPIC", "-xc", "-", "-o", folder / "relay.so"], input=SOURCE,
                   text=True, check=True)
    paths = {name: str(shutil.copy(folder / "relay.so", folder / file)) for name, file in NAMES.items()}
    return f"""
import ctypes, time
def load(name):
    return ctypes.CDLL({paths!r}[name])
def take(name, size):
    address = ctypes.c_uint64()
    assert load(name).relay(cuda.load().cuMemAlloc_v2, ctypes.byref(address), ctypes.c_ulong(size)) == 0
    return address.value
"""
