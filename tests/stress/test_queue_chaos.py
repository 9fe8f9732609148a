"""A long queue on eight cards, while jobs, keepers and waiters are killed and stopped at random."""

import contextlib
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

from harness import GIB
from harness.node import node_dir
from harness.paths import CLI
from harness.process import TIMEOUT, poll

SEED = int(os.environ.get("STRESS_SEED", 1))
WAITERS = 500 if os.environ.get("STRESS_FORM") == "full" else 100
CARDS = 8
# Takes the whole reservation on each GPU, twice. Memory that was promised twice would be refused.
JOB = """
import os, sys, time
from harness import rm
clients = [rm.Client(int(gpu)) for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
for _ in range(2):
    handles = [client.allocate(int(sys.argv[1]))[0] for client in clients]
    time.sleep(float(sys.argv[2]))
    for client, handle in zip(clients, handles):
        client.free(handle)
"""


def children(pid):
    with contextlib.suppress(OSError):
        return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return []


def name_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text().strip()


def members(run):
    """Descriptors for `run`, its keeper and its command. Unlike PIDs, they are not reused."""
    keepers = [pid for pid in children(run.pid) if name_of(pid) == "gq-keeper"]
    found = []
    for pid in [run.pid, *keepers, *(pid for keeper in keepers for pid in children(keeper))]:
        with contextlib.suppress(ProcessLookupError):
            found.append(os.pidfd_open(pid))
    return found


def send(descriptor, number):
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(descriptor, number)


def test_nothing_deadlocks_starves_or_is_promised_twice(new_machine, tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    machine, chance = new_machine("--gpus", CARDS), random.Random(SEED)
    gate = machine.job(name="gate", flags=("--gpus", CARDS))
    gate("None")
    runs, victims, stopped = [], set(), []
    try:
        for number in range(WAITERS):
            size = chance.choice([1, 2, 4, 7, 10, 15]) * GIB
            visible = chance.sample(range(CARDS), chance.choice([1, 2, 4, CARDS, CARDS, CARDS]))
            count = min(chance.choice([1, 1, 1, 1, 2, 4]), len(visible))
            sizing = ["--memory", f"{size}B"] if chance.random() < 0.9 else []
            command = [*machine.prefix, "--", CLI, "run", "--name", f"j{number}", *sizing, "--gpus", count,
                       "--wait", "--", sys.executable, "-S", "-c", JOB, size, chance.random() / 10]
            with open(tmp_path / f"j{number}.log", "w") as log:
                runs.append(subprocess.Popen(
                    list(map(str, command)), stdin=subprocess.DEVNULL, stderr=log, start_new_session=True,
                    env=machine.environment({"CUDA_VISIBLE_DEVICES": ",".join(map(str, visible))})))
        assert poll(lambda: len(machine.json("queue")["queue"]), WAITERS.__eq__) == WAITERS
        gate.finish()

        left, progress_at = WAITERS, time.monotonic()
        while alive := [run for run in runs if run.poll() is None]:
            now = time.monotonic()
            left, progress_at = len(alive), now if len(alive) < left else progress_at
            assert now - progress_at < TIMEOUT, machine.cli("top").stdout
            for due, descriptor in [entry for entry in stopped if entry[0] <= now]:
                send(descriptor, signal.SIGCONT)
                stopped.remove((due, descriptor))
                os.close(descriptor)
            # The earliest are the ones that run or are about to. A third at most are touched.
            if len(victims) < (WAITERS - left + 12) / 3:
                victim = chance.choice(alive[:12] if chance.random() < 0.8 else alive)
                victims.add(victim)
                descriptors = members(victim)
                chance.shuffle(descriptors)
                for descriptor in descriptors[:1]:
                    number = chance.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP, signal.SIGSTOP])
                    send(descriptor, number)
                    if number == signal.SIGSTOP:
                        pause = chance.choice([0.01, 0.1, 0.1, 0.3, 0.3, 1, 1, 7])
                        stopped.append((now + pause, os.dup(descriptor)))
                for descriptor in descriptors:
                    os.close(descriptor)
            time.sleep(chance.random() / 20)
    finally:
        for _, descriptor in stopped:
            send(descriptor, signal.SIGCONT)
            os.close(descriptor)
        for run in runs:
            if run.poll() is None:
                os.killpg(run.pid, signal.SIGKILL)
                run.wait()

    failures = {number: (run.returncode, (tmp_path / f"j{number}.log").read_text())
                for number, run in enumerate(runs) if run.returncode and run not in victims}
    assert not failures and WAITERS / 10 < len(victims) < WAITERS / 2
    assert poll(lambda: sum(gpu["used"] for gpu in machine.state()["gpus"]), (0).__eq__) == 0
    assert machine.json("queue") == {"queue": []}
    assert poll(lambda: machine.json("queue") and list(node_dir().glob("*.record")), [].__eq__) == []
