"""How top and metrics find quotas, and what tenants' files cannot do to them."""

import os
import random
import struct

import pytest
from harness import CONTEXT_BYTES, GIB, MIB
from harness.host import ALICE, BOB, STAGED_CLI, STAGED_LIBRARY, USERS, PrivateHost
from harness.ledger import copy_ledger, field, ledger_path, patch, scramble, set_field, shrinking
from harness.machine import hold, preloading
from harness.monitoring import POD_UID, check_with_promtool, of_quota, samples, value
from harness.paths import CLI
from harness.process import poll

USED = "gpuquota_memory_used_bytes"


@pytest.fixture
def host(tmp_path):
    with PrivateHost(tmp_path, sanitized=True) as host:
        host.hide("/usr/local")
        yield host


@pytest.fixture
def tenant(machine, tmp_path):
    """A container's folder under a place to search, beside an honest quota."""
    hold(machine.job("2G"), 100)
    folder = tmp_path / "place" / f"{POD_UID}_main"
    folder.mkdir(parents=True)
    return folder


def survives(machine, tenant):
    """Both commands must still report the intact quota correctly."""
    place = ["--dir", tenant.parent]
    text = machine.cli("metrics", "--hami-names", *place)
    assert text.returncode == 0
    check_with_promtool(text.stdout)
    top = machine.cli("top", "--all", *place)
    assert top.returncode == 0 and "618 MiB" in top.stdout
    report = machine.json("metrics", *place)
    assert of_quota(report, USED) == CONTEXT_BYTES + 100 * MIB
    return report


def test_root_sees_every_user_and_container_and_a_user_only_their_own(host):
    def container(path):
        host.path(path).parent.mkdir(parents=True)
        settings = dict(GPUQUOTA_LEDGER=path, GPUQUOTA_MEMORY="1G")
        return host.worker(*preloading(STAGED_LIBRARY), env=settings)

    for user in "alice", "bob":
        hold(host.worker(STAGED_CLI, "run", "--name", "slurm-7", "--memory", "1G", "--", user=user), 2)
    hold(container("/run/gpuquota/containers/f00d/container.ledger"), 4)
    hold(container(f"/usr/local/vgpu/containers/{POD_UID}_main/5d1c.cache"), 6)
    hold(container(f"/usr/local/vgpu/vgpu/containers/{POD_UID}_volcano/77e0.cache"), 6)
    top = host.json("top")
    assert {(q["name"], q["owner_uid"], q["pod"], q["container"]) for q in top["quotas"]} == {
        ("slurm-7", ALICE, None, None), ("slurm-7", BOB, None, None), ("container", 0, None, "f00d"),
        ("5d1c", 0, POD_UID, "main"), ("77e0", 0, POD_UID, "volcano")}
    assert (top["gpus"][0]["unmetered"], top["gpus"][0]["committed_bytes"]) == ([], 5 * GIB)
    check_with_promtool(host.cli("metrics").stdout)

    top = host.json("top", user="alice")
    assert [q["owner_uid"] for q in top["quotas"]] == [ALICE] and top["warnings"] == []
    assert sorted(q["name"] for q in top["other_quotas"]) == ["5d1c", "77e0", "container", "slurm-7"]
    assert poll(lambda: host.json("top", user="alice")["gpus"][0]["unmetered"], [].__eq__) == []
    host.check("rm /dev/shm/gpuquota-node-*")
    unmetered = host.json("top", user="alice")["gpus"][0]["unmetered"]
    assert len(unmetered) >= 3 and not any(process["certain"] for process in unmetered)  # bob's may be back


def test_the_config_files_quota_encloses_the_others_and_counts_once(host):
    host.write("/etc/gpuquota.conf", "GPUQUOTA_MEMORY=6G\n")
    hold(host.worker(STAGED_CLI, "run", "--name", "inner", "--memory", "2G", "--", user="alice"), 2)
    hold(host.worker(*preloading(STAGED_LIBRARY), user="bob"), 2)
    report = host.json("metrics")
    outermost = [sample for sample in samples(report, USED, gpu="0") if "parent" not in sample["labels"]]
    assert [sample["labels"]["quota"] for sample in outermost] == ["gpuquota-system"]
    assert outermost[0]["value"] == value(report, "gpuquota_card_memory_used_bytes", gpu="0")
    assert value(report, "gpuquota_card_memory_committed_bytes", gpu="0") == 6 * GIB
    assert value(report, "gpuquota_card_unmetered_processes", gpu="0") == 0


