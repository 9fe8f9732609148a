#!/usr/bin/env python3
"""Measures how well a compute share holds. It needs the GPU to itself.

A share is a load's throughput as a percentage of the same load's, unlimited and alone, from one second after
its first launch. Beside each row are the GPU seconds and the waiting that each quota counted over the whole
run, and the pacing thread's use of a core. Exits with 1 if a goal is missed, with 2 if it cannot measure.
"""
import argparse
import importlib.util
import os
import re
import statistics
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Callable, Optional, Sequence

from overhead import Variant, compare, in_turn, time_calls
from tenants import LOADS, SETTLE, Bench, Order, busy_percent, percentile
from workers import Answer, WorkerError, finish, private_quotas, save_json

SOLO_POINTS = 2
TENANT_POINTS = 3
PACING_CPU_PERCENT = 2
Member = tuple[Optional[int], str]  # a share, or None for no limit, and a load


@dataclass
class Result:
    met: bool
    text: str
    figures: Answer


@dataclass
class Case:
    name: str
    measure: Callable[[Bench], Result]
    in_quick: bool = True
    teams: Sequence[str] = ()  # the PyTorch workers that it needs
    modules: Sequence[str] = ()  # beside torch


def check_shares(shares: Sequence[Optional[int]], percents: Sequence[float], points: float) -> Result:
    pairs = list(zip(shares, percents))
    return Result(all(abs(got - share) <= points for share, got in pairs if share),
                  ", ".join(f"{got:.1f}% for {share or 'unlimited'}" for share, got in pairs),
                  {"shares": shares, "percents": percents})


def limited(bench: Bench, load: str, share: Optional[int], team: str = "first") -> list[Order]:
    return bench.orders(team, load, "--compute", str(share)) if share else bench.orders("bare", load)


def solo(load: str, share: int, bench: Bench) -> Result:
    window = 1.0 if bench.quick else 2.0
    if load == "100ms":  # long enough for several kernels
        window = max(window + 1, 4 * LOADS[load].kernel_seconds * 100 / share)
    with bench.tenants(bench.quota(share)) as [tenant]:
        return check_shares([share], bench.percents([Order(tenant, load)], window), SOLO_POINTS)


def lasting(load: str, share: int, bench: Bench) -> Result:
    """The worst 2 s of 20, since the measurement has a memory and the GPU's clock drifts."""
    solo_rate = bench.solo_rate(load)
    [run] = bench.run(limited(bench, load, share), SETTLE + 20)
    percents = [100 * run.rate(SETTLE + opens, SETTLE + opens + 2) / solo_rate for opens in range(0, 20, 2)]
    return Result(all(abs(percent - share) <= SOLO_POINTS for percent in percents),
                  f"{min(percents):.1f}% to {max(percents):.1f}% for {share}", {"percents": percents})


def training(load: str, share: int, bench: Bench) -> Result:
    return check_shares([share], bench.percents(limited(bench, load, share), 2), SOLO_POINTS)


def profiled(load: str, share: int, bench: Bench) -> Result:
    """Judged by busy time: a card that rests half the time is cooler, and may run faster."""
    solo_rate, end = bench.solo_rate(load), SETTLE + (4 if load == "ddp" else 2)
    orders = limited(bench, load, share, "ranks" if load == "ddp" else "first")
    bench.run(orders, 0, is_profiled=True)  # the profiler is slow to start for the first time
    bench.counted, bench.pacing_cpu = [], []
    runs = bench.run(orders, end, is_profiled=True)
    busy, throughput = busy_percent(runs, SETTLE, end), 100 * runs[0].rate(SETTLE, end) / solo_rate
    return Result(abs(busy - share) <= SOLO_POINTS,
                  f"busy {busy:.1f}%, throughput {throughput:.1f}% for {share}",
                  {"busy_percent": busy, "percents": [throughput]})


def torch_side_by_side(members: Sequence[Member], bench: Bench) -> Result:
    orders = [order for (share, load), team in zip(members, ("first", "second"))
              for order in limited(bench, load, share, team)]
    return check_shares([share for share, _ in members], bench.percents(orders, 3 if bench.quick else 6),
                        TENANT_POINTS)


