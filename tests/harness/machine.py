"""A simulated machine with gpuquota on it, and Python processes there that a test drives step by step."""

import ast
import json
import marshal
import os
import signal
import socket
import sys
import textwrap
from pathlib import Path

from .paths import CLI, LIBRARY, SANITIZER_RUNTIME, SIMULATOR, TESTS
from .process import TIMEOUT, Worker, WorkerError, output, run

NEW_PID_NAMESPACE = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
# Without site-packages, Python starts faster.
REPL = [sys.executable, "-S", "-c", "import harness.repl; harness.repl.main()"]


def preloading(*libraries):
    """A prefix that puts libraries before those that are preloaded already."""
    return ["sh", "-c", 'LD_PRELOAD="$0:$LD_PRELOAD" exec "$@"', ":".join(map(str, libraries))]


def python(code):
    """A command that runs code with `cuda`, `nvml`, `rm`, `os`, MIB and GIB at hand."""
    return [sys.executable, "-c", f"import os; from harness import GIB, MIB, cuda, nvml, rm\n{code}"]


def hold(worker, mebibytes, gpu=0):
    """Makes a context in the worker and takes memory. Returns the PID."""
    return worker(f"cuda.start({gpu}); held = cuda.alloc({mebibytes} * MIB); os.getpid()")


class PythonWorker(Worker):
    """A Python process with `cuda`, `nvml`, `rm`, `os`, `time`, KIB, MIB, GIB and MS at hand.

    Calling it runs code there, and returns the value of the last expression. Names persist between calls.
    Code that never returns, such as an exec, can answer None by printing the line "@{}" on descriptor 1.
    """

    def __init__(self, prefix, env, log=None, **popen):
        super().__init__([*prefix, *REPL], env, log, **popen)

    def send(self, code):
        tree = ast.parse(textwrap.dedent(code))
        has_value = tree.body and isinstance(tree.body[-1], ast.Expr)
        last = ast.Expression(tree.body.pop().value) if has_value else "None"
        compiled = compile(tree, "<worker>", "exec"), compile(last, "<worker>", "eval")
        super().send(marshal.dumps(compiled).hex())
        self.request = code

    def receive(self, timeout=None):
        answer = {key: bytes.fromhex(text).decode() for key, text in super().receive(timeout).items()}
        if "error" in answer:
            raise WorkerError(answer["error"])
        return ast.literal_eval(answer.get("value", "None"))

    def __call__(self, code):
        self.send(code)
        return self.receive()


def close_workers(workers):
    """Ends them, and copies their logs to stderr, which pytest shows if the test has failed."""
    for worker in workers:
        worker.close()
    for log in dict.fromkeys(worker.log for worker in workers if worker.log):
        sys.stderr.write(log.read_text(errors="replace"))


class Machine:
    """`options` are those of gpuquota-sim. Use it in a `with` block, which ends its workers."""

    def __init__(self, folder, *options):
        self.folder = Path(folder)
        self.prefix = [str(SIMULATOR), "--dir", str(folder)]
        self.workers = []
        self.simulator(*options)
        self.sockets = socket.socketpair()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        close_workers(self.workers)
        for end in self.sockets:
            end.close()

    # Starting processes

    @staticmethod
    def environment(extra=None):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("CUDA_", "GPUSIM_"))}
        return {**kept, "PYTHONPATH": str(TESTS), **{k: str(v) for k, v in (extra or {}).items()}}

    def run(self, *command, env=None, **options):
        return run(*self.prefix, "--", *command, env=self.environment(env), **options)

    def worker(self, *prefix, env=None, log=None):
        """`prefix` is a command that runs the worker, such as NEW_PID_NAMESPACE."""
        if SANITIZER_RUNTIME and str(CLI) in map(str, prefix):
            env = {"LD_PRELOAD": SANITIZER_RUNTIME, **(env or {})}  # ahead of libc, it also guards the heap
        worker = PythonWorker([*self.prefix, "--", *prefix], self.environment(env),
                              log or self.folder / f"worker-{len(self.workers)}.log",
                              pass_fds=[end.fileno() for end in self.sockets])
        self.workers.append(worker)
        return worker

    def job(self, *memory, name="q", flags=(), before=(), inside=(), env=None):
        """A worker under `gpuquota run`, with one --memory for each size."""
        sizes = [word for size in memory for word in ("--memory", size)]
        return self.worker(*before, CLI, "run", "--name", name, *sizes, *flags, "--", *inside, env=env)

    def preloaded(self, **settings):
        """A worker with the library but without the CLI. MEMORY="4G" stands for GPUQUOTA_MEMORY=4G."""
        return self.worker(*preloading(LIBRARY, *filter(None, [SANITIZER_RUNTIME])),
                           env={f"GPUQUOTA_{name}": value for name, value in settings.items()})

    @staticmethod
    def kill(job):
        """Kills the Python process of a job, and waits for `run` to end."""
        os.kill(job("os.getpid()"), signal.SIGKILL)
        job.process.wait(TIMEOUT)

    def pass_fd(self, sender, receiver):
        """Moves the descriptor called `fd` from one worker to another, through SCM_RIGHTS."""
        out, back = (f"socket.socket(fileno=os.dup({end.fileno()}))" for end in self.sockets)
        sender(f"import socket; socket.send_fds({out}, [b'x'], [fd]); os.close(fd)")
        receiver(f"import socket; fd = socket.recv_fds({back}, 1, 1)[1][0]")

    # The simulated driver's view

    def simulator(self, *options):
        return output(run(*self.prefix, *options))

    def state(self):
        return json.loads(self.simulator("--state"))

    def gpu(self, minor=0):
        return self.state()["gpus"][minor]

    def used(self, minor=0):
        return self.gpu(minor)["used"]

    def figures(self, minor=0):
        """The driver's bytes for each process, by its PID here."""
        return {process["pid"]: process["bytes"] for process in self.gpu(minor)["processes"]}

    def fail_next(self, allocations):
        self.simulator("--fail-next", allocations)

    def reset_peak(self):
        self.simulator("--reset-peak")

    # gpuquota's view

    def cli(self, *words, **options):
        return self.run(CLI, *words, **options)

    def json(self, *words, env=None):
        return json.loads(output(self.cli(*words, "--json", env=env)))

    def quota(self, name="q"):
        [quota] = self.json("status", name)["quotas"]
        return quota

    def account(self, name="q", index=0):
        """What `status` says of the quota on the GPU with this NVML index."""
        [gpu] = [gpu for gpu in self.quota(name)["gpus"] if gpu["index"] == index]
        return gpu

    def count(self, name="q", index=0):
        return self.account(name, index)["used_bytes"]

    def holders(self):
        """What `status` says of the processes on GPU 0, in the form of figures()."""
        return {row["pid"]: row["used_bytes"] for row in self.account()["processes"] if row["used_bytes"]}

    def agreed(self, name="q", minor=0):
        """The quota's count, which must equal the driver's figures for all processes."""
        count = self.count(name, minor)
        assert count == sum(self.figures(minor).values())
        return count
