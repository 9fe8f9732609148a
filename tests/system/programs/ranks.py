"""Data-parallel training on the simulator, with the classic mistake: ranks.py WORLD_SIZE [--fixed]

Each rank loads the checkpoint onto the GPU that it was saved from, GPU 0, before it selects its own.
"""

import os
import subprocess
import sys

from harness import GIB, MIB, cuda

CHECKPOINT, MODEL, ACTIVATIONS = 814 * MIB, 4 * GIB, 6 * GIB


def train(rank, is_fixed):
    if rank and not is_fixed:
        cuda.start(0)
        cuda.alloc(CHECKPOINT)
    cuda.start(rank)
    cuda.alloc(MODEL)
    print("ready", flush=True)
    sys.stdin.readline()
    code = cuda.code_of(cuda.alloc, ACTIVATIONS)
    print("done", flush=True)
    sys.stdin.readline()
    return f"rank {rank}: CUDA out of memory" if code else 0


def launch(world_size):
    ranks = [subprocess.Popen([sys.executable, *sys.argv], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                              bufsize=0, env={**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank)})
             for rank in range(world_size)]
    for _barrier in range(2):
        for rank in ranks:
            rank.stdout.readline()
        for rank in ranks:
            rank.stdin.write(b"\n")
    return max(rank.wait() for rank in ranks)


if __name__ == "__main__":
    rank = os.environ.get("RANK")
    sys.exit(train(int(rank), "--fixed" in sys.argv) if rank else launch(int(sys.argv[1])))
