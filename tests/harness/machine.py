"""A simulated machine that a test keeps, and Python processes on it that the test drives step by step."""

import ast
import json
import os
import select
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
BUILD_DIR = Path(os.environ.get("BUILD_DIR", TESTS.parent / "build")).resolve()
SIMULATOR = BUILD_DIR / "gpuquota-sim"
NEW_PID_NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
TIMEOUT = 120


def find_sanitizer_runtime():
    """The ASan runtime that the built library needs, or "" if the build is a plain one."""
    needs = subprocess.run(["ldd", BUILD_DIR / "libgpuquota.so"], capture_output=True, text=True).stdout
    return next((word for word in needs.split() if word.startswith("/") and "libasan" in word), "")


SANITIZER_RUNTIME = find_sanitizer_runtime()


def has_pid_namespaces():
    return subprocess.run([*NEW_PID_NAMESPACE, "true"], capture_output=True).returncode == 0


class WorkerError(Exception):
    """The code raised in the worker, or the worker is gone."""


class Worker:
    """A Python process with `cuda`, `nvml`, `rm`, `os`, `time`, KIB, MIB and GIB at hand.

    Calling it runs code there, and returns the value of the last expression. Names persist between calls.
    """

    def __init__(self, prefix, env, **popen):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-m", "harness.repl"],
            env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **popen)

    def send(self, code):
        self.process.stdin.write(json.dumps(textwrap.dedent(code)) + "\n")
        self.process.stdin.flush()

    def receive(self):
        if not select.select([self.process.stdout], [], [], TIMEOUT)[0]:
            raise WorkerError(f"no answer in {TIMEOUT} s")
        line = self.process.stdout.readline()
        if not line:
            raise WorkerError(f"the worker ended with status {self.process.wait()}")
        succeeded, text = json.loads(line)
        if not succeeded:
            raise WorkerError(text)
        return ast.literal_eval(text)

    def __call__(self, code):
        self.send(code)
        return self.receive()

    def finish(self):
        """Lets the worker end by itself, and returns its exit status."""
        self.process.stdin.close()
        return self.process.wait(TIMEOUT)

    def kill(self):
        """Kills the process that was started: the worker, or the first command of its prefix."""
        self.process.kill()
        self.process.wait()


class Machine:
    """`options` are those of gpuquota-sim. Use it in a `with` block, which ends its workers."""

    def __init__(self, folder, *options):
        self.folder = Path(folder)
        self.prefix = [str(SIMULATOR), "--dir", str(folder)]
        self.workers = []
        subprocess.run([*self.prefix, *map(str, options)], check=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
            worker.process.stdout.close()
            worker.process.stdin.close()

    @staticmethod
    def environment(extra=None):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "GPUSIM_"))}
        return {**kept, "PYTHONPATH": str(TESTS), **(extra or {})}

    def run(self, *command, env=None, **run):
        return subprocess.run([*self.prefix, "--", *map(str, command)], env=self.environment(env),
                              **{"capture_output": True, "text": True, "timeout": TIMEOUT, **run})

    def worker(self, *prefix, env=None, **popen):
        """`prefix` is a command that runs the worker, such as NEW_PID_NAMESPACE."""
        if SANITIZER_RUNTIME and str(BUILD_DIR / "gpuquota") in map(str, prefix):
            env = {"LD_PRELOAD": SANITIZER_RUNTIME, **(env or {})}  # ahead of libc, it also guards the heap
        worker = Worker([*self.prefix, "--", *map(str, prefix)], self.environment(env), **popen)
        self.workers.append(worker)
        return worker

    def ask(self, *options):
        return subprocess.run([*self.prefix, *options], stdout=subprocess.PIPE, check=True).stdout

    def state(self):
        return json.loads(self.ask("--state"))

    def gpu(self, minor=0):
        return self.state()["gpus"][minor]

    def used(self, minor=0):
        return self.gpu(minor)["used"]

    def figures(self, minor=0):
        """The driver's bytes for each process, by its PID here."""
        return {process["pid"]: process["bytes"] for process in self.gpu(minor)["processes"]}

    def fail_next(self, allocations):
        self.ask("--fail-next", str(allocations))

    def reset_peak(self):
        self.ask("--reset-peak")
