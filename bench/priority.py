#!/usr/bin/env python3
"""Measures a server's latency beside training, with priorities and under the bare driver.

It needs the GPU to itself, and PyTorch with torchvision. What the trainers keep is their throughput
together, as a percentage of their throughput alone in the time that the server alone leaves. Exits with 1
if a goal is missed, with 2 if it cannot measure.
"""
import argparse
import contextlib
import importlib.util
import os
import random
import re
import signal
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Callable, Optional, Sequence

from tenants import Bench, Order, Quota, Tenant, percentile
from workers import Answer, WorkerError, private_quotas, save_json

SETTLE = 0.3
EVEN_WITHIN = 0.1  # of the trainers' mean
RECOVERY = 0.2  # seconds
TRAINERS = ["trainer1", "trainer2", "trainer3"]
BARE_TRAINERS = ["bare", "bare2", "bare3", "bare4"]
WORKERS = 4


@dataclass(frozen=True)
class Pairing:
    training: str = "resnet"
    teams: Sequence[str] = ("trainer1",)
    serving: str = "requests"
    server_priority: Optional[str] = "high"  # None: outside gpuquota
    trainer_priority: str = "low"
    added_seconds: float = 0.0006  # the goals: what the p99 may gain, or by what factor
    factor: float = 1
    kept_percent: float = 0


@dataclass
class Sample:
    latencies: list[float]
    busy: float  # the fraction of the time for which a request was under way
    percents: list[float]  # of each trainer's throughput alone

    @property
    def p99(self) -> float:
        return percentile(self.latencies, 99)


class PriorityBench(Bench):
    def __init__(self, quick: bool) -> None:
        super().__init__(quick)
        self.window = 2 if quick else 6
        self.alone_samples: dict[tuple[Tenant, str], Sample] = {}

    def sample(self, server: Order, trainers: Sequence[Order], window: float) -> Sample:
        solo_rates = [self.solo_rate(order.load) for order in trainers]
        self.run([server], 0.01)  # a server that has rested for long is no longer given way to
        served, *runs = self.run([Order(server.tenant, server.load, SETTLE), *trainers], SETTLE + window)
        latencies = served.times
        return Sample(latencies, sum(latencies) / window,
                      [100 * run.rate(SETTLE, SETTLE + window) / solo for run, solo in zip(runs, solo_rates)])

    def alone(self, server: Order) -> Sample:
        """Each server is compared with itself, since their graphs may differ by a kernel."""
        key = server.tenant, server.load
        if key not in self.alone_samples:
            self.alone_samples[key] = self.sample(server, [], self.window / 2)
        return self.alone_samples[key]


def serve(pairing: Pairing, bench: PriorityBench) -> Answer:
    [bare_server] = bench.orders("bare-server", pairing.serving)
    [server] = (bench.orders("server", pairing.serving, "--priority", pairing.server_priority)
                if pairing.server_priority else [bare_server])
    trainers = [order for team in pairing.teams
                for order in bench.orders(team, pairing.training, "--priority", pairing.trainer_priority)]
    bare_trainers = [order for team in BARE_TRAINERS[:len(trainers)]
                     for order in bench.orders(team, pairing.training)]
    alone, shared = bench.alone(server), bench.sample(server, trainers, bench.window)
    bare = bench.sample(bare_server, bare_trainers, bench.window / 4)
    kept, mean = sum(shared.percents) / (1 - alone.busy), sum(shared.percents) / len(trainers)
    is_even = all(abs(percent - mean) <= EVEN_WITHIN * mean for percent in shared.percents)
    parts = " + ".join(f"{percent:.1f}" for percent in shared.percents)
    return {"met": (shared.p99 <= alone.p99 * pairing.factor + pairing.added_seconds and is_even and
                    kept >= pairing.kept_percent),
            "text": f"p99 {shared.p99 * 1e3:.2f} ms, alone {alone.p99 * 1e3:.2f} "
                    f"({(shared.p99 - alone.p99) * 1e3:+.2f}, x{shared.p99 / alone.p99:.2f}), "
                    f"bare {bare.p99 * 1e3:.2f}; training keeps {kept:.1f}% ({parts})",
            "kept_percent": kept, "percents": shared.percents,
            "latencies": {"alone": alone.latencies, "bare": bare.latencies, "priority": shared.latencies}}


def low_alone(bench: PriorityBench) -> Answer:
    """In the order ABBA, since the card's clock drifts as it warms."""
    bare, low = bench.orders("bare", "resnet"), bench.orders("trainer1", "resnet", "--priority", "low")
    end = SETTLE + bench.window / 4
    rates = [bench.run(orders, end)[0].rate(SETTLE, end) for orders in (bare, low, low, bare)]
    percent = 100 * (rates[1] + rates[2]) / (rates[0] + rates[3])
    return {"met": percent >= 99, "text": f"{percent:.1f}% of bare", "percent": percent}


