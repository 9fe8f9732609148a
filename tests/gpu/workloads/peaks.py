"""A PyTorch job that measures itself with the gpuquota module."""
import timeit

import gpuquota
import torch
from protocol import serve


def empty_block():
    with gpuquota.peak():
        pass


def microseconds(action):
    return round(timeit.timeit(action, number=100) * 1e4)


class Peaks:
    def hold(self, size):
        self.tensor = None
        torch.cuda.empty_cache()
        self.tensor = torch.empty(size, dtype=torch.uint8, device="cuda")

    def spikes(self, size):
        with gpuquota.peak() as outer:
            self.hold(size)
            self.hold(0)
            with gpuquota.peak() as inner:
                self.hold(size // 2)
                self.hold(0)
        usage = gpuquota.usage()
        return {"outer": outer.bytes, "inner": inner.bytes, "used": usage.bytes,
                "run_peak": max(gpu.peak_bytes for gpu in usage.gpus),
                "block_us": microseconds(empty_block), "usage_us": microseconds(gpuquota.usage)}


serve(Peaks())
