#!/usr/bin/env python3
"""Measures what a quota costs as its processes grow in number, against bare in the same run.

Needs driver 535 or later, and about 2.5 GiB of the first GPU. It also runs under gpuquota-sim, but those
figures say nothing of a real driver. Exits with 1 if a goal is missed, with 2 if it cannot measure.
"""
import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Iterator, Optional

from workers import Answer, Worker, WorkerError, built, finish, in_quota, private_quotas, save_json

LIMIT_MIB = 3072
BATCH_SIZE, PROCESSES = 300, 1000
BATCH_SECONDS, ROUNDS_MIN, ROUNDS_MAX = 60, 2, 30
UNITS = {"ms": 1e3, "us": 1e6, "KiB": 1}


@dataclass
class Row:
    case: str
    unit: str
    bare: float
    added: float
    goal: Optional[float] = None
    noise: float = 0

    def verdict(self) -> str:
        if self.goal is None:
            return ""
        return "met" if self.added < self.goal else "inside noise" if self.added < self.noise else "MISSED"

    def show(self) -> None:
        scale = UNITS[self.unit]
        noise = f"+-{self.noise * scale:.2f}" if self.noise else ""
        goal = f"under {self.goal * scale:g}: {self.verdict()}" if self.goal else ""
        print(f"{self.case:44} {self.unit:>4} {self.bare * scale:10.2f} {self.added * scale:+9.2f} {noise:9} "
              f"{1 + self.added / self.bare:6.3f}  {goal}", flush=True)


def start(limited: bool, *words: object) -> Worker:
    prefix = in_quota("--name", "scale", "--memory", f"{LIMIT_MIB}M") if limited else []
    return Worker([*prefix, built("bench/scale_worker"), *map(str, words)])


def checked(answer: Answer) -> Answer:
    if answer["total"] != LIMIT_MIB << 20:
        raise WorkerError(f"the quota is not in force: a worker sees {answer['total']} bytes")
    return answer


def measure(limited: bool, *words: object) -> Answer:
    worker = start(limited, *words)
    try:
        return checked(worker.receive()) if limited else worker.receive()
    finally:
        finish([worker])


def measure_start_up(folder: Path) -> Iterator[Row]:
    link = folder / "true.ledger.so"  # as `run` preloads it
    link.symlink_to(built("libgpuquota.so"))
    true = measure(False, "true", link)
    yield Row("/bin/true", "us", true["bare"], true["limited"] - true["bare"], 200e-6)
    bare, limited = (measure(side, "memory", "-")["kib"] for side in (False, True))
    yield Row("private memory of a process", "KiB", bare, limited - bare, 1024)


def noise_of_median(values: list[float]) -> float:
    """Two standard errors, from the median deviation: a host's slow spells make a few rounds wild."""
    middle = statistics.median(values)
    return 2 * 1.86 * statistics.median(abs(value - middle) for value in values) / math.sqrt(len(values))


def measure_batches() -> Iterator[Row]:
    rounds: list[dict[bool, Answer]] = []
    end = time.monotonic() + BATCH_SECONDS
    while len(rounds) < ROUNDS_MIN or (len(rounds) < ROUNDS_MAX and time.monotonic() < end):
        order = (True, False) if len(rounds) % 2 else (False, True)
        rounds.append({side: measure(side, "batch", BATCH_SIZE) for side in order})
    for key, case, unit, goal in (("p99", "p99 until ready", "ms", 0.010),
                                  ("cpu", "CPU time of each", "us", None)):
        added = [pair[True][key] - pair[False][key] for pair in rounds]
        yield Row(f"{BATCH_SIZE} at once, {case} ({len(rounds)} rounds)", unit,
                  statistics.median(pair[False][key] for pair in rounds), statistics.median(added), goal,
                  noise_of_median(added))


def measure_charges() -> Iterator[Row]:
    worker = start(True, "charges", PROCESSES)
    try:
        processes = 0
        while processes < PROCESSES:
            answer = checked(worker.receive())
            processes = answer["processes"]
            yield Row(f"allocate + free, processes: {processes}", "us", answer["bare"],
                      answer["limited"] - answer["bare"])
        status = subprocess.run([built("gpuquota"), "status", "scale", "--json"], stdout=subprocess.PIPE)
        [gpu] = json.loads(status.stdout)["quotas"][0]["gpus"]
        if (len(gpu["processes"]), gpu["used_bytes"]) != (PROCESSES, PROCESSES * (2 << 20)):
            raise WorkerError(f"counted {gpu['used_bytes']} bytes in {len(gpu['processes'])} processes")
        print(f"{PROCESSES} processes share one quota, and its count is exact.")
    finally:
        finish([worker])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["start-up", "batches", "charges"], help="measure one part")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    options = parser.parse_args()
    driver = "the SIMULATED driver" if "GPUSIM_DIR" in os.environ else "the real driver"
    print(f"On {driver}, with {len(os.sched_getaffinity(0))} cores\n"
          f"{'':49} {'bare':>10} {'added':>9} {'noise':9} {'ratio':>6}")
    tempfile.tempdir = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # where ledgers usually are
    rows = []
    try:
        with private_quotas() as folder:
            parts = {"start-up": measure_start_up(folder), "batches": measure_batches(),
                     "charges": measure_charges()}
            for part in [options.only] if options.only else parts:
                for row in parts[part]:
                    rows.append(row)
                    row.show()
                    save_json(options.json, {"driver": driver, "rows": [asdict(row) for row in rows]})
    except (WorkerError, OSError) as error:
        print(f"scale.py: {error}", file=sys.stderr)
        return 2
    return int(any(row.verdict() == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