def recovery_time(bench: Bench, survivor: Tenant, victim: Tenant, number: signal.Signals) -> float:
    """From the signal to the end of the survivor's last slow batch: half as long again as alone."""
    longest = 1.5 / bench.solo_rate("1ms")
    start = time.monotonic()
    due = start + random.uniform(0.05, 0.15)  # a whole round of turns, once both have begun to take them
    for tenant in victim, survivor:
        bench.send(Order(tenant, "1ms"), start, due + RECOVERY + 0.03)
    time.sleep(max(0, due - time.monotonic()))
    os.kill(victim.pid, number)
    signalled = time.monotonic()
    try:
        times: list[float] = survivor.receive(5)["times"]
    finally:
        if number == signal.SIGSTOP:
            os.kill(victim.pid, signal.SIGCONT)
    if number == signal.SIGSTOP:
        victim.receive(5)  # so it has not stayed frozen
    slow = [later for earlier, later in zip([start, *times], times) if later - earlier > longest]
    return max([signalled, *slow]) - signalled


def faults(bench: PriorityBench) -> Answer:
    """Each victim is stopped three times and then killed."""
    seconds: dict[str, list[float]] = {"SIGSTOP": [], "SIGKILL": []}
    with bench.tenants(Quota("survivor", ("--priority", "low"))) as [survivor]:
        for _ in range(3 if bench.quick else 50):
            with bench.tenants(Quota("victim", ("--priority", "low"))) as [victim]:
                for number in signal.SIGSTOP, signal.SIGSTOP, signal.SIGSTOP, signal.SIGKILL:
                    seconds[number.name].append(recovery_time(bench, survivor, victim, number))
    return {"met": all(max(times) <= RECOVERY for times in seconds.values()),
            "text": "; ".join(f"{len(times)} x {name}: full speed in {percentile(times, 50) * 1e3:.0f} ms, "
                              f"at worst {max(times) * 1e3:.0f}" for name, times in seconds.items()),
            "recovery_seconds": seconds}


CASES: dict[str, Callable[[PriorityBench], Answer]] = {
    "requests/low-training": partial(serve, Pairing(kept_percent=90)),
    "requests/100ms-kernels": partial(serve, Pairing("long-products", added_seconds=0.001)),
    "requests/three-low-jobs": partial(serve, Pairing("training", TRAINERS, kept_percent=85)),
    "requests/four-workers": partial(serve, Pairing("training", ["workers"], kept_percent=85)),
    "tokens/low-training": partial(serve, Pairing(serving="token-server", added_seconds=0, factor=1.15)),
    "requests/server-outside": partial(serve, Pairing(server_priority=None, kept_percent=90)),
    "requests/normal-training": partial(serve, Pairing(trainer_priority="normal", kept_percent=90)),
    "low-alone": low_alone,
    "killed-or-stopped": faults,
}


def measure(name: str, bench: PriorityBench) -> Answer:
    try:
        row = CASES[name](bench)
        verdict = "ok" if row.pop("met") else "MISSED"
    except WorkerError as error:
        row, verdict = {"text": str(error)}, "FAILED"
    print(f"{name:26} {verdict:7} {row.pop('text')}", flush=True)
    return {"case": name, "verdict": verdict, **row}


def run(names: Sequence[str], quick: bool, json_path: Optional[Path]) -> list[Answer]:
    began = time.monotonic()
    rows: list[Answer] = []
    with contextlib.closing(PriorityBench(quick)) as bench:
        print(f"{bench.gpu}; {'short windows (--quick)' if quick else 'full windows'}", flush=True)
        if set(names) != {"killed-or-stopped"}:
            for team in "server", "bare-server", *TRAINERS, *BARE_TRAINERS:
                bench.import_ahead(team)
            bench.import_ahead("workers", WORKERS)
            bench.prepare([*TRAINERS, *BARE_TRAINERS, "workers"], "training")
        for name in names:
            rows.append(measure(name, bench))
            save_json(json_path, {"gpu": bench.gpu, "quick": quick, "rows": rows})
    met = sum(row["verdict"] == "ok" for row in rows)
    print(f"{met} of {len(rows)} goals met, in {time.monotonic() - began:.0f} s.")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="PATTERN", default="",
                        help="run the cases that this regular expression finds, of: " + ", ".join(CASES))
    parser.add_argument("--quick", action="store_true", help="short windows, too short for a good p99")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every latency to this file")
    options = parser.parse_args()
    try:
        names = [name for name in CASES if re.search(options.only, name)]
    except re.error as error:
        parser.error(f"--only {options.only}: {error}")
    if not names:
        parser.error(f"--only {options.only} finds no case; --help names them")
    if names != ["killed-or-stopped"] and not all(map(importlib.util.find_spec, ["torch", "torchvision"])):
        parser.error("all cases but killed-or-stopped need the Python modules torch and torchvision")
    try:
        with private_quotas():
            verdicts = {row["verdict"] for row in run(names, options.quick, options.json)}
    except (WorkerError, OSError) as error:
        print(f"priority.py: {error}", file=sys.stderr)
        return 2
    return 2 if "FAILED" in verdicts else 1 if "MISSED" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
