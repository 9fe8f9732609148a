"""libcuda opened by dlopen, as language bindings do it."""
import ctypes
import os


class Libcuda:
    def __init__(self, flags=0):
        self.library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOW | flags)
        self.context = ctypes.c_void_p()

    def call(self, name, *arguments):
        result = getattr(self.library, name)(*arguments)
        if result != 0:
            text = ctypes.c_char_p()
            self.library.cuGetErrorName(result, ctypes.byref(text))
            raise RuntimeError(f"{text.value.decode() if text.value else result} from {name}")

    def create_context(self):
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), 0)
        self.call("cuCtxSetCurrent", self.context)

    def free_bytes(self):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def allocate(self, size):
        address = ctypes.c_uint64()
        self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        return address
