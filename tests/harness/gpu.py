"""Starts workloads inside and outside quotas, and compares gpuquota's count with the driver's."""
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from . import GIB, MIB
from .gpu_oracle import Oracle
from .paths import BUILD_DIR, CLI, TESTS
from .process import Worker, output, poll, run

QUOTA = 4 * GIB
WORKLOADS = TESTS / "gpu" / "workloads"
ANSWER_SECONDS = float(os.environ.get("GPU_TEST_TIMEOUT", 60))
SETTLE_SECONDS = 20
# Settings of the caller that would change what a test means.
FOREIGN_SETTINGS = ("GPUQUOTA_", "XLA_PYTHON_CLIENT_", "XLA_CLIENT_", "JAX_PLATFORM", "PYTORCH_ALLOC_CONF",
                    "PYTORCH_CUDA_ALLOC_CONF", "CUDA_DEVICE_")
NCCL_SETTINGS = {"NCCL_CUMEM_ENABLE": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1",
                 "NCCL_RAS_ENABLE": "0", "NCCL_DEBUG": "WARN"}


def compiled(name, needs):
    path = BUILD_DIR / "tests" / "gpu" / name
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
    return [sys.executable, str(WORKLOADS / script), *arguments]


def mib(size):
    return f"{size / MIB:.1f}"


def same_mib(one, other):
    return abs(one - other) < MIB


def settled(read, accept):
    """Reads until the value is accepted or time is up (some frees end after their call), and returns it."""
    return poll(read, accept, SETTLE_SECONDS)


def record(name, **figures):
    """Adds a line to the file that GPU_TEST_RESULTS names."""
    line = f"{name:28} " + "  ".join(f"{key}={value}" for key, value in figures.items())
    print(line)
    if path := os.environ.get("GPU_TEST_RESULTS"):
        with open(path, "a") as results:
            results.write(line + "\n")


class Workload(Worker):
    """A running workload. Its first answer gives its PID; an answer may hold an "error" or a "skip"."""

    pid = None

    def describe(self):
        return f"{super().describe()}; threads: {self.threads()}"

    def receive(self, may_fail=False):
        answer = super().receive()
        if "skip" in answer:
            pytest.skip(answer["skip"])
        if "error" in answer and not may_fail:
            pytest.fail(f"'{self.request}' failed: {answer['error']}")
        return answer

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
        return [line for line in self.stderr() if line.startswith("gpuquota: ")]

    def kill(self):
        """Kills the workload itself, and waits for `run` to end."""
        os.kill(self.pid, signal.SIGKILL)
        self.process.wait(ANSWER_SECONDS)


class GpuMachine:
    """Everything that one test starts."""

    def __init__(self, card, folder):
        self.card = card
        self.folder = folder
        self.workloads = []
        self.quotas = []
        (folder / "quotas").mkdir(mode=0o700)
        self.environment = {name: value for name, value in os.environ.items()
                            if not name.startswith(FOREIGN_SETTINGS)}
        self.environment.update(GPUQUOTA_DIR=str(folder / "quotas"), GPUQUOTA_NODE_DIR=str(folder / "quotas"),
                                CUDA_VISIBLE_DEVICES=card.uuid,
                                OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", HF_HUB_OFFLINE="1")

    def start(self, command, settings=None, descriptors=()):
        """Starts a workload outside any quota."""
        log = self.folder / f"workload-{len(self.workloads)}.log"
        workload = Workload(command, {**self.environment, **(settings or {})}, log, ANSWER_SECONDS,
                            pass_fds=descriptors)
        self.workloads.append(workload)
        workload.pid = workload.receive()["pid"]
        return workload

    def quota(self, *options):
        quota = Quota(self, f"test{len(self.quotas)}", options or ("--memory", f"{QUOTA // MIB}M"))
        self.quotas.append(quota)
        return quota

    def output(self, command):
        return output(run(*command, env=self.environment, timeout=ANSWER_SECONDS))

    def logs(self):
        return "".join(f"--- {' '.join(workload.process.args)}\n{text[-1500:]}" for workload in self.workloads
                       if (text := workload.log.read_text(errors="replace")))

    def statuses(self):
        """For the report of a failed test."""
        try:
            result = run(CLI, "status", "--json", env=self.environment, timeout=10)
        except subprocess.TimeoutExpired as error:
            return str(error)
        return " ".join(result.stdout.split()) + result.stderr

    def close(self):
        for workload in self.workloads:
            workload.close_stdin()
        for workload in self.workloads:
            workload.close(grace=5)
        for quota in self.quotas:
            quota.oracle.stop()


class Quota:
    def __init__(self, machine, name, options):
        self.machine = machine
        self.name = name
        self.run = [str(CLI), "run", "--name", name, *options, "--"]
        self.oracle = Oracle(machine.card)

    def start(self, command, settings=None, descriptors=()):
        workload = self.machine.start(self.run + command, settings, descriptors)
        self.oracle.watch(workload.pid)
        return workload

    def start_cuda(self, settings=None, descriptors=()):
        workload = self.start(cuda_workload(), settings, descriptors)
        workload.ask("init")
        return workload

    def status(self):
        """What `gpuquota status` says of the GPU under test."""
        report = json.loads(self.machine.output([str(CLI), "status", self.name, "--json"]))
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