def test_each_users_quota_encloses_that_users_runs(host):
    host.write("/etc/gpuquota.conf", "[users]\nmemory=9G\n")
    hold(host.worker(STAGED_CLI, "run", "--name", "inner", "--memory", "2G", "--", user="alice"), 2)
    hold(host.worker(*preloading(STAGED_LIBRARY), user="bob"), 2)
    top = host.json("top")
    assert {quota["name"]: quota["parent_ledger"] for quota in top["quotas"]} == {
        "inner": f"/dev/shm/gpuquota-user-{ALICE}.ledger", f"gpuquota-user-{ALICE}": None,
        f"gpuquota-user-{BOB}": None}
    assert top["warnings"] == ["the limits on GPU 0 add up to 18 GiB, more than its 15.8 GiB"]


def test_a_process_in_a_pid_namespace_is_metered_under_its_host_pid(host):
    host.path("/run/gpuquota/containers/f00d").mkdir(parents=True)
    namespace = ["unshare", "--pid", "--fork", "--mount-proc"]
    settings = dict(GPUQUOTA_LEDGER="/run/gpuquota/containers/f00d/container.ledger", GPUQUOTA_MEMORY="1G")
    assert hold(host.worker(*namespace, *preloading(STAGED_LIBRARY), env=settings), 2) == 1
    top = host.json("top")
    [process] = top["quotas"][0]["gpus"][0]["processes"]
    assert process["own_pid"] == 1 and process["pid"] > 1 and top["gpus"][0]["unmetered"] == []


@pytest.mark.parametrize("forger, victim, place", [
    ("alice", "bob", "/dev/shm/gpuquota-system.ledger"),
    (None, None, "/run/gpuquota/containers/f00d/container.ledger")])
def test_a_forged_pid_or_name_hides_nobody(host, forger, victim, place):
    ledger = host.path(place)
    ledger.parent.mkdir(parents=True, exist_ok=True)
    hold(host.worker(STAGED_CLI, "run", "--name", "honest", "--memory", "2G", "--", user="bob"), 2)
    settings = dict(GPUQUOTA_LEDGER=place, GPUQUOTA_MEMORY="1G")
    forging = hold(host.worker(*preloading(STAGED_LIBRARY), user=forger, env=settings), 2)
    unmetered = hold(host.worker(user=victim), 2)
    set_field(ledger, "slots[0].process.pid", struct.pack("i", unmetered))
    set_field(ledger, "slots[0].process.uid", struct.pack("I", USERS.get(victim, 0)))
    set_field(ledger, "header.parent", f"/dev/shm/gpuquota-{BOB}/honest.ledger".encode())
    top = host.json("top")
    [forged] = [quota for quota in top["quotas"] if quota["ledger"] == place]
    assert (forged["owner_uid"], forged["parent_ledger"]) == (USERS.get(forger, 0), None)
    assert forged["gpus"][0]["processes"][0]["pid"] == unmetered
    assert {process["pid"] for process in top["gpus"][0]["unmetered"]} == {unmetered, forging}
    assert top["gpus"][0]["committed_bytes"] == 3 * GIB


def test_dir_goes_two_levels_down_and_lists_each_ledger_once(machine, tenant):
    place = tenant.parent
    for path in "a", "x/b", "x/y/c", "x/y/z/too-deep":
        copy_ledger(ledger_path(), place / f"{path}.ledger")
    (place / "link").symlink_to(ledger_path().parent)
    quotas = machine.json("top", "--all", "--dir", place, "--dir", place, "--dir", f"{place}/link/")["quotas"]
    ours = [q["name"] for q in quotas if q["ledger"].startswith((str(place), str(ledger_path().parent)))]
    assert sorted(ours) == ["a", "b", "c", "q"]
    done = machine.cli("top", "--dir", place / "missing")
    assert done.returncode == 2 and "missing: No such file" in done.stderr


