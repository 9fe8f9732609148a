"""Jobs that together need twice the card are suspended, resumed, stopped and killed at random."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time

from harness.paths import CLI
from harness.process import TIMEOUT, poll

SEED = int(os.environ.get("STRESS_SEED", 1))
STEPS = 2000 if os.environ.get("STRESS_FORM") == "full" else 300
JOBS = 4
# Two processes. Each checks its data between pauses, and appends a byte to its file after every round.
JOB = """
import os, random, sys, threading, time
from harness import MIB, cuda
folder, child = sys.argv[1], os.fork()
context = cuda.start(); kernel = cuda.function(); data = cuda.alloc(8 * MIB); secret = os.urandom(64)
cuda.write(data, secret)
def launch():
    cuda.call("cuCtxSetCurrent", context); cuda.launch(kernel, 200000); cuda.synchronize()
with open(f"{folder}/{os.getpid()}.rounds", "wb", buffering=0) as rounds:
    while not os.path.exists(f"{folder}/end"):
        other = threading.Thread(target=launch); other.start()
        cuda.free(cuda.alloc(random.choice([2, 32]) * MIB)); cuda.memory_info()
        assert cuda.read(data, 64) == secret
        other.join(); rounds.write(b".")
        time.sleep(random.choice([0, 0, 0.02, 0.1, 0.4]))
if child:
    os.waitpid(child, 0)
"""


class Job:
    def __init__(self, machine, folder, number, chance):
        self.name, self.folder, self.was_hit = f"j{number}", folder / f"j{number}", False
        self.folder.mkdir()
        flags = chance.choice([(), ("--compute", "50"), ("--priority", "low")])
        command = [CLI, "run", "--name", self.name, "--memory", "1200M", "--wait", *flags, "--idle-suspend",
                   chance.choice(["0.05s", "0.2s"]), "--", sys.executable, "-S", "-c", JOB, self.folder]
        with open(self.folder / "log", "w") as log:
            self.run = subprocess.Popen([*machine.prefix, "--", *command], stdin=subprocess.DEVNULL,
                                        stderr=log, env=machine.environment(), start_new_session=True)

    def rounds(self):
        return {int(file.stem): file.stat().st_size for file in self.folder.glob("*.rounds")}

    def descriptor(self, chance):
        """Of one of its processes. Unlike a PID, it is not reused."""
        with contextlib.suppress(IndexError, ProcessLookupError):
            pid = chance.choice(sorted(self.rounds()))
            descriptor = os.pidfd_open(pid)
            if os.getsid(pid) == self.run.pid:
                return descriptor
            os.close(descriptor)


def send(descriptor, number):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(descriptor, number)


def test_no_state_is_lost_and_nothing_hangs(new_machine, tmp_path):
    machine, chance = new_machine("--gpus", "1", "--memory", "2700M"), random.Random(SEED)
    jobs = [Job(machine, tmp_path, number, chance) for number in range(JOBS)]
    commands, stopped = [], []

    def start_command(*words):
        commands.append(subprocess.Popen([*machine.prefix, "--", CLI, *words], env=machine.environment(),
                                         stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    try:
        for _ in range(STEPS):
            job, action = chance.choice(jobs[-JOBS:]), chance.random()
            if action < 0.45:
                start_command("suspend" if action < 0.15 else "resume", job.name)
            elif action < 0.6 and commands:
                chance.choice(commands[-4:]).kill()
            elif action < 0.66 and (descriptor := job.descriptor(chance)):
                send(descriptor, signal.SIGSTOP)
                stopped.append((time.monotonic() + chance.choice([0.01, 0.1, 0.5, 4]), descriptor))
            elif action < 0.675 and (descriptor := job.descriptor(chance)):
                job.was_hit = True
                send(descriptor, signal.SIGKILL)
                os.close(descriptor)
            elif action < 0.685:
                job.was_hit = True
                machine.cli("kill", job.name, "--signal", "KILL")
                jobs.remove(job)
                jobs[:0] = [job]
                jobs.append(Job(machine, tmp_path, len(jobs), chance))
            for due, descriptor in [entry for entry in stopped if entry[0] <= time.monotonic()]:
                send(descriptor, signal.SIGCONT)
                stopped.remove((due, descriptor))
                os.close(descriptor)
            time.sleep(chance.random() / 6)
        for _, descriptor in stopped:
            send(descriptor, signal.SIGCONT)
        for command in commands:
            command.kill(), command.wait()
        for job in jobs:
            start_command("resume", job.name)

        def state():
            return machine.cli("top").stdout + "".join((job.folder / "log").read_text() for job in jobs)
        for job in [job for job in jobs if not job.was_hit]:
            before = job.rounds()

            def has_gone_on():
                return sum(count > before.get(pid, 0) for pid, count in job.rounds().items()) == 2
            assert poll(has_gone_on), state()
        assert sum(quota["wakes"] for quota in machine.json("status")["quotas"]) >= JOBS
        for job in jobs:
            (job.folder / "end").touch()
        for job in jobs:
            assert poll(lambda: job.run.poll() is not None), state()
            assert job.was_hit or job.run.returncode == 0, state()
            assert "Traceback" not in (log := (job.folder / "log").read_text()) and "is lost" not in log, log
    finally:
        for _, descriptor in stopped:
            os.close(descriptor)
        for command in commands:
            command.kill(), command.wait(TIMEOUT)
        for job in jobs:
            if job.run.poll() is None:
                os.killpg(job.run.pid, signal.SIGKILL)
                job.run.wait()
    assert poll(machine.used, (0).__eq__) == 0
    assert poll(lambda: machine.json("queue")["queue"], [].__eq__) == []
