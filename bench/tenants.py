"""Runs loads side by side for share.py and priority.py, and compares their throughput with that alone."""
import bisect
import contextlib
import itertools
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator, Optional, Sequence

from workers import HERE, Worker, WorkerError, built, finish, in_quota

SETTLE = 1.0  # seconds from a load's first launch to the start of its measurement
NOTICE = 0.1  # seconds for every worker to get its orders before the common start


@dataclass(frozen=True)
class Load:
    mode: str
    kernel_seconds: float
    batch: int = 1


# The loads of share_worker. Any other name is one of torch_loads.py.
LOADS = {"10us": Load("batches", 10e-6, 200), "1ms": Load("batches", 1e-3, 4), "100ms": Load("batches", 0.1),
         "graph": Load("graph", 10e-6, 200), "deep": Load("deep", 100e-6, 20),
         "service": Load("service", 1e-3)}


def percentile(values: Sequence[float], percent: float) -> float:
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


@dataclass
class Run:
    """When each of a load's equal batches was complete."""
    start: float
    times: list[float]
    kernels: list[tuple[float, float]] = field(default_factory=list)  # if profiled: each one's start and end

    def done_by(self, seconds: float) -> float:
        """Batches done so long after the start. Interpolation resolves batches that are far apart."""
        moment = self.start + seconds
        count = bisect.bisect_right(self.times, moment)
        if count == len(self.times):
            return count
        previous = self.times[count - 1] if count else self.start
        return count + (moment - previous) / (self.times[count] - previous)

    def rate(self, opens: float, closes: float) -> float:
        return (self.done_by(closes) - self.done_by(opens)) / (closes - opens)


def busy_percent(runs: Sequence[Run], opens: float, closes: float) -> float:
    """For how much of the window the profiler saw any kernel of these runs."""
    busy, reached, last = 0.0, runs[0].start + opens, runs[0].start + closes
    for start, end in sorted(kernel for run in runs for kernel in run.kernels):
        busy += max(0, min(end, last) - max(start, reached))
        reached = max(reached, end)
    return 100 * busy / (closes - opens)


def pacing_cpu_seconds(pid: int) -> float:
    seconds = 0.0
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # threads come and go
            if not (task / "comm").read_text().startswith("gpuquota") or task.name == str(pid):
                continue
            if (task / "schedstat").exists():
                seconds += int((task / "schedstat").read_text().split()[0]) * 1e-9
            else:  # user and system time, in hundredths of a second
                seconds += sum(map(int, (task / "stat").read_text().split()[13:15])) / 100
    return seconds


@dataclass(frozen=True)
class Quota:
    name: str
    flags: tuple[str, ...] = ()

    def prefix(self) -> list[str]:
        return in_quota("--name", self.name, *self.flags)

    def command(self, verb: str, *flags: str) -> str:
        done = subprocess.run([built("gpuquota"), verb, self.name, *flags], capture_output=True, text=True)
        if done.returncode:
            raise WorkerError(f"gpuquota {verb} ended with {done.returncode}: {done.stderr.strip()}")
        return done.stdout

    def times(self) -> tuple[float, float]:
        """The GPU time and the waiting that the quota has counted."""
        quotas = json.loads(self.command("status", "--json"))["quotas"]
        gpus = [gpu for quota in quotas for gpu in quota["gpus"]]
        return sum(gpu["gpu_seconds"] for gpu in gpus), sum(gpu["wait_seconds"] for gpu in gpus)


class Tenant(Worker):
    def __init__(self, quota: Optional[Quota], is_torch: bool = False, **variables: str) -> None:
        program = ([sys.executable, str(HERE / "torch_worker.py")] if is_torch
                   else [built("bench/share_worker")])
        super().__init__((quota.prefix() if quota else []) + program, {"OMP_NUM_THREADS": "1", **variables})
        self.quota = quota
        self.pid = 0


@dataclass
class Order:
    tenant: Tenant
    load: str
    delay: float = 0


