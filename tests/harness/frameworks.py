"""Stand-ins for the frameworks' shared libraries, which gpuquota recognises by file name."""

import shutil

from .paths import PROGRAMS

NAMES = {"torch": "libc10_cuda.so", "nccl": "libnccl.so.2", "cublas": "libcublas.so.13",
         "jax": "xla_cuda_plugin.so", "tensorflow": "libtensorflow_framework.so.2", "vllm": "vllm/_C.abi3.so",
         "odd": "<img src=x>\x1b.so"}


def install(folder):
    """Returns code that defines load(name) and take(name, size) in a worker."""
    (folder / "vllm").mkdir()
    paths = {name: str(shutil.copy(PROGRAMS / "librelay.so", folder / file)) for name, file in NAMES.items()}
    return f"""
import ctypes, time
def load(name):
    return ctypes.CDLL({paths!r}[name])
def take(name, size):
    address = ctypes.c_uint64()
    assert load(name).relay(cuda.load().cuMemAlloc_v2, ctypes.byref(address), ctypes.c_ulong(size)) == 0
    return address.value
"""
