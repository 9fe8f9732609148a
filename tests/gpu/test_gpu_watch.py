"""doctor, top and metrics against the real driver."""
import json
import subprocess

from harness import GIB, MIB
from harness.gpu import ANSWER_SECONDS, QUOTA, cuda_workload, mib, record, same_mib, settled
from harness.paths import CLI


def doctor(machine, prefix=(), **settings):
    """The exit status, and each check's last finding."""
    done = subprocess.run([*prefix, str(CLI), "doctor", "--json"], capture_output=True, text=True,
                          env={**machine.environment, **settings}, timeout=2 * ANSWER_SECONDS)
    assert done.stdout, done.stderr
    checks = json.loads(done.stdout)["checks"]
    return done.returncode, {check["name"]: f"{check['status']}: {check['message']}" for check in checks}


def test_doctor_proves_a_temporary_quota(machine):
    status, checks = doctor(machine)
    record("doctor", enforcement=repr(checks.get("enforcement")))
    assert status == 0 and checks["enforcement"].startswith("ok"), checks
    status, checks = doctor(machine, GPUQUOTA_MEMORY="4G")
    assert status == 1 and "not loaded" in checks["library"], checks


def test_doctor_leaves_no_mark_on_its_quota(machine):
    quota = machine.quota()
    status, checks = doctor(machine, quota.run)
    assert status == 0 and checks["limit"].startswith("ok") and checks["enforcement"].startswith("ok"), checks
    after = quota.status()
    record("doctor in a quota", enforcement=repr(checks["enforcement"]), peak_mib=mib(after["peak_bytes"]))
    assert (after["limit_bytes"], after["refusals"], after["driver_failures"]) == (QUOTA, 0, 0)
    assert 0 < after["peak_bytes"] <= 64 * MIB, "doctor must make no context in a job's quota"


def test_top_and_metrics_beside_an_unmetered_neighbour(machine):
    quota = machine.quota()
    inside = quota.start_cuda()
    inside.ask("take", "driver", GIB)
    neighbour = machine.start(cuda_workload())
    neighbour.ask("init")
    drivers = quota.agreed_count("before top")
    uuid, ledger = machine.card.uuid, str(machine.folder / "quotas" / f"{quota.name}.ledger")

    def read_top():
        top = json.loads(machine.output([str(CLI), "top", "--json"]))
        [card] = [gpu for gpu in top["gpus"] if gpu["uuid"] == uuid and gpu["mig_instance"] is None]
        return top, card, {process["pid"]: process for process in card["unmetered"]}

    # NVML's list can fail while the processes of other tests come and go.
    top, card, unmetered = settled(read_top, lambda reading: neighbour.pid in reading[2])
    assert neighbour.pid in unmetered and inside.pid not in unmetered, card
    assert same_mib(unmetered[neighbour.pid]["used_bytes"], machine.card.processes()[neighbour.pid])
    assert card["committed_bytes"] >= QUOTA and card["utilization_percent"] in range(101), card
    [gpu] = [gpu for found in top["quotas"] if found["ledger"] == ledger
             for gpu in found["gpus"] if gpu["uuid"] == uuid]
    assert same_mib(gpu["used_bytes"], drivers)
    assert inside.pid in [process["pid"] for process in gpu["processes"]]

    lines = machine.output([str(CLI), "metrics"]).splitlines()
    figures = {line.partition("{")[0]: float(line.rpartition(" ")[2]) for line in lines
               if f'ledger="{ledger}"' in line and f'uuid="{uuid}"' in line}
    record("top and metrics", driver_mib=mib(drivers), metric_mib=mib(figures["gpuquota_memory_used_bytes"]),
           unmetered_mib=mib(unmetered[neighbour.pid]["used_bytes"]))
    assert same_mib(figures["gpuquota_memory_used_bytes"], drivers)
    assert figures["gpuquota_memory_limit_bytes"] == QUOTA and "gpuquota_driver_up 1" in lines
