"""Starts workloads inside and outside quotas, and compares gpuquota's count with the driver's."""
import contextlib
import importlib.util
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from harness.gpu_oracle import Oracle

MIB = 1 << 20
GIB = 1 << 30
QUOTA = 4 * GIB
HERE = Path(__file__).resolve().parents[1] / "gpu"
BUILD = Path(os.environ.get("BUILD_DIR") or HERE.parents[1] / "build").resolve()
GPUQUOTA = BUILD / "gpuquota"
ANSWER_SECONDS = float(os.environ.get("GPU_TEST_TIMEOUT", 60))
SETTLE_SECONDS = 3
# Settings of the caller that would change what a test means.
FOREIGN_SETTINGS = ("GPUQUOTA_", "XLA_PYTHON_CLIENT_", "XLA_CLIENT_", "JAX_PLATFORM", "PYTORCH_ALLOC_CONF",
                    "PYTORCH_CUDA_ALLOC_CONF", "CUDA_DEVICE_")
NCCL_SETTINGS = {"NCCL_CUMEM_ENABLE": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1",
                 "NCCL_RAS_ENABLE": "0", "NCCL_DEBUG": "WARN"}


def compiled(name, needs):
    path = BUILD / "tests" / "gpu" / name
    if not path.exists():
        pytest.skip(f"{path} is not built: it needs {needs} and -DGPUQUOTA_TESTS=ON")
    return [str(path)]


def cuda_workload():
    return compiled("cuda_workload", "nvcc")


def vulkan_workload(card):
    return compiled("vulkan_workload", "the Vulkan headers") + [card.uuid]


def python_workload(script, *arguments, needs=()):
    for module in needs:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"the Python module {module} is not installed")
    return [sys.executable, str(HERE / "workloads" / script), *arguments]


def mib(size):
    return f"{size / MIB:.1f}"


def same_mib(one, other):
    return abs(one - other) < MIB


