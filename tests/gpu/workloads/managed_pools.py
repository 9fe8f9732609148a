"""Takes memory from a managed pool.

usage: managed_pools.py FUNCTION-THAT-RETURNS-THE-POOL device|none
"""
import sys
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from libcuda import Libcuda
from protocol import serve

MANAGED, RELEASE_THRESHOLD = 2, 4


class ManagedPool:
    def __init__(self, entry, location):
        self.entry = entry
        self.location = int(location == "device")
        self.cuda = Libcuda()
        self.pool, self.stream, self.held = c_void_p(), c_void_p(), []

    def init(self):
        self.cuda.create_context()
        self.cuda.call("cuStreamCreate", byref(self.stream), 1)
        if not hasattr(self.cuda.library, "cuMemGetMemPool"):
            return {"skip": "managed pools need CUDA 13"}
        if self.entry == "cuMemPoolCreate":
            self.cuda.call(self.entry, byref(self.pool), (c_int * 22)(MANAGED, 0, self.location))
        else:
            self.cuda.call(self.entry, byref(self.pool), (c_int * 2)(self.location), MANAGED)

    def take(self, size):
        address = c_uint64()
        self.cuda.call("cuMemAllocFromPoolAsync", byref(address), c_size_t(size), self.pool, self.stream)
        self.held.append(address)

    def release(self):
        while self.held:
            self.cuda.call("cuMemFreeAsync", self.held.pop(), self.stream)
        self.cuda.call("cuStreamSynchronize", self.stream)

    def keep(self):
        self.cuda.call("cuMemPoolSetAttribute", self.pool, RELEASE_THRESHOLD, byref(c_uint64(2**64 - 1)))

    def trim(self):
        self.cuda.call("cuMemPoolTrimTo", self.pool, c_size_t(0))


if __name__ == "__main__":
    serve(ManagedPool(*sys.argv[1:]))
