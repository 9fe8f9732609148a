"""Runs loads side by side for share.py, and turns their completion times into shares of solo throughput."""
import bisect
import contextlib
import itertools
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator, Optional, Sequence

from workers import HERE, Worker, WorkerError, built, finish, in_quota

SETTLE = 1.0  # seconds from a load's first launch to the start of its measurement
NOTICE = 0.1  # seconds for every worker to get its orders before the common start


@dataclass(frozen=True)
class Load:
    mode: str
    kernel_seconds: float = 0
    batch: int = 1


LOADS = {"10us": Load("batches", 10e-6, 200), "1ms": Load("batches", 1e-3, 4), "100ms": Load("batches", 0.1),
         "graph": Load("graph", 10e-6, 200), "deep": Load("deep", 100e-6, 20),
         "service": Load("service", 1e-3), "training": Load("training", batch=8),
         "training-x32": Load("training", batch=32),
         "tokens": Load("tokens"), "tokens-x64": Load("tokens", batch=64),
         "tokens-x256": Load("tokens", batch=256)}


@dataclass
class Run:
    """When each of a load's equal batches was complete."""
    start: float
    times: list[float]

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


def pacing_cpu_seconds(pid: int) -> float:
    seconds = 0.0
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # threads come and go
            if (task / "comm").read_text() != "gpuquota\n" or task.name == str(pid):
                continue
            if (task / "schedstat").exists():
                seconds += int((task / "schedstat").read_text().split()[0]) * 1e-9
            else:  # user and system time, in hundredths of a second
                seconds += sum(map(int, (task / "stat").read_text().split()[13:15])) / 100
    return seconds


@dataclass(frozen=True)
class Quota:
    name: str
    share: int
    policy: str

    def prefix(self) -> list[str]:
        return in_quota("--name", self.name, "--compute", str(self.share), "--compute-policy", self.policy)

    def times(self) -> tuple[float, float]:
        """The GPU time and the waiting that the quota has counted."""
        done = subprocess.run([built("gpuquota"), "status", self.name, "--json"],
                              capture_output=True, text=True)
        if done.returncode:
            raise WorkerError(f"gpuquota status ended with {done.returncode}: {done.stderr.strip()}")
        gpus = [gpu for quota in json.loads(done.stdout)["quotas"] for gpu in quota["gpus"]]
        return sum(gpu["gpu_seconds"] for gpu in gpus), sum(gpu["wait_seconds"] for gpu in gpus)


class Tenant(Worker):
    def __init__(self, quota: Optional[Quota], torch_mode: str = "") -> None:
        program = ([sys.executable, str(HERE / "torch_worker.py"), torch_mode] if torch_mode
                   else [built("bench/share_worker")])
        super().__init__((quota.prefix() if quota else []) + program, {"OMP_NUM_THREADS": "1"})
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
        self.torch_tenants: dict[tuple[str, Optional[int]], Tenant] = {}
        self.counted: list[tuple[float, float]] = []  # by each quota of the current case
        self.pacing_cpu: list[float] = []  # of each limited process of the current case
        self.bare = Tenant(None)
        self.gpu: str = self.bare.receive()["gpu"]
        self.steps_per_second: float = self.bare.ask("calibrate")["steps_per_second"]

    def close(self) -> None:
        finish([self.bare, *self.torch_tenants.values()])

    def quota(self, share: int, policy: str = "cap") -> Quota:
        return Quota(f"share{next(self.numbers)}", share, policy)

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

    def import_ahead(self, mode: str, share: int) -> None:
        for key in None, share:
            if (mode, key) not in self.torch_tenants:
                self.torch_tenants[mode, key] = Tenant(self.quota(key) if key else None, mode)

    def torch_tenant(self, mode: str, share: Optional[int]) -> Tenant:
        """The first call has them all build their models at once, while nothing is being measured."""
        waiting = {key: tenant for key, tenant in self.torch_tenants.items() if not tenant.pid}
        for (its_mode, _), tenant in waiting.items():
            tenant.send("prepare", *(load.batch for load in LOADS.values() if load.mode == its_mode))
        for key, tenant in waiting.items():
            try:
                tenant.pid = tenant.receive(60)["pid"]
            except WorkerError as error:
                print(error, file=sys.stderr)
                finish([self.torch_tenants.pop(key)])
        if (mode, share) not in self.torch_tenants:
            raise WorkerError(f"the PyTorch worker for {mode} did not start")
        return self.torch_tenants[mode, share]

    def run(self, orders: Sequence[Order], seconds: float) -> list[Run]:
        quotas = list(dict.fromkeys(order.tenant.quota for order in orders if order.tenant.quota))
        before = [quota.times() for quota in quotas]
        cpu_before = [pacing_cpu_seconds(order.tenant.pid) for order in orders]
        start = time.monotonic() + NOTICE
        for order in orders:
            load = LOADS[order.load]
            order.tenant.send(load.mode, start + order.delay, start + seconds,
                              round(load.kernel_seconds * self.steps_per_second), load.batch)
        runs = []
        for order, cpu in zip(orders, cpu_before):
            times = order.tenant.receive(seconds + 15)["times"]
            runs.append(Run(start + order.delay, times))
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
            mode = LOADS[load].mode
            tenant = self.bare if LOADS[load].kernel_seconds else self.torch_tenant(mode, None)
            seconds = 0.6 if self.quick else 1.2
            self.solo_rates[load] = self.run([Order(tenant, load)], seconds)[0].rate(0.2, seconds)
        return self.solo_rates[load]

    def percents(self, orders: Sequence[Order], window: float) -> list[float]:
        """Each load's throughput over the window, as a percentage of its solo throughput."""
        solo_rates = [self.solo_rate(order.load) for order in orders]
        runs = self.run(orders, SETTLE + window)
        return [100 * run.rate(SETTLE, SETTLE + window) / solo for run, solo in zip(runs, solo_rates)]
