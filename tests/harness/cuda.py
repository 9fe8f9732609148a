"""The CUDA driver API through ctypes. Handles and addresses are plain integers."""

import ctypes
import os
from ctypes import byref, c_char_p, c_float, c_int, c_uint, c_uint64, c_void_p

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED = 1, 2, 3
NO_DEVICE, INVALID_DEVICE, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 100, 101, 201, 400, 600
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_UNJOINED = 900, 901, 904
CAPTURE_IMPLICIT, CAPTURED_EVENT, CAPTURE_WRONG_THREAD = 906, 907, 908
OPERATING_SYSTEM, ILLEGAL_STATE, NOT_SUPPORTED = 304, 401, 801
RUNNING, LOCKED, CHECKPOINTED, FAILED = 0, 1, 2, 3
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2
GLOBAL, THREAD_LOCAL, RELAXED = 0, 1, 2

_library = None


class Error(Exception):
    def __init__(self, name, code):
        super().__init__(f"{name} returned {code}")
        self.code = code


def load(mode=ctypes.DEFAULT_MODE):
    """Opens libcuda. Call it first only to choose a mode, such as os.RTLD_DEEPBIND."""
    global _library
    _library = _library or ctypes.CDLL("libcuda.so.1", mode)
    return _library


def status(function, *arguments):
    """Calls a function, by name or address, and returns its result. Integers are passed 64 bits wide."""
    target = getattr(load(), function) if isinstance(function, str) else ctypes.CFUNCTYPE(c_int)(function)
    return target(*(c_uint64(a) if isinstance(a, int) else a for a in arguments))


def call(function, *arguments):
    code = status(function, *arguments)
    if code:
        raise Error(function, code)


def get(function, *arguments, kind=c_uint64):
    """For a function whose first parameter is its output."""
    value = kind()
    call(function, byref(value), *arguments)
    return value.value


def code_of(action, *arguments, **keywords):
    """The CUDA result of one of this module's functions: 0, or the error that it raised."""
    try:
        action(*arguments, **keywords)
    except Error as error:
        return error.code
    return 0


def proc_address(name, version=11070, per_thread=False):
    address = c_uint64()
    call("cuGetProcAddress_v2", name.encode(), byref(address), version, 2 if per_thread else 0, None)
    return address.value


def init():
    call("cuInit", 0)


def device_count():
    init()
    return get("cuDeviceGetCount", kind=c_int)


def uuid(device=0):
    raw = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid", raw, device)
    text = raw.raw.hex()
    return f"GPU-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


def pci_address(device=0):
    text = ctypes.create_string_buffer(32)
    call("cuDeviceGetPCIBusId", text, len(text), device)
    return text.value.decode()


def total_memory(device=0):
    return get("cuDeviceTotalMem_v2", device)


def start(device=0):
    """Makes the device's primary context current, and returns it."""
    init()
    context = get("cuDevicePrimaryCtxRetain", device)
    call("cuCtxSetCurrent", context)
    return context


def create_context(device=0):
    init()
    return get("cuCtxCreate_v2", 0, device)


def destroy_context(context):
    call("cuCtxDestroy_v2", context)


def reset(device=0):
    call("cuDevicePrimaryCtxReset_v2", device)


def memory_info():
    """(free, total)"""
    free_bytes, total = c_uint64(), c_uint64()
    call("cuMemGetInfo_v2", byref(free_bytes), byref(total))
    return free_bytes.value, total.value


def alloc(size):
    return get("cuMemAlloc_v2", size)


def alloc_pitched(width, height):
    return get("cuMemAllocPitch_v2", byref(c_uint64()), width, height, 4)


def alloc_managed(size):
    return get("cuMemAllocManaged", size, 1)


def alloc_async(size, stream=0):
    return get("cuMemAllocAsync", size, stream)


POOL_ENTRIES = ["cuMemPoolCreate", "cuMemGetDefaultMemPool", "cuMemGetMemPool"]


def managed_pool(entry="cuMemPoolCreate", device=0):
    """With a device of None, the pool has no preferred location."""
    location = (0, 0) if device is None else (1, device)
    if entry == "cuMemPoolCreate":
        return get(entry, (c_int * 22)(2, 0, *location))
    return get(entry, (c_int * 2)(*location), 2)


def keep_freed_memory(pool):
    call("cuMemPoolSetAttribute", pool, 4, byref(c_uint64(2**64 - 1)))


def alloc_from_pool(size, pool, stream=0):
    return get("cuMemAllocFromPoolAsync", size, pool, stream)


