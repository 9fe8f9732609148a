"""Every name that top shows works in status, set, explain, suspend and kill, on a host of several users."""

import pytest
from harness import GIB
from harness.host import ALICE, BOB, STAGED_CLI, STAGED_LIBRARY
from harness.machine import hold, preloading
from harness.monitoring import POD_UID
from harness.process import wait_until

CONTAINER_ID = "4f1c9a0b77de" + "5" * 52


def job(host, user, name="train", env=None):
    worker = host.worker(STAGED_CLI, "run", "--name", name, "--memory", "1G", "--", user=user, env=env)
    hold(worker, 2)
    return worker


def container(host, path):
    host.path(path).parent.mkdir(parents=True)
    worker = host.worker(*preloading(STAGED_LIBRARY), env=dict(GPUQUOTA_LEDGER=path, GPUQUOTA_MEMORY="1G"))
    hold(worker, 2)
    return worker


def give_each_user_a_quota(host, top=""):
    host.write("/etc/gpuquota.conf", top + "[users]\nmemory = 4G\n")
    host.preload()


def failure(host, *words, user=None):
    result = host.cli(*words, user=user)
    assert result.returncode == 1 and not result.stdout
    return result.stderr


def check_every_verb(host, ledger, *name):
    assert [quota["ledger"] for quota in host.json("status", *name)["quotas"]] == [ledger]
    assert host.json("explain", *name)["quota"]["ledger"] == ledger
    assert host.json("set", *name, "--memory", "3G")["gpus"][0]["limit_bytes"] == 3 * GIB
    for verb, state in ("suspend", "suspended"), ("resume", "running"):
        assert host.cli(verb, *name).returncode == 0
        assert [quota["state"] for quota in host.json("status", *name)["quotas"]] == [state]
    assert host.cli("kill", *name).returncode == 0
    wait_until(lambda: not host.quota(ledger)["active"])


def test_root_names_another_users_job_wherever_its_ledger_is(host):
    job(host, "alice")
    job(host, "bob", "tune", env={"GPUQUOTA_DIR": "/home/bob/quotas"})
    assert {(q["name"], q["owner"]) for q in host.json("status", "--all")["quotas"]} == {
        ("train", "alice"), ("tune", "bob")}
    assert "train (alice's, active): memory 1 GiB" in host.cli("status", "--all").stdout
    check_every_verb(host, f"/dev/shm/gpuquota-{ALICE}/train.ledger", "train")
    check_every_verb(host, "/home/bob/quotas/tune.ledger", "tune")


def test_a_name_that_two_users_have_needs_the_user(host):
    alices, _ = job(host, "alice"), job(host, "bob")
    message = failure(host, "kill", "train")
    assert "names 2 quotas: alice's /dev/shm" in message and "bob's" in message and "--user" in message
    pid = alices("__import__('os').getpid()")
    assert "is alice's, not bob's" in failure(host, "kill", pid, "--user", "bob")
    assert "carol has no quota named" in failure(host, "kill", "train", "--user", "carol")
    check_every_verb(host, f"/dev/shm/gpuquota-{BOB}/train.ledger", "train", "--user", BOB)
    assert host.quota("train")["owner"] == "alice"  # the one that is left
    result = host.cli("status", "--user", "alcie")
    assert result.returncode == 2 and 'there is no user "alcie"' in result.stderr


def test_roots_ended_job_is_never_mistaken_for_a_users(host):
    job(host, "alice")
    job(host, None).finish()
    assert "has ended; for another user's of that name, add --user" in failure(host, "kill", "train")
    assert host.quota("train", "alice")["active"]


def test_containers(host):
    host.hide("/usr/local")
    host.path(f"/var/log/pods/prod_web-0_{POD_UID}").mkdir(parents=True)
    plain = f"/run/gpuquota/containers/{CONTAINER_ID}/container.ledger"
    main, side = (f"/usr/local/vgpu/containers/{POD_UID}_{name}/5d1c.cache" for name in ("main", "side"))
    for path in plain, main, side:
        container(host, path)
    listed = host.cli("status", "--all").stdout
    assert "container 4f1c9a0b77de (active)" in listed and "web-0/side (active)" in listed
    for name, path in {CONTAINER_ID: plain, CONTAINER_ID[:12]: plain, "prod/web-0/side": side}.items():
        assert host.quota(name)["ledger"] == path
    assert "names 2 quotas" in failure(host, "status", "web-0")
    check_every_verb(host, plain, "container 4f1c9a0b77de")
    check_every_verb(host, main, "web-0/main")
    assert host.quota("web-0")["ledger"] == side


def test_a_users_quota_goes_by_their_name_but_not_in_json(host):
    give_each_user_a_quota(host)
    worker = host.worker(user="alice")
    worker("cuda.start(); cuda.code_of(cuda.alloc, 5 * GIB)")
    assert "out of memory on GPU 0 (quota alice)" in worker.stderr()[0]
    assert host.cli("status", user="alice").stdout.startswith("alice (active): memory 4 GiB")
    assert host.quota("alice", "alice")["name"] == f"gpuquota-user-{ALICE}"
    assert host.quota(f"gpuquota-user-{ALICE}")["owner"] == "alice"
    assert host.cli("set", "--user", "alice", "--memory", "2G").stdout == "alice: memory 2 GiB\n"
    assert "only root" in failure(host, "set", "alice", "--memory", "8G", user="alice")
    assert "only they and root" in failure(host, "explain", "alice", user="bob")
    assert "has used no GPU" in failure(host, "set", "carol", "--memory", "2G")
    assert host.json("explain", "--user", "alice")["cause"] == "quota_full"
    check_every_verb(host, f"/dev/shm/gpuquota-user-{ALICE}.ledger", "alice")
    job(host, "bob", "alice")
    assert "names 2 quotas" in failure(host, "set", "alice", "--memory", "8G")


def test_a_colleague_sees_what_a_job_publishes_and_changes_nothing(host):
    pid = job(host, "alice")("__import__('os').getpid()")
    for name in ["train"], [pid], ["--all"], ["--user", "alice"]:
        report = host.json("status", *name, user="bob")
        assert report["quotas"] == [] and [q["user"] for q in report["other_quotas"]] == ["alice"]
    wait_until(lambda: "limit 1 GiB" in host.cli("status", "train", user="bob").stdout)
    for words in ["kill", "train"], ["set", "train", "--memory", "2G"], ["kill", "--user", "alice"]:
        assert "and root can" in failure(host, *words, user="bob")


@pytest.mark.parametrize("top", ["", "memory = 12G\n"])
def test_killing_a_user_spares_the_others(host, top):
    give_each_user_a_quota(host, top)
    job(host, "alice")  # the machine's ledger is hers
    hold(host.worker(user="alice"), 2)
    bobs = job(host, "bob")
    listed = [(quota["owner"], quota["name"]) for quota in host.json("status", "--all")["quotas"]]
    assert listed[-4:] == [("alice", f"gpuquota-user-{ALICE}"), ("alice", "train"),
                           ("bob", f"gpuquota-user-{BOB}"), ("bob", "train")]
    assert host.cli("kill", "--user", "alice").stdout == "Signalled 2 processes of alice's quotas.\n"
    wait_until(lambda: not host.quota("alice")["active"] and not host.quota("train", "alice")["active"])
    assert bobs("1 + 1") == 2
    assert "carol has no process in a quota" in failure(host, "kill", "--user", "carol")
