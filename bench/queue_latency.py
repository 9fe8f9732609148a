#!/usr/bin/env python3
"""Times the queue: from room appearing to the next command starting, and what a waiter costs meanwhile.

It fills the first visible GPU, with jobs of 60% of its size unless a case says otherwise.
Room appears in two ways: a job with a reservation ends, or a program outside gpuquota frees its memory,
which the first waiter can find only by polling.
Exits with 1 if a goal is missed, with 2 if it cannot measure.
"""
import argparse
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Iterator

from workers import HERE, Answer, WorkerError, built, in_quota, private_quotas, save_json

GOAL_SECONDS = 0.1
GOAL_CORE = 0.001
SMALL = 2 << 30
Process = subprocess.Popen[str]
COMMAND = ["sh", "-c", "echo; read line"]
# Each line takes the memory or frees it.
OUTSIDER = """
import sys
from harness import cuda
cuda.start()
while sys.stdin.readline():
    held = cuda.alloc(int(sys.argv[1])); print(flush=True)
    sys.stdin.readline(); cuda.free(held); print(flush=True)
"""


def ask(verb: str) -> Any:
    return json.loads(subprocess.run([built("gpuquota"), verb, "--json"], stdout=subprocess.PIPE,
                                     check=True).stdout)[verb]


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[Process]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
                          text=True, env={**os.environ, "PYTHONPATH": str(HERE.parent / "tests")}) as process:
        try:
            yield process
        finally:
            process.terminate()


def tell(process: Process) -> None:
    assert process.stdin
    print(file=process.stdin, flush=True)


def hear(process: Process) -> float:
    assert process.stdout and process.stderr
    if not process.stdout.readline():
        raise WorkerError(f"a process ended: {process.stderr.read()}")
    return time.monotonic()


def enqueue(stack: contextlib.ExitStack, size: int, count: int = 1) -> list[Process]:
    """Returns once all the jobs wait."""
    command = [*in_quota("--memory", f"{size}B", "--gpus", "1", "--wait"), *COMMAND]
    jobs = [stack.enter_context(started(command)) for _ in range(count)]
    for job in jobs:
        assert job.stderr
        if "is waiting" not in (line := job.stderr.readline()):
            raise WorkerError(f"a job did not wait: {line}")
    return jobs


def cpu_seconds(process: Process) -> float:
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9


def core_shares(jobs: list[Process], seconds: float) -> list[float]:
    time.sleep(0.5)
    before, began = [cpu_seconds(job) for job in jobs], time.monotonic()
    time.sleep(seconds)
    elapsed = time.monotonic() - began
    return [(cpu_seconds(job) - earlier) / elapsed for job, earlier in zip(jobs, before)]


def timed(make_room: Callable[[], float], job: Process) -> float:
    time.sleep(0.2 + random.random() / 10)
    room_at = make_room()
    return hear(job) - room_at


def behind_jobs(size: int, waiters: int, rounds: int, seconds: float) -> Answer:
    """The time counts from telling the running command to end, so it includes the freeing of its memory."""
    with contextlib.ExitStack() as stack:
        running = stack.enter_context(started([*in_quota("--reserve", f"{size}B"), *COMMAND]))
        hear(running)
        first = [enqueue(stack, size)[0] for _ in range(rounds)]
        shares = core_shares(first + enqueue(stack, size, max(waiters - rounds, 0)), seconds)

        def end_running() -> float:
            now = time.monotonic()
            tell(running)
            return now

        times = []
        for job in first:
            times.append(timed(end_running, job))
            running = job
    return {"waiters": len(shares), "seconds": times, "core_shares": shares}


def behind_outsider(size: int, rounds: int, seconds: float) -> Answer:
    times, shares = [], [0.0]
    with started([sys.executable, "-c", OUTSIDER, str(size)]) as outsider:
        def toggle() -> float:
            tell(outsider)
            return hear(outsider)

        for number in range(rounds):
            toggle()
            with contextlib.ExitStack() as stack:
                [job] = enqueue(stack, size)
                shares = core_shares([job], seconds) if number == 0 else shares
                times.append(timed(toggle, job))
                tell(job)
                job.wait()
    return {"waiters": 1, "seconds": times, "core_shares": shares}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiters", type=int, default=500, choices=range(1, 2001), metavar="1..2000")
    parser.add_argument("--rounds", type=int, default=10, choices=range(1, 101), metavar="1..100")
    parser.add_argument("--seconds", type=int, default=5, choices=range(1, 601), metavar="1..600",
                        help="for how long CPU time is measured; four times that in the long queue, whose "
                             "waiters reread it only rarely")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    try:
        with private_quotas(), tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            card = min((card for card in ask("devices") if card["cuda_ordinal"] is not None),
                       key=lambda card: int(card["cuda_ordinal"]), default=None)
            if not card:
                raise WorkerError("there is no GPU")
            os.environ["GPUQUOTA_NODE_DIR"] = folder
            os.environ["CUDA_VISIBLE_DEVICES"] = card["mig_uuid"] or card["uuid"]
            size = card["free_bytes"] * 6 // 10 >> 21 << 21
            rounds, seconds = options.rounds, options.seconds
            report = {"a job ends": behind_jobs(size, rounds, rounds, seconds),
                      "a job ends, long queue": behind_jobs(size, options.waiters, rounds, 4 * seconds),
                      "an outsider frees": behind_outsider(size, rounds, seconds)}
            # The driver scrubs freed memory before it hands it out again, so a small job starts sooner.
            with started([sys.executable, "-c", OUTSIDER, str(card["free_bytes"] - 2 * SMALL)]) as filler:
                tell(filler)
                hear(filler)
                report["a job of 2 GiB ends"] = behind_jobs(SMALL, rounds, rounds, seconds)
    except (WorkerError, OSError, subprocess.CalledProcessError) as error:
        print(f"queue_latency.py: {error}", file=sys.stderr)
        return 2
    print(f"{card['name']}; the goals are {GOAL_SECONDS * 1e3:.0f} ms and {GOAL_CORE:.1%} of a core")
    print(f"{'':24}{'waiters':>8}{'median':>10}{'longest':>10}{'mean CPU':>10}{'most CPU':>10}")
    for case, figures in report.items():
        times, shares = figures["seconds"], figures["core_shares"]
        print(f"{case:24}{figures['waiters']:8}{statistics.median(times) * 1e3:7.1f} ms"
              f"{max(times) * 1e3:7.1f} ms{statistics.mean(shares):10.3%}{max(shares):10.3%}")
    save_json(options.json, report)
    return int(any(max(figures["seconds"]) > GOAL_SECONDS or max(figures["core_shares"]) > GOAL_CORE
                   for figures in report.values()))


if __name__ == "__main__":
    sys.exit(main())