class Bench:
    """What the cases share: the calibration, the solo rates, and the PyTorch workers that import ahead."""

    def __init__(self, quick: bool) -> None:
        self.quick = quick
        self.numbers = itertools.count()
        self.solo_rates: dict[str, float] = {}
        self.teams: dict[str, list[Tenant]] = {}
        self.counted: list[tuple[float, float]] = []  # by each quota of the current case
        self.pacing_cpu: list[float] = []  # of each limited process of the current case
        self.bare = Tenant(None)
        self.gpu: str = self.bare.receive()["gpu"]
        self.steps_per_second: float = self.bare.ask("calibrate")["steps_per_second"]

    def close(self) -> None:
        finish([self.bare, *(tenant for team in self.teams.values() for tenant in team)])

    def quota(self, share: int, policy: str = "cap") -> Quota:
        return Quota(f"share{next(self.numbers)}", ("--compute", str(share), "--compute-policy", policy))

    @contextlib.contextmanager
    def tenants(self, *quotas: Optional[Quota]) -> Iterator[list[Tenant]]:
        """New processes, started at the same instant, that have launched nothing yet."""
        started = [Tenant(quota) for quota in quotas]
        try:
            for tenant in started:
                tenant.pid = tenant.receive()["pid"]
            yield started
        finally:
            finish(started)

    def import_ahead(self, name: str, size: int = 1) -> None:
        """Starts PyTorch workers in one quota of this name, or in none if the name begins with "bare"."""
        if name not in self.teams:
            quota = None if name.startswith("bare") else Quota(name)
            rendezvous = f"{os.environ['GPUQUOTA_DIR']}/{name}.rendezvous"
            self.teams[name] = [Tenant(quota, True, RANK=str(rank), RENDEZVOUS=rendezvous)
                                for rank in range(size)]

    def prepare(self, names: Sequence[str], load: str) -> None:
        tenants = [tenant for name in names for tenant in self.teams[name]]
        for tenant in tenants:
            tenant.send("prepare", load)
        for tenant in tenants:
            tenant.pid = tenant.receive(90)["pid"]

    def orders(self, name: str, load: str, *flags: str) -> list[Order]:
        """Has the team build the load, and gives its quota these settings."""
        team = self.teams[name]
        self.prepare([name], load)
        if flags and team[0].quota:
            team[0].quota.command("set", *flags)
        return [Order(tenant, load) for tenant in team]

    def send(self, order: Order, start: float, end: float, is_profiled: bool = False) -> None:
        if load := LOADS.get(order.load):
            order.tenant.send(load.mode, start, end, round(load.kernel_seconds * self.steps_per_second),
                              load.batch)
        else:
            order.tenant.send("profile" if is_profiled else "run", order.load, start, end)

    def run(self, orders: Sequence[Order], seconds: float, is_profiled: bool = False) -> list[Run]:
        quotas = list(dict.fromkeys(order.tenant.quota for order in orders if order.tenant.quota))
        before = [quota.times() for quota in quotas]
        cpu_before = [pacing_cpu_seconds(order.tenant.pid) for order in orders]
        start = time.monotonic() + NOTICE
        for order in orders:
            self.send(order, start + order.delay, start + seconds, is_profiled)
        runs = []
        for order, cpu in zip(orders, cpu_before):
            answer = order.tenant.receive(seconds + 15)
            runs.append(Run(start + order.delay, answer["times"], answer.get("kernels", [])))
            if order.tenant.quota:
                lasted = time.monotonic() - runs[-1].start
                self.pacing_cpu.append(100 * (pacing_cpu_seconds(order.tenant.pid) - cpu) / lasted)
        for quota, (gpu_before, wait_before) in zip(quotas, before):
            gpu, wait = quota.times()
            self.counted.append((gpu - gpu_before, wait - wait_before))
        return runs

    def solo_rate(self, load: str) -> float:
        """Batches per second, unlimited and alone. Measured on first use."""
        if load not in self.solo_rates:
            orders = ([Order(self.bare, load)] if load in LOADS
                      else self.orders("bare-ranks" if load == "ddp" else "bare", load))
            seconds = (0.6 if self.quick else 1.2) * (1 if load in LOADS else 1.5)
            self.solo_rates[load] = self.run(orders, seconds)[0].rate(seconds / 6, seconds)
        return self.solo_rates[load]

    def percents(self, orders: Sequence[Order], window: float) -> list[float]:
        """Each load's throughput over the window, as a percentage of its solo throughput."""
        solo_rates = [self.solo_rate(order.load) for order in orders]
        runs = self.run(orders, SETTLE + window)
        return [100 * run.rate(SETTLE, SETTLE + window) / solo for run, solo in zip(runs, solo_rates)]
