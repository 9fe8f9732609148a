"""Three tenants churn PyTorch jobs with random kills, for GPU_TEST_CHURN_SECONDS.

Each tenant runs two jobs at a time, in rounds. Two modest jobs fit in the quota but three do not, so in a
modest round any refusal is false, and a dead job that still counted would cause one. In a greedy round the
jobs fill the quota, and refusals are true.
"""
import collections
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from harness import GIB, MIB
from harness.gpu import mib, python_workload, record, settled

SECONDS = float(os.environ.get("GPU_TEST_CHURN_SECONDS") or 0)
LIMIT = 6 * GIB
TENANTS = 3
JOBS = 2
KILLS_PER_ROUND = {"modest": 10, "greedy": 4}
PAUSE_MAX = 2.5  # long enough for a job to get going, while many kills still meet one that is starting


class Tenant:
    def __init__(self, machine, seed):
        self.quota = machine.quota("--memory", f"{LIMIT // MIB}M")
        self.nursery = machine.start(self.quota.run + python_workload("churn.py", needs=["torch"]))
        self.dice = random.Random(seed)
        self.recent = ()  # (pid, kind) of the live jobs and of the last few dead ones
        self.tally = collections.Counter()
        self.failures = {"modest": [], "greedy": []}
        self.most = self.most_in_one_reading = self.largest_modest_job = 0

    def started(self, answer, kind):
        self.recent = (*self.recent[-15:], (answer["job"], kind))
        return answer["job"]

    def ended(self, answer, kind):
        self.tally.update(kills=1, steps=answer["steps"], refusals_seen_by_jobs=answer["refused"])
        if kind == "modest":
            self.tally["killed_working" if answer["steps"] else "killed_starting"] += 1
        self.failures[kind] += answer["failures"]

    def play_round(self, kind, deadline):
        jobs = [self.started(self.nursery.ask("start", kind, self.dice.getrandbits(30)), kind)
                for _ in range(JOBS)]
        for _ in range(KILLS_PER_ROUND[kind]):
            time.sleep(self.dice.uniform(0, PAUSE_MAX))
            if time.monotonic() > deadline:
                break
            place = self.dice.randrange(JOBS)
            answer = self.nursery.ask("replace", jobs[place], kind, self.dice.getrandbits(30))
            jobs[place] = self.started(answer, kind)
            self.ended(answer, kind)
        for job in jobs:
            self.ended(self.nursery.ask("kill", job), kind)

    def churn(self, deadline):
        refusals = 0
        while time.monotonic() < deadline:
            for kind, verdict in (("modest", "false_refusals"), ("greedy", "true_refusals")):
                self.play_round(kind, deadline)
                # The ledger also counts the refusals that PyTorch gets over by trying again.
                before, refusals = refusals, self.quota.status()["refusals"]
                self.tally[verdict] += refusals - before

    def held(self, reading):
        return sum(reading.get(pid, 0) for pid in dict(self.recent))

    def check(self, first, second):
        """A reading need not be of one instant, and could show memory in both a dying job and its successor.
        Greedy jobs only grow until they die, so the lesser of two readings was all held in between."""
        lesser = {pid: min(used, second.get(pid, 0)) for pid, used in first.items()}
        self.most = max(self.most, self.held(lesser))
        self.most_in_one_reading = max(self.most_in_one_reading, self.held(first), self.held(second))
        self.largest_modest_job = max([self.largest_modest_job] +
                                      [first.get(pid, 0) for pid, kind in self.recent if kind == "modest"])


@pytest.mark.lengthy
@pytest.mark.skipif(not SECONDS, reason="takes minutes; set GPU_TEST_CHURN_SECONDS, for instance to 300")
def test_three_tenants_churn_pytorch_jobs(machine):
    tenants = [Tenant(machine, seed) for seed in range(TENANTS)]
    for tenant in tenants:
        tenant.nursery.send("init")
    for tenant in tenants:
        tenant.nursery.receive()

    samples = 0
    deadline = time.monotonic() + SECONDS
    with ThreadPoolExecutor(TENANTS) as pool:
        churning = [pool.submit(tenant.churn, deadline) for tenant in tenants]
        while wait(churning, timeout=0.1).not_done:
            readings = machine.card.processes(), machine.card.processes()
            samples += 1
            for tenant in tenants:
                tenant.check(*readings)

    left = [settled(lambda: (tenant.quota.used(), tenant.held(machine.card.processes())),
                    lambda counts: counts == (0, 0)) for tenant in tenants]
    for tenant, (ours, drivers) in zip(tenants, left):
        status = tenant.quota.status()
        record(f"churn {tenant.quota.name}", seconds=f"{SECONDS:g}", samples=samples, limit_mib=mib(LIMIT),
               most_mib=mib(tenant.most), most_in_one_reading_mib=mib(tenant.most_in_one_reading),
               our_peak_mib=mib(status["peak_bytes"]), largest_modest_job_mib=mib(tenant.largest_modest_job),
               **tenant.tally, card_full=status["driver_failures"],
               modest_failures=len(tenant.failures["modest"]), greedy_failures=len(tenant.failures["greedy"]),
               left_mib=mib(ours), driver_left_mib=mib(drivers))
    for future in churning:
        future.result()
    for tenant in tenants:
        assert not tenant.failures["modest"], "a job with room to spare failed"
        assert tenant.tally["steps"] and tenant.tally["killed_starting"], tenant.tally
        assert LIMIT / (JOBS + 1) < tenant.largest_modest_job <= LIMIT / JOBS, "modest jobs have a wrong size"
        assert tenant.tally["false_refusals"] == 0
        assert tenant.tally["true_refusals"] and tenant.tally["refusals_seen_by_jobs"], tenant.tally
        assert LIMIT - GIB < tenant.most <= LIMIT
    assert left == [(0, 0)] * TENANTS
