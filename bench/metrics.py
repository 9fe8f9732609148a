#!/usr/bin/env python3
"""Times `gpuquota metrics` over many live quotas, from the start of the process to its end.

The work is the CPU's: reading ledgers and writing text. So that any machine can hold so many tenants, they
run on the simulator, while the timed command runs outside it, with the real driver if there is one.
Exits with 1 if the median misses the goal, with 2 if it cannot measure.
"""
import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Iterator

from workers import HERE, WorkerError, built, private_quotas, save_json

GOAL_QUOTAS = 500
GOAL_SECONDS = 0.1
RUNS = 21
# One process forks the tenants, each before it has touched a GPU. They stay until their input ends.
TENANTS = """
import ctypes, os, sys
from harness import MIB, cuda
cuda.load()
for number in range(int(sys.argv[1])):
    ready, report = os.pipe()
    if os.fork() == 0:
        if sys.argv[2] == "True":
            assert ctypes.CDLL(None).unshare(0x20000000) == 0, "PID namespaces need root"
            if os.fork():
                os.close(report)
                os._exit(os.wait()[1] != 0)
        os.environ["GPUQUOTA_LEDGER"] = f"{os.environ['GPUQUOTA_DIR']}/tenant-{number}.ledger"
        cuda.start()
        cuda.alloc(8 * MIB)
        os.write(report, b"1")
        sys.stdin.read()
        os._exit(0)
    os.close(report)
    assert os.read(ready, 1)
    os.close(ready)
print("ready", flush=True)
for number in range(int(sys.argv[1])):
    os.wait()
"""


@contextlib.contextmanager
def tenants(count: int, in_namespaces: bool) -> Iterator[None]:
    preload = f'LD_PRELOAD={built("libgpuquota.so")}:$LD_PRELOAD exec "$@"'
    command = [built("gpuquota-sim"), "--gpus", "1", "--memory", "2T", "--", "sh", "-c", preload, "sh",
               sys.executable, "-c", TENANTS, str(count), str(in_namespaces)]
    settings = {"GPUQUOTA_MEMORY": "1G", "PYTHONPATH": str(HERE.parent / "tests")}
    with subprocess.Popen(command, env={**os.environ, **settings}, stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE, text=True) as process:
        assert process.stdin and process.stdout
        try:
            if process.stdout.readline() != "ready\n":
                raise WorkerError("the tenants did not start")
            yield
        finally:
            process.stdin.close()


def scrape(count: int) -> float:
    began = time.perf_counter()
    text = subprocess.run([built("gpuquota"), "metrics"], stdout=subprocess.PIPE, check=True).stdout
    seconds = time.perf_counter() - began
    holding = [line for line in text.splitlines()
               if line.startswith(b'gpuquota_memory_used_bytes{quota="tenant-') and not line.endswith(b" 0")]
    if len(holding) != count:
        raise WorkerError(f"{len(holding)} of {count} quotas were reported as holding memory")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quotas", type=int, default=GOAL_QUOTAS, choices=range(1, 2001), metavar="1..2000")
    parser.add_argument("--containers", action="store_true", help="a PID namespace each (needs root)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    try:
        with private_quotas(), tenants(options.quotas, options.containers):
            times = sorted(scrape(options.quotas) for _ in range(RUNS))
    except (WorkerError, subprocess.CalledProcessError) as error:
        print(f"metrics.py: {error}", file=sys.stderr)
        return 2
    median, goal = statistics.median(times), GOAL_SECONDS * max(options.quotas / GOAL_QUOTAS, 1)
    print(f"metrics for {options.quotas} quotas: median {median * 1e3:.1f} ms, from {times[0] * 1e3:.1f} to "
          f"{times[-1] * 1e3:.1f} in {RUNS} runs; the goal is {goal * 1e3:.0f} ms")
    save_json(options.json, {"quotas": options.quotas, "median_seconds": median, "seconds": times})
    return 0 if median < goal else 1


if __name__ == "__main__":
    sys.exit(main())