def test_files_that_are_no_ledgers_are_counted_and_passed_over(machine, tenant):
    before = value(survives(machine, tenant), "gpuquota_unreadable_ledgers")
    os.mkfifo(tenant / "fifo.ledger")
    (tenant / "link.ledger").symlink_to(ledger_path())
    (tenant / "zero.ledger").symlink_to("/dev/zero")
    (tenant / "folder.ledger").mkdir()
    (tenant / "garbage.ledger").write_bytes(b"x" * 5000)
    (tenant / "huge.ledger").touch()
    os.truncate(tenant / "huge.ledger", 1 << 40)
    os.truncate(copy_ledger(ledger_path(), tenant / "short.ledger"), 20000)
    twice = copy_ledger(ledger_path(), tenant / "twice.ledger")
    gpu, identity_end = field("gpus[0]"), sum(field("gpus[0].has_id"))
    patch(twice, gpu.offset + gpu.size, twice.read_bytes()[gpu.offset:identity_end])
    (tenant / "elsewhere").symlink_to(ledger_path().parent)
    report = survives(machine, tenant)
    assert value(report, "gpuquota_unreadable_ledgers") == before + 8
    assert samples(report, "gpuquota_active", pod=POD_UID) == []


def test_wild_counts_and_names(machine, tenant):
    chance = random.Random(1)
    for number in range(60):
        # Names that differ only in bytes that cannot be shown must not make one series.
        ledger = copy_ledger(ledger_path(), tenant / os.fsdecode(b"wild%c.ledger" % (128 + number)))
        scramble(ledger, chance, 8)
    assert len(samples(survives(machine, tenant), "gpuquota_active", pod=POD_UID)) > 20


def test_a_ledger_that_shrinks_under_the_reader(machine, tenant):
    ledger = copy_ledger(ledger_path(), tenant / "container.ledger")
    with shrinking(ledger):
        for _ in range(5):
            survives(machine, tenant)


def test_an_overfull_directory_cuts_off_only_its_own_tenant(machine, tenant):
    neighbour = copy_ledger(ledger_path(), tenant.parent / f"{POD_UID}_sidecar" / "container.ledger")
    for number in range(3000):
        os.symlink("nowhere", tenant / f"{number}.ledger")
    report = survives(machine, tenant)
    assert value(report, "gpuquota_truncated_tenants") == 1
    assert value(report, "gpuquota_active", container="sidecar", ledger=str(neighbour)) == 0


def test_a_container_cannot_pose_as_another_pod(machine, tenant):
    copy_ledger(ledger_path(), tenant / f"{POD_UID.replace('a', 'e')}_victim" / "container.ledger")
    report = machine.json("metrics", "--hami-names", "--dir", tenant.parent)
    assert samples(report, "gpuquota_active", container="victim") == []
    assert len(samples(report, "gpuquota_active", pod=POD_UID, container="main")) == 1
    assert samples(report, "hami_vgpu_memory_used_bytes", pod=POD_UID) == []


def test_nested_limits_count_once_and_a_cycle_ends(new_machine):
    machine = new_machine("--gpus", "7")
    inner = [CLI, "run", "--name", "inner", "--memory", "3G", "--"]
    hold(machine.job("5G", name="outer", inside=inner), 2, gpu=6)
    limited = [CLI, "run", "--name", "limited", "--memory", "1G", "--"]
    hold(machine.job(name="measuring", inside=limited), 2, gpu=6)
    top = machine.json("top")
    parents = {quota["name"]: quota["parent_ledger"] for quota in top["quotas"]}
    assert (parents["inner"], parents["outer"]) == (str(ledger_path("outer")), None)
    assert top["gpus"][6]["committed_bytes"] == 6 * GIB
    set_field(ledger_path("outer"), "header.parent", os.fsencode(ledger_path("inner")))
    assert machine.json("top")["gpus"][6]["committed_bytes"] in (4 * GIB, 6 * GIB)
    assert machine.cli("top").stdout.count("3 GiB") == 1
