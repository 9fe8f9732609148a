"""The config file's groups, total and allowed GPUs, and `gpuquota limits`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, rm
from harness.host import ALICE, BOB, SIMULATED, STAGED_CLI, TOTAL, USERS
from harness.process import wait_until

CONF = "/etc/gpuquota.conf"
GROUPS = f"ml:x:62001:alice,bob\ndomain users:x:62002:bob\ncarols:x:{USERS['carol']}:\n"
CARD = 16128


def configure(host, text):
    if "62001" not in host.path("/etc/group").read_text():
        host.write("/etc/group", GROUPS, "a")
    host.write(CONF, text)
    host.preload()


def client(host, gpu, *prefix, user="alice"):
    """A process without a context, so that it holds exactly what it takes."""
    worker = host.worker(*prefix, user=user)
    worker(f"c = rm.Client({gpu})")
    return worker


def takes(worker, size):
    return worker(f"rm.status_of(c.allocate, {size})") != rm.NO_MEMORY


def used(host):
    return [gpu["used"] for gpu in json.loads(host.check(SIMULATED.removesuffix("--") + "--state"))["gpus"]]


def table(result):
    heading, *lines = (re.split(r"  +", line) for line in result.stdout.splitlines())
    return {line[0]: dict(zip(heading[1:], line[1:])) for line in lines}


def test_a_user_overrides_groups_and_a_later_group_an_earlier_one(host):
    configure(host, '[user alice]\ncompute = 50\n[group ml]\nmemory = 4G\n[group "domain users"]\n'
                    'memory = 1=6G\n[group carols]\nmemory = 3G\n[users]\nmemory = 2G\n')
    assert [host.total(user=user) for user in ("alice", "bob", "carol", None)] == [4096, 4096, 3072, 2048]
    assert host.total("CUDA_VISIBLE_DEVICES=1", "bob") == 6144
    host.write(CONF, "[group 62001]\nmemory = 5G\n[user bob]\nmemory = none\n", "a")
    assert (host.total(user="alice"), host.total(user="bob")) == (5120, CARD)


def test_membership_is_the_user_databases_and_not_the_processes(host):
    configure(host, "[users]\nmemory = 2G\n[group ml]\nmemory = 4G\n")
    assert host.total(f"setpriv --reuid={USERS['carol']} --regid=62001 --clear-groups") == 2048


def test_a_mistake_in_a_group_refuses_only_its_members(host):
    configure(host, "[users]\nmemory = 2G\n[group ml]\nmemory_total = 4G\n[group lm]\nmemory = 1G\n")
    assert host.total(user="carol") == 2048
    assert "line 4" in host.shell(TOTAL, "bob").stderr
    doctor = host.cli("doctor")
    assert doctor.returncode == 1 and "did you mean GPUQUOTA_TOTAL_MEMORY?" in doctor.stdout
    assert 'line 5: there is no group "lm"' in doctor.stdout


@pytest.mark.parametrize("section, name", [("[users]\n", "alice"), ("", "gpuquota-system")])
def test_the_total_is_exact_over_all_gpus(host, section, name):
    configure(host, section + "memory = 2G\ntotal_memory = 3G\n")
    first, second = client(host, 0), client(host, 1)
    assert takes(first, "2 * GIB") and not takes(first, "2 * MIB")
    assert not takes(second, "GIB + 2 * MIB") and takes(second, "GIB") and not takes(second, "2 * MIB")
    assert used(host) == [2 * GIB, GIB]
    assert f"(quota {name}): the limit is 3 GiB on all GPUs together, 2 GiB is in use" in second.stderr()[0]
    assert "All GPUs: 3 GiB used of 3 GiB" in host.cli("status", name).stdout
    assert takes(client(host, 1, user="bob"), "GIB") == bool(section)
    first.finish()
    assert takes(second, "2 * MIB")


def test_a_killed_process_on_another_gpu_frees_its_part_of_the_total(host):
    configure(host, "[users]\ntotal_memory = 3G\n")
    victim, survivor = host.worker(user="alice"), host.worker("env", "CUDA_VISIBLE_DEVICES=1", user="alice")
    survivor("cuda.start()")
    assert survivor("cuda.memory_info()") == (3 * GIB - CONTEXT_BYTES, 3 * GIB)
    pid = victim("cuda.start(); cuda.alloc(GIB); __import__('os').getpid()")
    assert survivor("cuda.memory_info()[0]") == 2 * GIB - 2 * CONTEXT_BYTES
    assert {gpu["free_bytes"] for gpu in host.json("devices", user="alice")["devices"]} == {
        2 * GIB - 2 * CONTEXT_BYTES}
    host.check(f"kill -KILL {pid}")
    wait_until(lambda: used(host)[0] == 0)
    assert survivor("cuda.code_of(cuda.alloc, 2 * GIB)") == 0


def test_racing_processes_fill_the_total_and_never_pass_it(host):
    configure(host, "[users]\ntotal_memory = 2G\n")
    workers = [client(host, gpu) for gpu in (0, 1, 0, 1)]
    fill = "len(list(iter(lambda: rm.status_of(c.allocate, 2 * MIB), rm.NO_MEMORY)))"
    with ThreadPoolExecutor(len(workers)) as pool:
        assert sum(pool.map(lambda worker: worker(fill), workers)) == 1024
    assert sum(used(host)) == 2 * GIB


def test_the_variable_can_reserve_the_whole_total(host):
    configure(host, "[users]\ntotal_memory = 4G\n")
    job = host.worker(user="alice", env={"GPUQUOTA_RESERVE": "4G"})
    job("c = rm.Client(); c.allocate(GIB)")
    assert job.stderr() == [] and host.json("devices")["devices"][0]["reserved_bytes"] == 4 * GIB


def test_reservations_count_against_the_total_and_keep_their_promise(host):
    configure(host, "[users]\ntotal_memory = 6G\n")
    job = client(host, 0, "env", "CUDA_VISIBLE_DEVICES=0", STAGED_CLI, "run", "--reserve", "4G", "--")
    other = client(host, 1)
    result = host.cli("run", "--reserve", "1=3G", "--", "true", user="alice")
    assert result.returncode == 125 and "used up an enclosing quota" in result.stderr
    result = host.cli("run", "--memory", "4G", "--gpus", "2", "--wait", "--", "true", user="alice")
    assert result.returncode == 125 and "8 GiB on 2 GPUs can never fit" in result.stderr
    assert not takes(other, "2 * GIB + 2 * MIB") and takes(other, "2 * GIB") and takes(job, "4 * GIB")
    other.finish()
    waiter = host.start(*SIMULATED.split(), STAGED_CLI, "run", "--reserve", "1=3G", "--wait", "--", "echo",
                        "started", user="alice")
    wait_until(lambda: host.json("queue")["queue"])
    job.finish()
    assert waiter.communicate()[0] == "started\n"


def test_explain_names_the_total_and_the_holder_on_another_gpu(host):
    configure(host, "[users]\ntotal_memory = 3G\n")
    notebook, job = client(host, 0), client(host, 1, STAGED_CLI, "run", "--name", "train", "--")
    assert takes(notebook, "2 * GIB") and not takes(job, "2 * GIB")
    report = host.json("explain", "train")
    assert (report["cause"], report["failure"]["used_bytes"]) == ("total_full", 2 * GIB)
    assert "total_memory in /etc/gpuquota.conf raised to at least 4G" in report["fix"]
    pid = notebook("__import__('os').getpid()")
    for name in "train", "alice":
        assert re.search(rf"^ +{pid} .* 2 GiB", host.cli("explain", name).stdout, re.M)


@pytest.mark.parametrize("limit", ["1G", "50%"])
def test_explain_names_a_gpu_that_is_not_allowed(host, limit):
    configure(host, "[users]\nallowed_gpus = 1\n")
    result = host.cli("run", "--name", "q", "--memory", limit, "--", TOTAL, user="bob",
                      env={"CUDA_VISIBLE_DEVICES": "0"})
    assert "has allowed_gpus = 1" in result.stderr and "cause: GPU 0 is not among" in result.stderr
    assert host.json("explain", "q")["cause"] == "gpu_not_allowed"


def test_root_changes_a_total_and_nobody_else_does(host):
    configure(host, "[users]\ntotal_memory = 2G\n")
    worker = client(host, 0, "env", "GPUQUOTA_TOTAL_MEMORY=9G")
    assert not takes(worker, "3 * GIB") and "has no effect as a variable" in worker.stderr()[0]
    assert host.cli("set", "alice", "--total-memory", "9G", user="alice").returncode == 1
    assert "memory 3 GiB on all GPUs together" in host.cli("set", "alice", "--total-memory", "3G").stdout
    assert takes(worker, "3 * GIB") and host.total(user="bob") == 2048
    assert "the quota alice now has memory none, total 3 GiB" in host.cli("limits").stderr
    host.write(CONF, "[user alice]\ntotal_memory = none\n", "a")
    assert host.total(user="alice") == CARD and takes(worker, "3 * GIB")


def test_warn_mode_only_records_a_passed_total(host):
    configure(host, "[users]\ntotal_memory = 2G\nmode = warn\n")
    assert takes(client(host, 0), "2 * GIB") and takes(client(host, 1), "GIB")
    assert [gpu["overruns"] for gpu in host.quota("alice")["gpus"]] == [0, 1]


def test_only_the_allowed_gpus_give_memory(host):
    uuid = host.json("devices")["devices"][1]["uuid"]
    configure(host, f"[users]\nallowed_gpus = {uuid[:12]}\n[user bob]\nallowed_gpus = all\n"
                    "[user carol]\nallowed_gpus = none\n")
    assert [[takes(client(host, gpu, user=user), "2 * MIB") for gpu in (0, 1)] for user in USERS] == [
        [False, True], [True, True], [False, False]]
    assert host.quota("alice")["allowed_gpus"] == [uuid[:12]]
    configure(host, "[users]\nallowed_gpus = 1\n")
    assert "GPU 0 is closed to the quota bob: /etc/gpuquota.conf has allowed_gpus = 1" in host.shell(
        TOTAL, "bob").stderr
    for options in [], ["--gpus", "1", "--memory", "1G"], ["--reserve", "1G"]:
        assert host.cli("run", *options, "--", "printenv", "CUDA_VISIBLE_DEVICES", user="bob").stdout == "1\n"
    result = host.cli("run", "--gpus", "2", "--wait", "--", "true", user="bob")
    assert result.returncode == 125 and "GPU 0 is closed" in result.stderr
    assert host.cli("doctor", user="bob").returncode == 0
    configure(host, "[group ml]\nallowed_gpus = 1-2\n")
    assert host.cli("doctor").stdout.count("GPU 2, which the driver does not show") == 1


def test_limits_shows_what_each_user_gets(host):
    configure(host, "memory = 15G\nmax_reserve = 50%\n[users]\nmemory = 2G\npriority = normal\n"
                    "[group ml]\ntotal_memory = 6G\nallowed_gpus = 0 1\n[user alice]\nmemory = 1=5G\n"
                    "[user root]\nmemory = none\n")
    result = host.cli("limits", user="carol")
    rows = table(result)
    assert (result.returncode, result.stderr) == (0, "")
    assert rows["alice"] == {"PER GPU": "2 GiB 1=5 GiB", "TOTAL": "6 GiB", "GPUS": "0-1", "COMPUTE": "-",
                             "MAX RESERVE": "50%", "MAX PRIORITY": "normal",
                             "FROM": "[users], [group ml], [user alice]"}
    assert [rows[user]["TOTAL"] for user in ("bob", "carol", "(any other)")] == ["6 GiB", "-", "-"]
    assert (rows["root"]["PER GPU"], rows["(all together)"]["PER GPU"]) == ("-", "15 GiB")
    [bob] = host.json("limits", "bob")["users"]
    assert (bob["uid"], bob["sections"], bob["limits"]["total_memory_bytes"]) == (
        BOB, ["users", "group ml"], 6 * GIB)
    assert host.total(user="bob") * MIB == bob["limits"]["memory_limits"][0]["bytes"]


def test_limits_checks_a_draft_for_every_member(host):
    configure(host, "")
    host.write("/tmp/draft", '[group ml]\nmemory = 2G\n[group "domain users"]\nreserve = 3G\n')
    result = host.cli("limits", "--file", "/tmp/draft")
    assert result.returncode == 2 and "for bob: the reservation of 3 GiB is more than" in result.stderr
    assert (table(result)["bob"]["PER GPU"], table(result)["alice"]["PER GPU"]) == ("?", "2 GiB")
    assert host.cli("limits", ALICE, "--file", "/tmp/draft").returncode == 0
    for words in ["--file", "/tmp/missing"], ["alcie"]:
        result = host.cli("limits", *words)
        assert result.returncode == 2 and words[-1] in result.stderr and not result.stdout


def test_an_idle_time_alone_gives_users_a_quota(host):
    configure(host, "[users]\nidle_suspend = 1h\n[group ml]\nidle-suspend = 0.1s\n"
                    "[user bob]\nidle_suspend = none\n")
    assert {user: row["IDLE SUSPEND"] for user, row in table(host.cli("limits")).items()
            if user in USERS} == {"alice": "0.1s", "bob": "-", "carol": "1h"}
    job = host.worker(user="alice", env={"GPUQUOTA_IDLE_SUSPEND": "none"})
    job("cuda.start(); block = cuda.alloc(GIB); cuda.write(block, b'state')")
    wait_until(lambda: host.quota("alice")["state"] == "suspended")
    assert "only root" in host.cli("set", "alice", "--idle-suspend", "none", user="alice").stderr
    assert job("cuda.read(block, 5)") == b"state"
