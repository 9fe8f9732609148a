"""Reports what NVML, nvidia-smi and CUDA show to a process inside a quota.

usage: inspector.py GPU-UUID [COMMAND OF A CHILD WORKLOAD]
"""
import ctypes
import functools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pynvml

from libcuda import Libcuda
from protocol import serve

MIB = 1 << 20
PROCESSES_MAX = 256


class ProcessV1(ctypes.Structure):
    _fields_ = [("pid", ctypes.c_uint), ("used", ctypes.c_uint64)]


class ProcessV2(ctypes.Structure):
    _fields_ = ProcessV1._fields_ + [("gpu_instance", ctypes.c_uint), ("compute_instance", ctypes.c_uint)]


class Inspector:
    def __init__(self, uuid, child_command):
        self.uuid = uuid
        self.child_command = child_command
        self.cuda = None

    @functools.cached_property
    def gpu(self):
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(self.uuid.encode())

    def hold(self, size):
        """Makes the context on a thread that then ends; some drivers file it under that thread's ID."""
        self.cuda = Libcuda()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.cuda.create_context).result()
        self.cuda.call("cuCtxSetCurrent", self.cuda.context)
        self.cuda.allocate(size)

    def start_child(self):
        """A second process in the same quota and PID namespace."""
        self.child = subprocess.Popen(self.child_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                                      text=True)
        return {"child": self.child_answer()["pid"]}

    def child_answer(self):
        return json.loads(self.child.stdout.readline()[1:])

    def tell_child(self, *words):
        print(*words, file=self.child.stdin, flush=True)
        if error := self.child_answer().get("error"):
            raise RuntimeError(error)

    def smi(self, query):
        command = ["nvidia-smi", "-i", self.uuid, query, "--format=csv,noheader,nounits"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"nvidia-smi ended with {done.returncode}: {done.stdout} {done.stderr}")
        return [[int(cell) for cell in line.split(",")] for line in done.stdout.splitlines() if line.strip()]

    def memory(self):
        """Total, used and free bytes by each source."""
        first = pynvml.nvmlDeviceGetMemoryInfo(self.gpu)
        second = pynvml.nvmlDeviceGetMemoryInfo(self.gpu, version=pynvml.nvmlMemory_v2)
        smi = self.smi("--query-gpu=memory.total,memory.used,memory.free")[0]
        sources = {"nvml-v1": [first.total, first.used, first.free],
                   "nvml-v2": [second.total, second.used, second.free],
                   "nvidia-smi": [figure * MIB for figure in smi]}
        if self.cuda:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            self.cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
            sources["cuda"] = [total.value, total.value - free.value, free.value]
        return {"sources": sources}

    def process_list(self, function, entry):
        count = ctypes.c_uint(PROCESSES_MAX)
        entries = (entry * PROCESSES_MAX)()
        if result := function(self.gpu, ctypes.byref(count), entries):
            raise RuntimeError(f"{function.__name__} gave NVML error {result}")
        return [[process.pid, process.used] for process in entries[:count.value]]

    def processes(self, kind):
        """PID and bytes of each "Compute" or "Graphics" process, by every version of the call."""
        library = ctypes.CDLL("libnvidia-ml.so.1")
        sources = {}
        for suffix, entry in ("", ProcessV1), ("_v2", ProcessV2), ("_v3", ProcessV2):
            name = f"nvmlDeviceGet{kind}RunningProcesses{suffix}"
            if hasattr(library, name):
                sources[name] = self.process_list(getattr(library, name), entry)
        if kind == "Compute":
            sources["nvidia-smi"] = [[pid, used * MIB]
                                     for pid, used in self.smi("--query-compute-apps=pid,used_memory")]
        return {"sources": sources}

    def samples(self):
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self.gpu, 0)
        except pynvml.NVMLError_NotFound:
            samples = []
        return {"pids": [sample.pid for sample in samples if sample.pid or sample.smUtil]}


if __name__ == "__main__":
    serve(Inspector(sys.argv[1], sys.argv[2:]))
