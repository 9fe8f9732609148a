"""Takes video memory through the framework that the argument names. Commands are those of routes.cu."""
import gc
import os
import sys
import time

from libcuda import Libcuda
from protocol import serve

PIECE = 256 << 20


class Framework:
    def __init__(self):
        self.pieces = []

    def take(self, _route, size):
        for _ in range(size // PIECE):
            self.pieces.append(self.allocate())

    def release(self):
        self.pieces.clear()
        gc.collect()


class Dlopen(Framework):
    flags = 0

    def init(self):
        self.cuda = Libcuda(self.flags)
        self.cuda.create_context()

    def allocate(self):
        return self.cuda.allocate(PIECE)

    def release(self):
        while self.pieces:
            self.cuda.call("cuMemFree_v2", self.pieces.pop())


class Deepbind(Dlopen):
    flags = os.RTLD_DEEPBIND


class Torch(Framework):
    def init(self):
        import torch
        self.torch = torch
        self.kept = torch.ones(1, device="cuda")
        torch.cuda.synchronize()
        allocator = torch.cuda.get_allocator_backend()
        if allocator == "native" and any(part["is_expandable"] for part in torch.cuda.memory_snapshot()):
            allocator = "expandable"
        return {"allocator": allocator}

    def memory(self):
        free, total = self.torch.cuda.mem_get_info()
        return {"free": free, "total": total,
                "device_total": self.torch.cuda.get_device_properties(0).total_memory}

    def allocate(self):
        piece = self.torch.ones(PIECE // 4, device="cuda")
        self.torch.cuda.synchronize()
        return piece

    def release(self):
        super().release()
        self.torch.cuda.synchronize()
        self.torch.cuda.empty_cache()


class Nccl(Torch):
    def init(self):
        super().init()
        import torch.distributed as distributed
        self.distributed = distributed
        distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
        distributed.all_reduce(self.kept)  # the communicator and its buffers are made on first use
        self.torch.cuda.synchronize()

    def allocate(self):
        piece = super().allocate()
        self.distributed.all_reduce(piece)
        self.torch.cuda.synchronize()
        return piece

    def multiply_and_reduce(self, milliseconds):
        """Products, eager and from a captured graph, each followed by a collective."""
        torch = self.torch
        side = 4096
        matrix = torch.ones(side, side, device="cuda")
        eager = matrix @ matrix
        graph = torch.cuda.CUDAGraph()
        # The process group's watchdog thread queries events, which a global capture would forbid.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            replayed = matrix @ matrix
        results = set()
        end = time.monotonic() + milliseconds / 1000
        while not results or time.monotonic() < end:
            replayed.zero_()
            graph.replay()
            eager = matrix @ matrix
            for product in eager, replayed:
                self.distributed.all_reduce(product)
                results.add(product[-1, -1].item() / side)
        return {"results": sorted(results)}


class Gpt2(Torch):
    TOKENS = 128  # a sequence of this length needs about one PIECE of activations

    def init(self):
        super().init()
        from transformers import GPT2Config, GPT2LMHeadModel
        with self.torch.device("cuda"):
            self.model = GPT2LMHeadModel(GPT2Config()).train()
        self.optimizer = self.torch.optim.SGD(self.model.parameters(), lr=1e-4)

    def take(self, _route, size):
        tokens = self.torch.randint(50000, (size // PIECE, self.TOKENS), device="cuda")
        loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        self.optimizer.step()
        if not loss.isfinite().item():
            raise ArithmeticError(f"the loss is {loss.item()}")

    def release(self):
        self.optimizer.zero_grad(set_to_none=True)
        super().release()


class Jax(Framework):
    def init(self):
        import jax
        import jax.numpy
        self.numpy = jax.numpy
        device = jax.devices("gpu")[0]
        self.kept = self.numpy.ones(1024).block_until_ready()
        return {"pool": device.memory_stats()["bytes_limit"]}

    def allocate(self):
        return self.numpy.ones(PIECE // 4, dtype="float32").block_until_ready()


class Cupy(Framework):
    def init(self):
        import cupy
        self.cupy = cupy
        self.kept = cupy.zeros(1)

    def allocate(self):
        piece = self.cupy.zeros(PIECE, dtype="uint8")
        self.cupy.cuda.runtime.deviceSynchronize()
        return piece

    def release(self):
        super().release()
        self.cupy.get_default_memory_pool().free_all_blocks()


FRAMEWORKS = {"dlopen": Dlopen, "deepbind": Deepbind, "torch": Torch, "nccl": Nccl, "gpt2": Gpt2,
              "jax": Jax, "cupy": Cupy}

if __name__ == "__main__":
    serve(FRAMEWORKS[sys.argv[1]]())
