"""NVML through ctypes. A `gpu` is an NVML index, or a UUID (of a GPU or of a MIG instance)."""

import ctypes
import struct
from ctypes import byref, c_uint, c_uint64, c_void_p

NOT_FOUND, INSUFFICIENT_SIZE = 6, 7

_library = None


class Error(Exception):
    def __init__(self, name, code):
        super().__init__(f"{name} returned {code}")
        self.code = code


def load():
    global _library
    if not _library:
        library = ctypes.CDLL("libnvidia-ml.so.1")
        code = library.nvmlInit_v2()
        if code:
            raise Error("nvmlInit_v2", code)
        _library = library
    return _library


def call(name, *arguments, allow=()):
    code = getattr(load(), name)(*arguments)
    if code and code not in allow:
        raise Error(name, code)
    return code


def _number(name, *arguments):
    value = c_uint()
    call(name, *arguments, byref(value))
    return value.value


def _text(name, *arguments):
    text = ctypes.create_string_buffer(96)
    call(name, *arguments, text, len(text))
    return text.value.decode()


def handle(gpu):
    device = c_void_p()
    if isinstance(gpu, str):
        call("nvmlDeviceGetHandleByUUID", gpu.encode(), byref(device))
    else:
        call("nvmlDeviceGetHandleByIndex_v2", gpu, byref(device))
    return device


def driver_version():
    return _text("nvmlSystemGetDriverVersion")


def count():
    return _number("nvmlDeviceGetCount_v2")


def uuid(gpu=0):
    return _text("nvmlDeviceGetUUID", handle(gpu))


def name(gpu=0):
    return _text("nvmlDeviceGetName", handle(gpu))


def minor(gpu=0):
    return _number("nvmlDeviceGetMinorNumber", handle(gpu))


def pci_address(gpu=0):
    info = ctypes.create_string_buffer(68)
    call("nvmlDeviceGetPciInfo_v3", handle(gpu), info)
    return info.value.decode()


def mig_uuids(gpu=0):
    found, instance = [], c_void_p()
    for index in range(_number("nvmlDeviceGetMaxMigDeviceCount", handle(gpu))):
        if not call("nvmlDeviceGetMigDeviceHandleByIndex", handle(gpu), index, byref(instance),
                    allow=[NOT_FOUND]):
            found.append(_text("nvmlDeviceGetUUID", instance))
    return found


def memory(gpu=0, version=2):
    """A dict of total, free and used, and in version 2 reserved."""
    if version == 1:
        values = (c_uint64 * 3)()
        call("nvmlDeviceGetMemoryInfo", handle(gpu), values)
        return dict(zip(("total", "free", "used"), values))
    values = (c_uint64 * 5)(40 | 2 << 24)
    call("nvmlDeviceGetMemoryInfo_v2", handle(gpu), values)
    return dict(zip(("total", "reserved", "free", "used"), values[1:]))


def processes(gpu=0, kind="Compute", version=3):
    """[(pid, bytes)], as NVML lists them. `kind` is Compute or Graphics."""
    layout = struct.Struct("<I4xQ" if version == 1 else "<I4xQ8x")
    function = f"nvmlDeviceGet{kind}RunningProcesses" + (f"_v{version}" if version > 1 else "")
    length, entries = c_uint(0), None
    while call(function, handle(gpu), byref(length), entries, allow=[INSUFFICIENT_SIZE]):
        entries = ctypes.create_string_buffer(layout.size * length.value)
    return [layout.unpack_from(entries, layout.size * i) for i in range(length.value)]


def utilisation(gpu=0):
    """[(pid, percent)] for the latest samples."""
    length, samples = c_uint(100), ctypes.create_string_buffer(32 * 100)
    if call("nvmlDeviceGetProcessUtilization", handle(gpu), samples, byref(length), c_uint64(0),
            allow=[NOT_FOUND]):
        return []
    return [struct.unpack_from("<I12xI", samples, 32 * i) for i in range(length.value)]
