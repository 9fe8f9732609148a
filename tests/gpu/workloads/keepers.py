"""Keeps data on the GPU, through the API that the argument names, and says whether it is still right.

Each has "fill BYTES", and "check", whose answer has "intact".
"""
import ctypes
import os
import sys
import time

from libcuda import Libcuda
from protocol import serve

PIECE = 1 << 30
# Word i of a piece is (first + i) times an odd number. Given a counter, the kernel counts the words that are
# right; given none, it writes them.
PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry pattern(.param .u64 p_base, .param .u64 p_words, .param .u64 p_first, .param .u64 p_counter)
{
    .reg .pred %writes, %test;
    .reg .u32 %block, %width, %thread, %blocks;
    .reg .u64 %base, %words, %first, %counter, %i, %stride, %at, %wanted, %found, %right;
    ld.param.u64 %base, [p_base];
    ld.param.u64 %words, [p_words];
    ld.param.u64 %first, [p_first];
    ld.param.u64 %counter, [p_counter];
    setp.eq.u64 %writes, %counter, 0;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %blocks, %nctaid.x;
    cvt.u64.u32 %i, %thread;
    mad.wide.u32 %i, %block, %width, %i;
    mul.wide.u32 %stride, %blocks, %width;
    mov.u64 %right, 0;
NEXT:
    setp.ge.u64 %test, %i, %words;
    @%test bra DONE;
    mad.lo.u64 %at, %i, 8, %base;
    add.u64 %wanted, %first, %i;
    mul.lo.u64 %wanted, %wanted, 0x1E3779B97F4A7C15;
    add.u64 %i, %i, %stride;
    @%writes st.global.u64 [%at], %wanted;
    @%writes bra NEXT;
    ld.global.u64 %found, [%at];
    setp.eq.u64 %test, %found, %wanted;
    @%test add.u64 %right, %right, 1;
    bra NEXT;
DONE:
    @!%writes red.global.add.u64 [%counter], %right;
    ret;
}
"""


class Keeper:
    def fork(self):
        """Forks a child that exits at once with status 5."""
        child = os.fork()
        if child == 0:
            os._exit(5)
        return {"status": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}

    def fork_companion(self):
        """Forks a child that keeps every descriptor open, and lives as long as this process."""
        theirs, ours = os.pipe()
        child = os.fork()
        if child == 0:
            os.close(ours)
            os.read(theirs, 1)
            os._exit(0)
        return {"child": child}

    def exit(self, status):
        sys.exit(status)


class Driver(Keeper):
    def __init__(self):
        self.cuda = Libcuda()
        self.cuda.create_context()
        module, self.kernel = ctypes.c_void_p(), ctypes.c_void_p()
        self.cuda.call("cuModuleLoadData", ctypes.byref(module), PTX)
        self.cuda.call("cuModuleGetFunction", ctypes.byref(self.kernel), module, b"pattern")
        self.counter = self.cuda.allocate(8)
        self.pieces = []
        self.words = 0

    def launch(self, piece, counter):
        values = [ctypes.c_uint64(value) for value in (*piece, counter)]
        parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        self.cuda.call("cuLaunchKernel", self.kernel, 1024, 1, 1, 256, 1, 1, 0, None, parameters, None)

    def keep(self, address, size):
        self.pieces.append((address.value, size // 8, self.words + 1))
        self.words += size // 8
        self.launch(self.pieces[-1], 0)
        self.cuda.call("cuCtxSynchronize")

    def fill(self, size):
        for start in range(0, size, PIECE):
            piece = min(PIECE, size - start)
            self.keep(self.cuda.allocate(piece), piece)

    def fill_managed(self, size):
        address, attach_global = ctypes.c_uint64(), 1
        self.cuda.call("cuMemAllocManaged", ctypes.byref(address), ctypes.c_size_t(size), attach_global)
        self.keep(address, size)

    def check(self):
        right = ctypes.c_uint64()
        self.cuda.call("cuMemsetD8_v2", self.counter, 0, ctypes.c_size_t(8))
        for piece in self.pieces:
            self.launch(piece, self.counter.value)
        self.cuda.call("cuMemcpyDtoH_v2", ctypes.byref(right), self.counter, ctypes.c_size_t(8))
        return {"intact": right.value == self.words, "wrong_words": self.words - right.value}

    def time_steps(self, *steps):
        began = time.monotonic()
        for step in steps:
            self.cuda.call(f"cuCheckpointProcess{step}", os.getpid(), (ctypes.c_uint64 * 8)())
        return {"seconds": time.monotonic() - began}

    def checkpoint(self):
        """The driver's own way, for a process outside gpuquota."""
        return self.time_steps("Lock", "Checkpoint")

    def restore(self):
        return self.time_steps("Restore", "Unlock")


class Arrays(Keeper):
    """A framework's array and its twin on the host. Each check also computes on both."""

    def fill(self, size):
        import numpy
        self.twin = numpy.random.default_rng(1).integers(1 << 30, size=size // 4, dtype="int32")
        self.array = self.upload(self.twin.copy())
        return self.check()

    def check(self):
        self.array, self.twin = self.array + 1, self.twin + 1
        return {"intact": bool((self.download(self.array) == self.twin).all())}


class Torch(Arrays):
    def upload(self, values):
        import torch
        self.torch = torch
        self.factor = torch.randint(8, (512, 512)).float()  # small integers, so that the product is exact
        self.factor_there = self.factor.cuda()
        self.product = torch.empty_like(self.factor_there)
        return torch.from_numpy(values).cuda()

    def download(self, array):
        return array.cpu().numpy()

    def multiply(self):
        self.torch.mm(self.factor_there, self.factor_there, out=self.product)
        right = self.torch.equal(self.product.cpu(), self.factor @ self.factor)
        self.product.zero_()
        return {"right": right}

    def compiled(self):
        self.double = getattr(self, "double", None) or self.torch.compile(lambda x: 2 * x + 1)
        return {"right": self.torch.equal(self.double(self.factor_there).cpu(), 2 * self.factor + 1)}

    def start_profiler(self):
        self.profiler = self.torch.profiler.profile(activities=[self.torch.profiler.ProfilerActivity.CUDA])
        self.profiler.start()
        return {}

    def stop_profiler(self):
        self.profiler.stop()
        return {"products": sum("gemm" in event.name for event in self.profiler.events())}

    def memory(self):
        free, total = self.torch.cuda.mem_get_info()
        return {"free": free, "total": total}


class Jax(Arrays):
    def upload(self, values):
        import jax
        return jax.device_put(values, jax.devices("gpu")[0])

    def download(self, array):
        import jax
        return jax.device_get(array)


class Cupy(Arrays):
    def upload(self, values):
        import cupy
        return cupy.asarray(values)

    def download(self, array):
        return array.get()


if __name__ == "__main__":
    serve({"driver": Driver, "torch": Torch, "jax": Jax, "cupy": Cupy}[sys.argv[1]]())
