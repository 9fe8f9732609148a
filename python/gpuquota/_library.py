"""The functions of libgpuquota.so, as src/lib/hooks/python_api.h declares them.

They are looked up in the process, not in a file, because only the preloaded copy counts its memory.
"""

import ctypes
import functools
import os
from typing import Any

NO_LIMIT = 2**64 - 1
LABEL_BYTES = 76
_MESSAGE_BYTES = 768


class Error(RuntimeError):
    """The quota cannot be read or measured."""

    __module__ = "gpuquota"


class NoQuotaError(Error):
    """This process does not run in a quota."""

    __module__ = "gpuquota"


class _Gpu(ctypes.Structure):
    _fields_ = [("size", ctypes.c_uint64), ("limit", ctypes.c_uint64), ("used", ctypes.c_uint64),
                ("free", ctypes.c_uint64), ("peak", ctypes.c_uint64), ("index", ctypes.c_int32),
                ("mig_instance", ctypes.c_int32), ("uuid", ctypes.c_char * 48)]


class Figures(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char * 252), ("gpu_count", ctypes.c_uint32), ("gpus", _Gpu * 128)]

    def sorted_gpus(self) -> "list[_Gpu]":
        return sorted(self.gpus[:self.gpu_count], key=lambda gpu: (gpu.index, gpu.mig_instance))


@functools.lru_cache(maxsize=None)
def load() -> ctypes.CDLL:
    process = ctypes.CDLL(None)
    if not hasattr(process, "gpuquota_usage"):
        with open("/proc/self/maps", "rb") as maps:
            paths = [line.split(maxsplit=5)[-1].strip() for line in maps if b"/libgpuquota.so" in line]
        if paths:
            raise Error(f"this job's library, {os.fsdecode(paths[0])}, is older than the Python module. "
                        "Upgrade it, or start the job with: python -m gpuquota run -- python PROGRAM")
        raise NoQuotaError("this process is not in a quota. Start it with: gpuquota run -- python PROGRAM "
                           "(add --memory 4G before the -- to limit it too)")
    figures, text, interval = ctypes.POINTER(Figures), ctypes.c_char_p, ctypes.c_void_p
    signatures: dict[str, tuple[Any, list[Any]]] = {
        "gpuquota_usage": (ctypes.c_bool, [figures, text]),
        "gpuquota_mark": (ctypes.c_bool, [text, text]),
        "gpuquota_peak_open": (interval, [text]),
        "gpuquota_peak_read": (ctypes.c_bool, [interval, figures, text]),
        "gpuquota_peak_close": (None, [interval]),
    }
    for name, signature in signatures.items():
        function = getattr(process, name)
        function.restype, function.argtypes = signature
    return process


def call(name: str, *arguments: object) -> int:
    """Calls a function that takes a message last, and returns zero on failure."""
    message = ctypes.create_string_buffer(_MESSAGE_BYTES)
    result: int = getattr(load(), name)(*arguments, message)
    if not result:
        raise Error(message.value.decode(errors="replace"))
    return result
