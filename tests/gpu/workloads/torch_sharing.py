"""Hands a CUDA tensor to a child process with torch.multiprocessing."""
import os

from protocol import serve


def child(pipe):
    import torch
    kept = torch.ones(1, device="cuda")
    pipe.send(kept.item())
    try:
        tensor = pipe.recv()
        pipe.send(tensor[-1].item())
        pipe.recv()
        del tensor
        pipe.send(None)
        pipe.recv()
    except EOFError:
        os._exit(0)


class Parent:
    def init(self):
        import multiprocessing  # the child starts first, so that the two imports of torch overlap
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        process = spawn.Process(target=child, args=(theirs,))
        process.start()
        theirs.close()
        import torch.multiprocessing  # teaches every pipe to send tensors
        self.torch = torch
        self.kept = torch.ones(1, device="cuda")
        self.pipe.recv()
        return {"child": process.pid}

    def share(self, size):
        self.tensor = self.torch.ones(size // 4, device="cuda")
        self.torch.cuda.synchronize()
        self.pipe.send(self.tensor)
        return {"seen": self.pipe.recv()}

    def collect(self):
        self.torch.cuda.ipc_collect()
        self.torch.cuda.empty_cache()

    def drop_ours(self):
        del self.tensor
        self.collect()

    def drop_theirs(self):
        self.pipe.send(None)
        self.pipe.recv()
        self.collect()


if __name__ == "__main__":
    serve(Parent())
