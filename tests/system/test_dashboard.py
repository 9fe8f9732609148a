"""The dashboard's answer to "who used how much last week", on an invented eight days, by promtool."""

import json

from harness import GIB
from harness.host import STAGED_CLI
from harness.machine import hold
from harness.monitoring import dashboard_queries, samples
from harness.process import run

STEPS_PER_HOUR = 24  # a scrape every 150 s


def series(name, labels, start, hours, value, step=0):
    text = ",".join(f'{key}="{label}"' for key, label in labels.items() if label)
    return {"series": f"gpuquota_{name}{{{text}}}",
            "values": f"_x{start * STEPS_PER_HOUR} {value}+{step}x{hours * STEPS_PER_HOUR - 1} stale"}


def quota(ledger, owner, start, hours, gibs, parent="machine", busy=0.0, held=0, **more):
    """Holds so many GiB on each GPU, from the hour `start` on."""
    labels = dict(instance="node", ledger=ledger, owner=owner, parent=parent, **more)
    rows = [series("top_level", labels, start, hours, int(parent == "machine"))]
    for gpu, gib in enumerate(gibs):
        place = dict(labels, uuid=f"GPU-{gpu}"), start, hours
        rows += [series("memory_used_bytes", *place, gib * GIB),
                 series("memory_held_bytes", *place, held * GIB),
                 series("memory_reserved_bytes", *place, held and (gib + held) * GIB),
                 series("gpu_seconds_total", *place, 0, busy * 3600 / STEPS_PER_HOUR)]
    return rows


WEEK = [
    *quota("machine", "bob", 48, 10, [15, 15], parent="", busy=1),
    *quota("old", "carol", 2, 10, [8]),  # before the week
    *quota("alice", "alice", 48, 10, [8, 4], busy=0.5),
    *quota("train", "alice", 48, 10, [6], parent="alice", busy=0.5, held=2),
    *quota("rank", "alice", 48, 10, [1], parent="train", held=1),
    *quota("a", "bob", 100, 2, [1, 0]),
    *quota("b", "bob", 101, 2, [2]),
    *quota("pod", "root", 150, 4, [5], namespace="prod", pod="web-0", container="main"),
]
ALICE, BOB, POD = '{owner="alice"}', '{owner="bob"}', '{owner="root",namespace="prod"}'
EXPECTED = {
    "Memory used by user": {ALICE: 120, BOB: 6, POD: 20},
    "GPUs occupied by user": {ALICE: 20, BOB: 3, POD: 4},
    "Most memory at once by user": {ALICE: 12 * GIB, BOB: 3 * GIB, POD: 5 * GIB},
    "Reserved but unused by user": {ALICE: 20},
    "GPU time used by user": {ALICE: 10},
}


def test_the_week_by_user(tmp_path):
    def case(query, figures):
        return {"expr": f"round({query})", "eval_time": "8d",
                "exp_samples": [{"labels": labels, "value": value} for labels, value in figures.items()]}

    everyone, one_pod = dict(dashboard_queries()), dict(dashboard_queries(namespace="prod", pod="web-0"))
    cases = [case(everyone[title], figures) for title, figures in EXPECTED.items()]
    cases.append(case(one_pod["Memory used by user"], {POD: 20}))
    test = {"interval": "150s", "input_series": WEEK, "promql_expr_test": cases}
    (tmp_path / "test.yaml").write_text(json.dumps({"evaluation_interval": "1h", "tests": [test]}))
    result = run("promtool", "test", "rules", tmp_path / "test.yaml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_users_outermost_quota_is_top_level(host):
    host.write("/etc/gpuquota.conf", "memory = 12G\n[user alice]\ntotal_memory = 4G\n")
    host.preload()
    for user in "alice", "bob":
        hold(host.worker(STAGED_CLI, "run", "--name", "train", "--", user=user), 2)
    report = host.json("metrics")
    assert {(sample["labels"]["owner"], sample["labels"]["quota"])
            for sample in samples(report, "gpuquota_top_level") if sample["value"]} == {
        ("alice", "gpuquota-user-61001"), ("bob", "train")}
    assert [sample["value"] for sample in samples(report, "gpuquota_total_memory_limit_bytes")] == [4 * GIB]
