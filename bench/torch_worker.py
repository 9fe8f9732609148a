"""Runs the loads of torch_loads.py for the benchmarks. It keeps off the GPU until the first of these lines:

    prepare LOAD...          builds the loads and warms them up
    run LOAD START END       answers with the times that the load's run() gives
    profile LOAD START END   also answers with when PyTorch's profiler saw a kernel running
"""
import json
import os
import sys
import time
from typing import Any

from torch_loads import LOADS, Load, torch

loads: dict[str, Load] = {}


def prepare(*names: str) -> dict[str, Any]:
    for name in names:
        if name not in loads:
            loads[name] = LOADS[name]()
            for _ in range(3):
                loads[name].step()
    torch.cuda.synchronize()
    return {"pid": os.getpid()}


def run(name: str, start: str, end: str) -> dict[str, Any]:
    time.sleep(max(0, float(start) - time.monotonic()))
    times = loads[name].run(float(end))
    torch.cuda.synchronize()
    return {"times": times}


def profile(name: str, start: str, end: str) -> dict[str, Any]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        answer = run(name, start, end)
    epoch = time.time() - time.monotonic()
    return {**answer, "kernels": [(event.start_ns() * 1e-9 - epoch, event.end_ns() * 1e-9 - epoch)
                                  for event in profiler.profiler.kineto_results.events()
                                  if event.device_type() == torch.autograd.DeviceType.CUDA]}


def main() -> None:
    commands: dict[str, Any] = {"prepare": prepare, "run": run, "profile": profile}
    for line in iter(sys.stdin.readline, ""):
        command, *words = line.split()
        print("@" + json.dumps(commands[command](*words)), flush=True)
    os._exit(0)  # PyTorch takes seconds to shut down in good order


if __name__ == "__main__":
    main()
