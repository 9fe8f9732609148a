#!/usr/bin/env python3
"""Records small CUDA programs on a real GPU, as traces for the replay tests.

Usage: record_traces.py BUILD_DIR OUTPUT_DIR

Each program runs under `gpuquota run` without a limit, with the recorder beneath the library, so a trace
also holds the driver's answers to the library's own questions. "figure" lines give the driver's count for the
process in MiB.
"""
import ctypes
import os
import subprocess
import sys
from ctypes import byref, c_int, c_uint64, c_void_p
from pathlib import Path
from typing import Callable

MIB = 1 << 20
# Controls that identify a GPU, size its memory or share memory. The rest would only make the traces large.
KEPT_CONTROLS = {0x201, 0x205, 0x275, 0x3D0B, 0x3D0C, 0x410110, 0x410120, 0x410121, 0x20801303}
KEPT_ESCAPES = {0x29, 0x2B, 0x34, 0x35, 0x4A, 0xC8}


def figure() -> None:
    bare = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = [line.split(",") for line in subprocess.check_output(query, env=bare, text=True).splitlines()]
    with open(os.environ["GPUTRACE_FILE"], "a") as trace:
        trace.write(f"figure {sum(int(used) for pid, used in rows if int(pid) == os.getpid())}\n")


def call(function: str, *arguments: object) -> None:
    status = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    if status:
        sys.exit(f"{function} failed with {status}")


def start() -> None:
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    figure()


def driver_api() -> None:
    start()
    address, pitch, context = c_uint64(), c_uint64(), c_void_p()
    for size in (512, 4325376, 64 * MIB):
        call("cuMemAlloc_v2", byref(address), c_uint64(size))
    figure()
    call("cuMemFree_v2", address)
    call("cuMemAllocPitch_v2", byref(address), byref(pitch), c_uint64(10001), c_uint64(3001), 4)
    call("cuMemAllocAsync", byref(address), c_uint64(64 * MIB + 1), None)
    call("cuCtxSetLimit", 0, c_uint64(4096))  # the stack size
    figure()
    call("cuCtxCreate_v2", byref(context), 0, 0)
    figure()
    call("cuCtxDestroy_v2", context)
    figure()
    call("cuDevicePrimaryCtxReset_v2", 0)
    figure()


def pytorch() -> None:
    torch = __import__("torch")
    layer = torch.nn.Linear(4096, 4096).cuda()
    figure()
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.randn(512, 4096, device="cuda")).sum().backward()
    optimizer.step()
    figure()
    del layer, optimizer
    torch.cuda.empty_cache()
    figure()


def ipc_export() -> None:
    start()
    address = c_uint64()
    call("cuMemAlloc_v2", byref(address), c_uint64(64 * MIB))
    call("cuIpcGetMemHandle", (c_int * 16)(), address)
    figure()
    call("cuMemFree_v2", address)
    figure()


PROGRAMS: dict[str, Callable[[], None]] = {
    program.__name__: program for program in (driver_api, pytorch, ipc_export)}


def is_kept(line: str) -> bool:
    fields = line.split()
    if fields[0] == "figure":
        return True
    escape = int(fields[2], 16) & 0xFF
    if escape == 0x2A:
        return int.from_bytes(bytes.fromhex(fields[4])[8:12], "little") in KEPT_CONTROLS
    return escape in KEPT_ESCAPES


def record(build: Path, output: Path, name: str) -> None:
    trace = output / f"{name}.trace"
    trace.write_text("")
    environment = {**os.environ, "GPUTRACE_FILE": str(trace),
                   "LD_PRELOAD": str(build / "tools/libgputrace.so")}
    subprocess.run([build / "gpuquota", "run", "--", sys.executable, __file__, name],
                   env=environment, check=True)
    query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    version, card = subprocess.check_output(query, text=True).splitlines()[0].split(", ")
    lines = filter(is_kept, trace.read_text().splitlines(keepends=True))
    trace.write_text(f"# {card}\ndriver {version}\n" + "".join(lines))


if __name__ == "__main__":
    if len(sys.argv) == 2 and sys.argv[1] in PROGRAMS:
        PROGRAMS[sys.argv[1]]()
    elif len(sys.argv) == 3:
        for program_name in PROGRAMS:
            record(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), program_name)
    else:
        sys.exit(__doc__)