def side_by_side(members: Sequence[Member], bench: Bench) -> Result:
    shares = [share for share, _ in members]
    with bench.tenants(*(bench.quota(share) if share else None for share in shares)) as tenants:
        orders = [Order(tenant, load) for tenant, (_, load) in zip(tenants, members)]
        window = 3 if bench.quick else 16 if any(load == "100ms" for _, load in members) else 8
        return check_shares(shares, bench.percents(orders, window), TENANT_POINTS)


def two_workers(bench: Bench) -> Result:
    share = 25
    quota = bench.quota(share)
    with bench.tenants(quota, quota) as tenants:
        percents = bench.percents([Order(tenant, "1ms") for tenant in tenants], 2 if bench.quick else 4)
    starved = min(percents) < sum(percents) / 4
    return Result(abs(sum(percents) - share) <= SOLO_POINTS and not starved,
                  f"{percents[0]:.1f}% + {percents[1]:.1f}% = {sum(percents):.1f}% for {share}",
                  {"percents": percents})


def burst(neighbour_share: Optional[int], bench: Bench) -> Result:
    """It has fallen back once no later quarter of a second is more than 5 points above its share."""
    share, arrival, shared, glance = 25, SETTLE + 1, 2.5, 0.25
    solo_rate = bench.solo_rate("1ms")
    theirs = bench.quota(neighbour_share) if neighbour_share else None
    with bench.tenants(bench.quota(share, "burst"), theirs) as [tenant, neighbour]:
        run, _ = bench.run([Order(tenant, "1ms"), Order(neighbour, "1ms", arrival)], arrival + shared)

    def percent(opens: float, closes: float) -> float:
        return 100 * run.rate(opens, closes) / solo_rate

    alone, after = percent(SETTLE, arrival), percent(arrival + 1, arrival + shared)
    moments = [step / 100 for step in range(int((shared - glance) * 100))]
    above = [moment for moment in moments if percent(arrival + moment, arrival + moment + glance) > share + 5]
    fall_back = None if moments[-1] in above else max(above, default=-glance) + glance
    when = "never falls back" if fall_back is None else f"falls back within {fall_back:.2f} s"
    in_time = fall_back is not None and fall_back <= 1
    return Result(alone >= 95 and in_time and abs(after - share) <= TENANT_POINTS,
                  f"alone {alone:.1f}%, {when}, then {after:.1f}% for {share}",
                  {"alone_percent": alone, "fall_back_seconds": fall_back, "after_percent": after})


def token_gaps(load: str, share: Optional[int], bench: Bench) -> tuple[float, float]:
    """The mean and the p99."""
    [run] = bench.run(limited(bench, load, share), SETTLE + (2 if bench.quick else 5))
    gaps = [later - earlier for earlier, later in zip(run.times, run.times[1:]) if later > run.start + SETTLE]
    if not gaps:
        raise WorkerError("the loop made fewer than two tokens")
    return statistics.mean(gaps), percentile(gaps, 99)


def token_loop(load: str, bench: Bench) -> Result:
    (bare_mean, bare_p99), (mean, p99) = (token_gaps(load, share, bench) for share in (None, 25))
    return Result(p99 < 2 * mean,
                  f"p99/mean {p99 / mean:.2f} (bare {bare_p99 / bare_mean:.2f}); "
                  f"mean {mean * 1e3:.1f} ms (bare {bare_mean * 1e3:.1f})",
                  {"mean_seconds": mean, "p99_seconds": p99, "bare_mean_seconds": bare_mean,
                   "bare_p99_seconds": bare_p99})