def settled(read, accept):
    """Reads until the value is accepted or time is up (some frees end after their call), and returns it."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while not accept(value := read()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


def record(name, **figures):
    """Adds a line to the file that GPU_TEST_RESULTS names."""
    line = f"{name:28} " + "  ".join(f"{key}={value}" for key, value in figures.items())
    print(line)
    if path := os.environ.get("GPU_TEST_RESULTS"):
        with open(path, "a") as results:
            results.write(line + "\n")


class Workload:
    """A running workload; workloads/workload.cuh describes how it is spoken to."""

    def __init__(self, command, environment, log, descriptors):
        self.log = log
        self.lines = queue.SimpleQueue()
        self.asked = "(start)"
        self.pid = None
        with open(log, "a") as stderr:
            self.process = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE,
                                            stdout=subprocess.PIPE, stderr=stderr, text=True,
                                            errors="replace", pass_fds=descriptors, start_new_session=True)
        threading.Thread(target=self.read_lines, daemon=True).start()

    def read_lines(self):
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith("@{"):
                    self.lines.put(line[1:])
                elif line.strip():
                    with open(self.log, "a") as log:
                        log.write(line)
        self.lines.put(None)

    def send(self, *words):
        self.asked = " ".join(map(str, words))
        with contextlib.suppress(BrokenPipeError):  # receive() says how it ended
            os.write(self.process.stdin.fileno(), self.asked.encode() + b"\n")

    def receive(self, may_fail=False):
        try:
            line = self.lines.get(timeout=ANSWER_SECONDS)
        except queue.Empty:
            pytest.fail(f"no answer to '{self.asked}' in {ANSWER_SECONDS:g} s; threads: {self.threads()}")
        if line is None:
            pytest.fail(f"the workload ended with status {self.process.wait(10)} during '{self.asked}'")
        answer = json.loads(line)
        if "skip" in answer:
            pytest.skip(answer["skip"])
        if "error" in answer and not may_fail:
            pytest.fail(f"'{self.asked}' failed: {answer['error']}")
        return answer

    def do(self, *words):
        self.send(*words)
        return self.receive()

    def error_of(self, *words):
        self.send(*words)
        return self.receive(may_fail=True).get("error", "no error")

    def threads(self):
        """The name of each thread, and where in the kernel it waits."""
        found = []
        for task in Path(f"/proc/{self.pid}/task").glob("*"):
            with contextlib.suppress(OSError):
                wchan = task / "wchan"
                found.append(((task / "comm").read_text().strip(), wchan.exists() and wchan.read_text()))
        return found

    def messages(self):
        return [line for line in self.log.read_text(errors="replace").splitlines()
                if line.startswith("gpuquota: ")]

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self.process.wait(ANSWER_SECONDS)

    def finish(self):
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait(ANSWER_SECONDS)


class Machine:
    """Everything that one test starts."""

    def __init__(self, card, folder):
        self.card = card
        self.folder = folder
        self.workloads = []
        self.quotas = []
        (folder / "quotas").mkdir(mode=0o700)
        self.environment = {name: value for name, value in os.environ.items()
                            if not name.startswith(FOREIGN_SETTINGS)}
        self.environment.update(GPUQUOTA_DIR=str(folder / "quotas"), CUDA_VISIBLE_DEVICES=card.uuid,
                                OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1")

    def start(self, command, settings=None, descriptors=()):
        """Starts a workload outside any quota."""
        log = self.folder / f"workload-{len(self.workloads)}.log"
        workload = Workload(command, {**self.environment, **(settings or {})}, log, descriptors)
        self.workloads.append(workload)
        workload.pid = workload.receive()["pid"]
        return workload

    def quota(self, *options):
        quota = Quota(self, f"test{len(self.quotas)}", options or ("--memory", f"{QUOTA // MIB}M"))
        self.quotas.append(quota)
        return quota

    def output(self, command):
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True,
                              timeout=ANSWER_SECONDS)
        assert done.returncode == 0, f"{command} ended with {done.returncode}: {done.stderr}"
        return done.stdout

    def logs(self):
        return "".join(f"--- {' '.join(workload.process.args)}\n{text[-1500:]}" for workload in self.workloads
                       if (text := workload.log.read_text(errors="replace")))

    def close(self):
        for workload in self.workloads:
            workload.process.stdin.close()
        for workload in self.workloads:
            workload.finish()
        for quota in self.quotas:
            quota.oracle.stop()


class Quota:
    def __init__(self, machine, name, options):
        self.machine = machine
        self.name = name
        self.run = [str(GPUQUOTA), "run", "--name", name, *options, "--"]
        self.oracle = Oracle(machine.card)

    def start(self, command, settings=None, descriptors=()):
        workload = self.machine.start(self.run + command, settings, descriptors)
        self.oracle.watch(workload.pid)
        return workload

    def start_cuda(self, settings=None, descriptors=()):
        workload = self.start(cuda_workload(), settings, descriptors)
        workload.do("init")
        return workload

    def status(self):
        """What `gpuquota status` says of the GPU under test."""
        report = json.loads(self.machine.output([str(GPUQUOTA), "status", self.name, "--json"]))
        gpus = [gpu for quota in report["quotas"] for gpu in quota["gpus"]
                if gpu["uuid"] == self.machine.card.uuid]
        assert len(gpus) == 1, f"status does not list {self.machine.card.uuid} once: {report}"
        return gpus[0]

    def used(self):
        return self.status()["used_bytes"]

    def counts(self):
        """Our count and the driver's, while the workloads stand still."""
        return settled(lambda: (self.used(), self.oracle.total()), lambda pair: same_mib(*pair))

    def agreed_count(self, when):
        ours, drivers = self.counts()
        assert same_mib(ours, drivers), f"{when}: we count {mib(ours)} MiB, the driver {mib(drivers)}"
        return drivers
