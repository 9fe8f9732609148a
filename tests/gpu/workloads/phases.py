"""A PyTorch job that frees its memory between phases and takes it again."""
import os
import random
import signal
import sys

import torch
from protocol import serve

MIB = 1 << 20


def take(sizes):
    """The tensors, or None if the memory was refused."""
    try:
        tensors = [torch.empty(size * MIB, dtype=torch.uint8, device="cuda").fill_(1) for size in sizes]
        torch.cuda.synchronize()
        return tensors
    except RuntimeError as error:
        print(str(error)[:80], file=sys.stderr, flush=True)
        return None


def split(mebibytes):
    """One, two or four tensors, so that the driver's blocks differ from phase to phase."""
    count = random.choice([1, 2, 4])
    return [mebibytes // count] * count


class Phases:
    def init(self):
        take([2])

    def phases(self, count, mebibytes):
        refused = 0
        for _ in range(count):
            refused += take(split(mebibytes)) is None
            torch.cuda.empty_cache()
        return {"refused": refused}

    def killed_workers(self, count, mebibytes):
        """Only for a process that has not touched the GPU."""
        refused = 0
        for _ in range(count):
            pid = os.fork()
            if not pid:
                try:
                    tensors = take(split(mebibytes))
                    if tensors:
                        os.kill(os.getpid(), signal.SIGKILL)
                finally:
                    os._exit(1)
            refused += not os.WIFSIGNALED(os.waitpid(pid, 0)[1])
        return {"refused": refused}


serve(Phases())