def light_service(bench: Bench) -> Result:
    """A 1 ms request every 20 ms, which is a fifth of the share."""
    seconds = 1 if bench.quick else 3
    with bench.tenants(None, bench.quota(25)) as tenants:
        runs = [bench.run([Order(tenant, "service")], seconds)[0] for tenant in tenants]
    bare, limited = ([percentile(run.times[1:], percent) for percent in (50, 99)] for run in runs)
    waited = sum(wait for _, wait in bench.counted)
    return Result(waited == 0 and limited[0] <= 1.05 * bare[0],
                  f"p50 {limited[0] * 1e3:.3f} ms (bare {bare[0] * 1e3:.3f}), "
                  f"p99 {limited[1] * 1e3:.3f} ms (bare {bare[1] * 1e3:.3f})",
                  {"p50_p99_seconds": limited, "bare_p50_p99_seconds": bare})


def launch_cost(bench: Bench) -> Result:
    """Taking turns with all the others keeps each process well under its share."""
    quotas = [bench.quota(50) for _ in range(3 if bench.quick else 5)]
    workers = [(variant, variant.start()) for pair, quota in enumerate(quotas)
               for variant in in_turn([Variant("bare"), Variant("gpuquota", quota.prefix())], pair)]
    try:
        for _, worker in workers:
            pid = worker.receive()["pid"]
            worker.ask("launch", 0)  # before pinning, or the pacing thread would be born on the same core
            os.sched_setaffinity(pid, {max(os.sched_getaffinity(0))})
        row = compare("launch", "gpuquota", time_calls(workers, "launch", 50, 0))
        gpu, wait = zip(*(quota.times() for quota in quotas))
        bench.counted.append((sum(gpu), sum(wait)))
    finally:
        finish([worker for _, worker in workers])
    return Result(row.ratio <= 1.05,
                  f"{row.seconds * 1e6:.2f} us (bare {row.bare_seconds * 1e6:.2f}), ratio {row.ratio:.3f} "
                  f"({min(row.pair_ratios):.3f}-{max(row.pair_ratios):.3f})",
                  {"seconds": row.seconds, "bare_seconds": row.bare_seconds, "pair_ratios": row.pair_ratios})


def tenants_case(*members: Member, in_quick: bool = True) -> Case:
    name = "tenants/" + "+".join(f"{share or 'unlimited'}:{load}" for share, load in members)
    if members[0][1] in LOADS:
        return Case(name, partial(side_by_side, members), in_quick)
    return Case(name, partial(torch_side_by_side, members), in_quick, [*ALONE, "second"],
                ["torchvision" for _, load in members if load == "resnet"])


ALONE = ["bare", "first"]
SHARES = [10, 25, 50, 75]
# PyTorch comes late, so that its imports have time; the launch cost last, when they have left the processor.
CASES = [
    *(Case(f"solo/{load}/{share}", partial(solo, load, share), share in (25, 75))
      for load in ("10us", "1ms", "100ms", "graph", "deep") for share in SHARES),
    tenants_case((30, "10us"), (60, "10us")),
    tenants_case((30, "10us"), (60, "100ms")),
    tenants_case((30, "10us"), (None, "10us")),
    tenants_case((30, "100ms"), (None, "100ms")),
    tenants_case((30, "10us"), (None, "100ms"), in_quick=False),
    tenants_case((15, "100ms"), (30, "1ms"), (45, "10us")),
    Case("two-workers/25", two_workers),
    Case("burst/25+unlimited", partial(burst, None)),
    Case("burst/25+50", partial(burst, 50), in_quick=False),
    Case("service/25", light_service),
    *(Case(f"solo/{load}/{share}", partial(training, load, share), share == 25, ALONE)
      for load in ("training", "training-x32") for share in SHARES),
    *(Case(f"solo/{load}/50", partial(profiled, load, 50), False, ALONE)
      for load in ("4-threads", "compiled", "shapes")),
    *(Case(f"solo/ddp/{share}", partial(profiled, "ddp", share), False, ["bare-ranks", "ranks"])
      for share in (25, 50)),
    tenants_case((30, "12-streams"), (None, "training")),
    tenants_case((60, "training"), (None, "12-streams"), in_quick=False),
    tenants_case((30, "training"), (60, "resnet"), in_quick=False),
    tenants_case((30, "resnet"), (60, "compiled"), in_quick=False),
    tenants_case((30, "compiled"), (60, "training"), in_quick=False),
    Case("lasting/training/25", partial(lasting, "training", 25), False, ALONE),
    *(Case(f"gpt2/{load}/25", partial(token_loop, load), load == "tokens", ALONE, ["transformers"])
      for load in ("tokens", "tokens-x64", "tokens-x256")),
    Case("launch-cost/50", launch_cost),
]


