#!/usr/bin/env python3
"""What a reservation costs, and how often a program outside gpuquota wins memory during a hand-over.

It fills the card, so nothing else may run there.
"""
import argparse
import os
import sys
import time
from pathlib import Path

from overhead import CALLS, TURN_SECONDS, TURNS, Variant, compare, in_turn, show, time_calls
from workers import HERE, Answer, Worker, WorkerError, finish, in_quota, private_quotas, save_json

WORKLOADS = HERE.parent / "tests" / "gpu" / "workloads"
RESERVE = ["--reserve", "4G"]
PAIRS = 6
GOALS = {"launch": 1.02, "small": 1.02, "large": 1.5}
PHASE_MIB = 2048
REQUEST_MIB = 64
# The job's command, how often, the outsider's pause in milliseconds, and whether the goal is no loss.
CONTESTS = [("phases", 100, 100, True), ("killed-workers", 10, 100, True), ("phases", 5, 0, False)]


def measure_costs(report: Answer) -> list[str]:
    variants = [Variant("bare"), Variant("reserved", in_quota(*RESERVE))]
    workers = [(variant, variant.start()) for pair in range(PAIRS) for variant in in_turn(variants, pair)]
    missed = []
    try:
        for _, worker in workers:
            os.sched_setaffinity(worker.receive()["pid"], {max(os.sched_getaffinity(0))})
        for case, goal in GOALS.items():
            row = compare(CALLS[case], "reserved", time_calls(workers, case, TURNS, TURN_SECONDS))
            is_met = row.ratio <= max(goal, 1 + row.noise)
            row.verdict = f"{'within' if is_met else 'SLOWER than'} {goal}"
            show(row)
            report[case] = {"bare_seconds": row.bare_seconds, "ratio": row.ratio}
            missed += [] if is_met else [row.case]
    finally:
        finish([worker for _, worker in workers])
    return missed


def start(script: str, *prefix: str) -> Worker:
    return Worker([*prefix, sys.executable, str(WORKLOADS / script)])


def ask(worker: Worker, *words: object) -> Answer:
    answer = worker.ask(*words)
    if "error" in answer:
        raise WorkerError(answer["error"])
    return answer


def contest(job: Worker, command: str, rounds: int, pause_ms: int) -> Answer:
    """A round is lost if the outsider wins anything in it."""
    outsider = start("filler.py")
    try:
        outsider.receive()
        ask(outsider, "fill")
        ask(outsider, "retry", REQUEST_MIB, pause_ms)
        lost, refused, wins, began = 0, 0, 0, time.monotonic()
        for _ in range(rounds):
            refused += ask(job, command, 1, PHASE_MIB)["refused"]
            wins, before = ask(outsider, "wins")["wins"], wins
            lost += wins > before
        return {"rounds": rounds, "lost": lost, "refused": refused, "seconds": time.monotonic() - began,
                "tries": ask(outsider, "stop")["tries"], "won_mib": wins * REQUEST_MIB}
    finally:
        finish([outsider])


def measure_losses(report: Answer) -> list[str]:
    prefix = in_quota("--name", "phases", *RESERVE)
    jobs = {"phases": start("phases.py", *prefix), "killed-workers": start("phases.py", *prefix)}
    missed = []
    try:
        for job in jobs.values():
            job.receive()
        ask(jobs["phases"], "init")
        for command, rounds, pause_ms, has_goal in CONTESTS:
            title = f"{command}, an outsider " + (f"every {pause_ms} ms" if pause_ms else "in a tight loop")
            result = report[title] = contest(jobs[command], command, rounds, pause_ms)
            print(f"{title:48} {result['lost']} of {rounds} rounds lost ({result['won_mib']} MiB), "
                  f"{result['refused']} refused; {result['tries']} tries in {result['seconds']:.1f} s",
                  flush=True)
            missed += [title] if has_goal and result["lost"] else []
    finally:
        finish(list(jobs.values()))
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["costs", "losses"], help="measure one half")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    options = parser.parse_args()
    parts = {"costs": measure_costs, "losses": measure_losses}
    report: Answer = {}
    try:
        with private_quotas():
            chosen = [options.only] if options.only else list(parts)
            missed = [case for part in chosen for case in parts[part](report)]
    except (WorkerError, OSError) as error:
        print(f"reserve.py: {error}", file=sys.stderr)
        return 2
    save_json(options.json, report)
    print(f"Goals missed: {'; '.join(missed)}." if missed else "Every goal is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