def free(address):
    call("cuMemFree_v2", address)


def free_async(address, stream=0):
    call("cuMemFreeAsync", address, stream)


def write(address, data):
    call("cuMemcpyHtoD_v2", address, data, len(data))


def read(address, size):
    data = ctypes.create_string_buffer(size)
    call("cuMemcpyDtoH_v2", data, address, size)
    return data.raw


def vmm_create(size, device=0):
    """Pinned device memory that can be exported as a descriptor."""
    return get("cuMemCreate", size, (c_int * 8)(1, 1, 1, device), 0)


def vmm_release(handle):
    call("cuMemRelease", handle)


def vmm_map(handle, size, device=0):
    address = get("cuMemAddressReserve", size, 0, 0, 0)
    call("cuMemMap", address, size, 0, handle, 0)
    call("cuMemSetAccess", address, size, (c_int * 3)(1, device, 3), 1)
    return address


def vmm_unmap(address, size):
    call("cuMemUnmap", address, size)
    call("cuMemAddressFree", address, size)


def vmm_export(handle):
    return get("cuMemExportToShareableHandle", handle, 1, 0, kind=c_int)


def vmm_import(fd):
    return get("cuMemImportFromShareableHandle", fd, 1)


class _IpcHandle(ctypes.Structure):
    _fields_ = [("words", c_uint64 * 8)]


def ipc_export(address):
    handle = _IpcHandle()
    call("cuIpcGetMemHandle", byref(handle), address)
    return bytes(handle)


def ipc_open(handle):
    return get("cuIpcOpenMemHandle_v2", _IpcHandle.from_buffer_copy(handle), 1)


def ipc_close(address):
    call("cuIpcCloseMemHandle", address)


def function(name="spin"):
    return get("cuModuleGetFunction", get("cuModuleLoadData", c_char_p(b"image")), name.encode())


class _LaunchConfig(ctypes.Structure):
    _fields_ = [("dimensions", c_uint * 6), ("shared", c_uint), ("stream", c_uint64),
                ("attributes", c_void_p), ("attribute_count", c_uint)]


def launch(kernel, nanoseconds, stream=0, entry="cuLaunchKernel", address=None):
    """`entry` is any of the launch calls. It is called at `address`, if that is given."""
    duration = c_uint64(nanoseconds)
    parameters = (c_void_p * 1)(ctypes.addressof(duration))
    if "KernelEx" in entry:
        call(address or entry, byref(_LaunchConfig((1,) * 6, 0, stream)), kernel, parameters, None)
    elif "MultiDevice" in entry:
        ones = 1 << 32 | 1
        only = (c_uint64 * 7)(kernel, ones, ones, ones, 0, stream, ctypes.addressof(parameters))
        call(address or entry, only, 1, 0)
    else:
        call(address or entry, kernel, 1, 1, 1, 1, 1, 1, 0, stream, parameters, None)


def synchronize():
    call("cuCtxSynchronize")


def stream(non_blocking=False):
    return get("cuStreamCreate", int(non_blocking))


def record(on_stream=0):
    """A new event, recorded in a stream."""
    event = get("cuEventCreate", 0)
    call("cuEventRecord", event, on_stream)
    return event


def elapsed_ms(first, last):
    call("cuEventSynchronize", first)
    call("cuEventSynchronize", last)
    return get("cuEventElapsedTime", first, last, kind=c_float)


def begin_capture(on_stream, mode=GLOBAL):
    call("cuStreamBeginCapture_v2", on_stream, mode)


def end_capture(on_stream):
    """Returns the graph, ready for cuGraphLaunch."""
    graph = c_uint64()
    call("cuStreamEndCapture", on_stream, byref(graph))
    return get("cuGraphInstantiateWithFlags", graph, 0)


def exchange_capture_mode(mode):
    value = c_int(mode)
    call("cuThreadExchangeStreamCaptureMode", byref(value))
    return value.value


def checkpoint(*steps, timeout_ms=0):
    """Each step is "Lock", "Checkpoint", "Restore" or "Unlock", for this process."""
    for step in steps:
        call(f"cuCheckpointProcess{step}", os.getpid(), (c_uint * 16)(timeout_ms if step == "Lock" else 0))


def checkpoint_state():
    state = c_int()
    call("cuCheckpointProcessGetState", os.getpid(), byref(state))
    return state.value


def private_launch():
    """The address of the function in the simulator's one export table. It takes no arguments."""
    return (c_uint64 * 2).from_address(get("cuGetExportTable", b"gpusim-private-1"))[1]