def missing_module(case: Case) -> Optional[str]:
    needed = ["torch", *case.modules] if case.teams else []
    return next((module for module in needed if importlib.util.find_spec(module) is None), None)


def show(name: str, verdict: str, text: str) -> None:
    print(f"{name:40} {verdict:7} {text}", flush=True)


def measure(case: Case, bench: Bench) -> Answer:
    if module := missing_module(case):
        show(case.name, "skipped", f"needs the Python module {module}")
        return {"case": case.name, "verdict": "skipped"}
    bench.counted, bench.pacing_cpu = [], []
    try:
        result = case.measure(bench)
    except WorkerError as error:
        show(case.name, "FAILED", str(error))
        return {"case": case.name, "verdict": "FAILED", "error": str(error)}
    verdict = "ok" if result.met else "MISSED"
    counted = "; ".join(f"gpu {gpu:.2f} s, wait {wait:.2f} s" for gpu, wait in bench.counted)
    pacing = f"; pacing {max(bench.pacing_cpu):.2f}%" if bench.pacing_cpu else ""
    show(case.name, verdict, f"{result.text:34} [{counted}{pacing}]")
    return {"case": case.name, "verdict": verdict, **result.figures, "gpu_and_wait_seconds": bench.counted,
            "pacing_cpu_percent": bench.pacing_cpu}


def pacing_cpu_row(rows: Sequence[Answer]) -> list[Answer]:
    uses = [(use, row["case"]) for row in rows for use in row.get("pacing_cpu_percent", [])]
    if not uses:
        return []
    most, where = max(uses)
    verdict = "FAILED" if most == 0 else "ok" if most < PACING_CPU_PERCENT else "MISSED"
    show("pacing-cpu", verdict, f"at most {most:.2f}% of a core, in {where}" if most
         else "no thread named gpuquota was seen to run")
    return [{"case": "pacing-cpu", "verdict": verdict, "most_percent": most}]


def run(cases: Sequence[Case], quick: bool, json_path: Optional[Path]) -> list[Answer]:
    began = time.monotonic()
    bench = Bench(quick)
    rows: list[Answer] = []
    report = {"gpu": bench.gpu, "quick": quick, "solo_batches_per_second": bench.solo_rates, "rows": rows}
    try:
        print(f"{bench.gpu}; {'short windows (--quick)' if quick else 'full windows'}", flush=True)
        for case in cases:
            for team in [] if missing_module(case) else case.teams:
                bench.import_ahead(team, 2 if team.endswith("ranks") else 1)
        for case in cases:
            rows.append(measure(case, bench))
            save_json(json_path, report)
        rows.extend(pacing_cpu_row(rows))
        save_json(json_path, report)
    finally:
        bench.close()
    met = sum(row["verdict"] == "ok" for row in rows)
    print(f"{met} of {len(rows)} goals met, in {time.monotonic() - began:.0f} s.")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="PATTERN", help="run the cases that this regular expression finds")
    parser.add_argument("--quick", action="store_true", help="short windows and, without --only, fewer cases")
    parser.add_argument("--list", action="store_true", help="name the cases instead of running them")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    options = parser.parse_args()
    try:
        cases = [case for case in CASES if (re.search(options.only, case.name) if options.only
                                            else case.in_quick or not options.quick)]
    except re.error as error:
        parser.error(f"--only {options.only}: {error}")
    if not cases:
        parser.error(f"--only {options.only} finds no case; --list names them")
    if options.list:
        print("\n".join(case.name for case in cases))
        return 0
    try:
        with private_quotas():
            verdicts = {row["verdict"] for row in run(cases, options.quick, options.json)}
    except (WorkerError, OSError) as error:
        print(f"share.py: {error}", file=sys.stderr)
        return 2
    return 2 if "FAILED" in verdicts else 1 if "MISSED" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
