#!/usr/bin/env python3
"""Measures what a memory quota costs: the same CUDA calls, bare and limited in alternation.

Calls are timed in long-lived processes that take short turns on one core. Each process has a bias of its own,
so there are several of each kind, and the spread and the noise are taken between pairs of processes.
Exits with 1 if a case is more than 2% slower than bare and outside its noise, with 2 if it cannot measure.
"""
import argparse
import math
import os
import statistics
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Iterator, Optional, Sequence, TypeVar

from workers import Worker, WorkerError, built, finish, in_quota, private_quotas, save_json

T = TypeVar("T")
GOAL = 0.02
LIMIT_MIB = 12288  # room for 16 contexts
PAIRS = 12
TURNS = 10
TURN_SECONDS = 0.008
# "many-live" is last because its allocations stay.
CALLS = {"launch": "launch", "small": "allocate + free, 512 B", "large": "allocate + free, 64 MiB",
         "async": "async allocate + free", "info": "cuMemGetInfo", "many-live": "512 B with 20,000 live"}
# Processes at once, name, and the seconds to spend on it.
STARTS = [(1, "first context", 12), (16, "16 starts at once", 18)]
LEAST_STARTS = 3
Samples = dict[str, list[float]]


@dataclass
class Variant:
    name: str
    prefix: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)

    def start(self, processes: int = 1) -> Worker:
        return Worker([*self.prefix, built("bench/overhead_worker"), str(processes)], self.settings)


@dataclass
class Row:
    case: str
    variant: str
    bare_seconds: float
    seconds: float
    ratio: float
    pair_ratios: list[float]
    noise: float
    verdict: str


def compare(case: str, variant: str, samples: Samples) -> Row:
    """The noise is two standard errors of the pairs' ratios."""
    ratios = [limited / bare for bare, limited in zip(samples["bare"], samples[variant])]
    ratio = statistics.median(ratios)
    noise = 2 * statistics.stdev(ratios) / math.sqrt(len(ratios))
    verdict = "within 2%" if ratio <= 1 + GOAL else "inside noise" if ratio <= 1 + noise else "SLOWER"
    return Row(case, variant, statistics.median(samples["bare"]), statistics.median(samples[variant]),
               ratio, ratios, noise, verdict)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def show(row: Row) -> None:
    print(f"{row.case:32} {row.variant:9} {duration(row.bare_seconds):>11} {duration(row.seconds):>11} "
          f"{row.ratio:6.3f}  {min(row.pair_ratios):5.3f}-{max(row.pair_ratios):5.3f} {row.noise:6.1%} "
          f"{len(row.pair_ratios):5}  {row.verdict}", flush=True)


def in_turn(items: Sequence[T], turn: int) -> Sequence[T]:
    """Reverses the order every other turn, so that a drift favours nobody."""
    return items[::-1] if turn % 2 else items


def time_calls(workers: Sequence[tuple[Variant, Worker]], case: str, count: int, seconds: float) -> Samples:
    """For each worker, the median over so many turns of that length."""
    turns: dict[Worker, list[float]] = {worker: [] for _, worker in workers}
    for turn in range(count):
        for _, worker in in_turn(workers, turn):
            turns[worker].append(worker.ask(case, seconds)["seconds"])
    samples: Samples = {}
    for variant, worker in workers:
        samples.setdefault(variant.name, []).append(statistics.median(turns[worker]))
    return samples


def measure_calls(variants: Sequence[Variant], card_bytes: int) -> Iterator[tuple[str, Samples]]:
    workers = [(variant, variant.start()) for pair in range(PAIRS) for variant in in_turn(variants, pair)]
    try:
        core = max(os.sched_getaffinity(0))
        for variant, worker in workers:
            hello = worker.receive()
            if variant.name == "gpuquota" and hello["total"] != min(card_bytes, LIMIT_MIB << 20):
                raise WorkerError(f"the quota is not in force: a worker sees {hello['total']} bytes")
            os.sched_setaffinity(hello["pid"], {core})
        for case, title in CALLS.items():
            yield title, time_calls(workers, case, TURNS, TURN_SECONDS)
    finally:
        finish([worker for _, worker in workers])


def time_start(variant: Variant, processes: int) -> tuple[float, float]:
    """Seconds until the last context is ready: from the worker's main(), and from the command line."""
    spawned = time.monotonic()
    worker = variant.start(processes)
    try:
        hellos = [worker.receive() for _ in range(processes)]
    finally:
        finish([worker])
    ready = max(hello["ready"] for hello in hellos)
    return ready - hellos[0]["began"], ready - spawned


def measure_starts(variants: Sequence[Variant]) -> Iterator[tuple[str, Samples]]:
    for processes, title, seconds in STARTS:
        inside: Samples = {variant.name: [] for variant in variants}
        whole: Samples = {variant.name: [] for variant in variants}
        end = time.monotonic() + seconds
        for turn in range(30):
            if turn >= LEAST_STARTS and time.monotonic() > end:
                break
            for variant in in_turn(variants, turn):
                from_main, from_spawn = time_start(variant, processes)
                inside[variant.name].append(from_main)
                whole[variant.name].append(from_spawn)
        yield title, inside
        yield f"{title}, with launcher", whole


def choose_variants(other: Optional[Path], folder: Path) -> list[Variant]:
    variants = [Variant("bare"), Variant("gpuquota", in_quota("--memory", f"{LIMIT_MIB}M"))]
    if other:
        if not other.is_file():
            raise WorkerError(f"--preload {other}: no such file")
        variants.append(Variant("other", settings={
            "LD_PRELOAD": f"{other.resolve()} {os.environ.get('LD_PRELOAD', '')}".strip(),
            "CUDA_DEVICE_MEMORY_LIMIT": os.environ.get("CUDA_DEVICE_MEMORY_LIMIT", f"{LIMIT_MIB}m"),
            "CUDA_DEVICE_MEMORY_SHARED_CACHE": str(folder / "other.cache")}))
    return variants


def run(variants: Sequence[Variant], options: argparse.Namespace) -> list[Row]:
    rows = []
    keeper = variants[0].start()  # keeps the driver up, as on a machine in use
    try:
        card = keeper.receive()
        print(f"{card['gpu']}; medians, and the spread of the ratio over pairs of processes\n"
              f"{'':42} {'bare':>11} {'limited':>11} {'ratio':>6}  {'spread':11} {'noise':>6} pairs",
              flush=True)
        parts = {"calls": measure_calls(variants, card["total"]), "starts": measure_starts(variants)}
        for part in [options.only] if options.only else parts:
            for title, samples in parts[part]:
                for variant in variants[1:]:
                    rows.append(compare(title, variant.name, samples))
                    show(rows[-1])
                save_json(options.json, {"gpu": card["gpu"], "rows": [asdict(row) for row in rows]})
    finally:
        finish([keeper])
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preload", type=Path, metavar="OTHER.so",
                        help="also measure this library, with its limit in CUDA_DEVICE_MEMORY_LIMIT")
    parser.add_argument("--only", choices=["calls", "starts"], help="measure one half")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    options = parser.parse_args()
    try:
        with private_quotas() as folder:
            rows = run(choose_variants(options.preload, folder), options)
    except (WorkerError, OSError) as error:
        print(f"overhead.py: {error}", file=sys.stderr)
        return 2
    slower = [row.case for row in rows if row.variant == "gpuquota" and row.verdict == "SLOWER"]
    print(f"Slower than bare: {'; '.join(slower)}." if slower else "Every case is within 2% or inside noise.")
    return 1 if slower else 0


if __name__ == "__main__":
    sys.exit(main())
