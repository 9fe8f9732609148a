"""/etc/gpuquota.conf and /etc/ld.so.preload on a host of several users, in the test's own namespaces."""

import os
import sys

import pytest
from harness import CARD_MIB
from harness.host import SIMULATED, TOTAL, USERS

CONF = "/etc/gpuquota.conf"
PER_USER = "[users]\nmemory = 2G\n[user bob, 61003]\nmemory = 3G\n[user root]\nmemory = none\n"
CARD = 16128
ALICES_LEDGER = f"/dev/shm/gpuquota-user-{USERS['alice']}.ledger"
OUT_OF_MEMORY = 2


def configure(host, text):
    host.write(CONF, text)
    host.preload()


def refuses(worker, size):
    return worker(f"cuda.start(); cuda.code_of(cuda.alloc, {size})") == OUT_OF_MEMORY


def test_each_user_has_a_private_quota_with_exceptions(host):
    configure(host, PER_USER)
    assert [host.total(user=user) for user in ("alice", "bob", "carol", None)] == [2048, 3072, 3072, CARD_MIB]
    assert not refuses(host.worker(user="alice"), "512 * MIB")
    assert refuses(host.worker(user="alice"), "512 * MIB")
    assert not refuses(host.worker(user="bob"), "2 * GIB")
    status = host.path(ALICES_LEDGER).stat()
    assert (status.st_uid, status.st_mode & 0o777) == (USERS["alice"], 0o600)


def test_users_quotas_lie_inside_the_machines(host):
    configure(host, "memory = 3G\n" + PER_USER)
    assert not refuses(host.worker(user="alice"), "GIB")
    assert refuses(host.worker(user="bob"), "GIB")


def test_an_edit_of_the_file_reaches_the_next_process(host):
    configure(host, PER_USER)
    running = host.worker(user="alice")
    assert refuses(running, "3 * GIB")
    host.write(CONF, "[user alice]\nmemory = 5G\n", "a")
    assert host.total(user="alice") == 5120
    assert not refuses(running, "3 * GIB")


def test_a_users_variables_never_lift_it(host):
    configure(host, PER_USER)
    for variables in ("GPUQUOTA_MEMORY=12G GPUQUOTA_HEADROOM=8G GPUQUOTA_MODE=warn",
                      f"GPUQUOTA_LEDGER={ALICES_LEDGER} GPUQUOTA_MEMORY=0=12G GPUQUOTA_MODE=warn",
                      "GPUQUOTA_DIR=/home/alice GPUQUOTA_MEMORY=12G GPUQUOTA_ON_ERROR=allow",
                      f"CUDA_DEVICE_MEMORY_SHARED_CACHE={ALICES_LEDGER[:-7]} "
                      "CUDA_DEVICE_MEMORY_LIMIT=12g",
                      "/stage/gpuquota run --memory 12G --"):
        worker = host.worker("env", *variables.split(), user="alice")
        assert refuses(worker, "2 * GIB"), variables
        worker.finish()
    broken = "GPUQUOTA_LEDGER=/missing/x GPUQUOTA_ON_ERROR=allow"
    assert "cannot create the ledger" in host.shell(f"{broken} {TOTAL}", "alice").stderr
    assert host.shell(f"{broken} {TOTAL}", "alice").returncode != 0
    host.write(CONF, "on_error = allow\n" + PER_USER)
    assert host.total(broken, "alice") == 2048


def test_a_ledger_that_another_user_made_first_means_refusal(host):
    configure(host, PER_USER)
    assert host.total(f"GPUQUOTA_LEDGER={ALICES_LEDGER}", "bob") == 3072
    result = host.shell(TOTAL, "alice")
    assert result.returncode != 0 and f"belongs to user {USERS['bob']}; ask root" in result.stderr


@pytest.mark.parametrize("text", ["memory = 2G\n", "[users]\nmemory = 2G\n"])
def test_the_limit_survives_logins(host, text):
    configure(host, text)
    assert host.total("umask 077;", "bob") == 2048
    assert host.total("env -i", "carol") == 2048
    assert host.total(host.start_sshd("alice")) == 2048
    host.allow_sudo("bob")
    assert (host.total("sudo", "bob"), host.total("sudo -u alice", "bob")) == (2048, 2048)


def test_an_unconfigured_process_may_arrive_first(host):
    configure(host, "ledger = /dev/shm/all.ledger\n")
    early = host.worker("sh", "-c", 'umask 077; exec "$@"', "sh", user="bob")
    early("cuda.start()")
    host.write(CONF, "memory = 2G\n", "a")
    assert host.total(user="alice") == 2048
    assert refuses(early, "2 * GIB")


def test_a_setuid_program_takes_no_path_from_the_environment(host):
    host.allow_sudo("alice")
    configure(host, "memory = 2G\n")
    host.check(f"cp {os.path.realpath(sys.executable)} /stage/python && chmod 4755 /stage/python && "
               "ldconfig -X /stage/sim && mkdir -m 700 /root/secret")
    program = ("import os, sys; sys.path.append('/stage'); from harness import cuda; cuda.start(); "
               "print(os.geteuid(), cuda.memory_info()[1] >> 20)")
    variables = {"GPUQUOTA_LEDGER": "/root/secret/a", "GPUQUOTA_DIR": "/root/secret", "GPUQUOTA_MEMORY": "1G",
                 "CUDA_DEVICE_MEMORY_SHARED_CACHE": "/root/secret/b.cache"}
    assert host.check(f'{SIMULATED} /stage/python -c "{program}"', "alice", variables) == "0 2048"
    assert os.listdir(host.path("/root/secret")) == []


@pytest.mark.parametrize("text", [
    "\ufeff[Users]\r\nexport GPUQUOTA_MEMORY = \"2 GiB\"  # each\r\n",
    "[ users ] ; all\nMemory=8G\n[USER 'alice' bob]\nmemory\u00a0=\u00a0\u201c2G\u201d",
    "headroom=1G\n[user alice]\ncompute=none\ncompute-policy=burst\n[users]\nmemory=1G\ncompute=50\n"])
def test_the_file_is_read_as_people_save_it(host, text):
    configure(host, text)
    assert host.total(user="alice") == 2048


def test_a_bad_line_that_concerns_the_user_is_named(host):
    for text, message in (("[users]\nmemory=2G\n[user alice]\nmemory=2\n", "line 4: GPUQUOTA_MEMORY"),
                          ("[alice]\nmemory=2G\n", "line 1: [alice] is not a section"),
                          ("[user]\nmemory=2G\n", "line 1: [user] is not a section"),
                          ("\n[users\n", "line 2: \"[users\" lacks its ]"),
                          ("[users]\nledger=/tmp/x\n", "line 2: GPUQUOTA_LEDGER cannot be set for a user")):
        configure(host, text)
        result = host.shell(TOTAL, "alice")
        assert result.returncode != 0 and message in result.stderr


@pytest.mark.parametrize("become", [
    "setpriv --reuid=alice --regid=61001 --clear-groups", "chroot --userspec=61001:61001 /",
    f"{sys.executable} -c 'import subprocess, sys; subprocess.run(sys.argv[1:], user=\"alice\", env={{}})'"])
def test_a_command_that_drops_root_keeps_its_quota_and_others_stay_out(host, become):
    run = f"{SIMULATED} /stage/gpuquota run --name outer --memory 4G -- /stage/gpuquota run --memory 50% --"
    assert host.total(f"{run} {become}") == 2048
    look = "head -c 8 /dev/shm/gpuquota-0/outer.ledger"
    assert host.check(look, "alice") == "gpuquota"
    assert "Permission denied" in host.shell(look, "bob").stderr


def test_a_misspelt_setting_is_refused_with_a_question(host):
    configure(host, "memroy = 2G\n")
    assert "did you mean GPUQUOTA_MEMORY? GPU memory is refused" in host.shell(TOTAL, "alice").stderr


def test_one_users_mistake_refuses_only_that_user(host):
    configure(host, "[users]\nmemory = 2G\n[user bob]\nmemroy = 3G\n")
    assert host.total(user="alice") == 2048
    assert "line 4: GPUQUOTA_MEMROY is not a setting" in host.shell(TOTAL, "bob").stderr


@pytest.mark.parametrize("every_user", ["2G", "0=2G,1=1G"])
def test_a_limit_for_one_gpu_keeps_the_others(host, every_user):
    configure(host, f"[users]\nmemory = {every_user}\n[user 0]\nmemory = 1=8G\n")
    assert (host.total(), host.total("CUDA_VISIBLE_DEVICES=1")) == (2048, 8192)


@pytest.mark.parametrize("machine_limit", ["", "memory = 12G\n"])
def test_roots_change_of_a_users_quota_lasts_until_the_file_changes(host, machine_limit):
    configure(host, machine_limit + PER_USER)
    assert host.total(user="alice") == 2048
    assert host.cli("set", ALICES_LEDGER, "--memory", "1536M").returncode == 0
    host.worker(user="alice")("cuda.start()")
    assert host.total(user="alice") == 1536
    for prefix in "", f"GPUQUOTA_LEDGER={ALICES_LEDGER} GPUQUOTA_MEMORY=8G":
        result = host.shell(f"{prefix} /stage/gpuquota set {ALICES_LEDGER} --memory 8G", "alice")
        assert result.returncode == 1 and "only root" in result.stderr
        assert host.total(prefix, "alice") == 1536
    host.write(CONF, "[user alice]\nmemory = 5G\n", "a")
    assert host.total(user="alice") == 5120


@pytest.mark.parametrize("section", ["[users]\n", ""])
def test_an_edit_to_none_frees_the_running_processes(host, section):
    configure(host, section + "memory = 2G\n")
    running = host.worker(user="alice")
    assert refuses(running, "3 * GIB")
    host.write(CONF, "")  # as in a container that shares /dev/shm, but not the file
    assert host.total(user="alice") == CARD and refuses(running, "3 * GIB")
    host.write(CONF, section + "memory = none\n")
    assert host.total(user="alice") == CARD and not refuses(running, "3 * GIB")
    host.write(CONF, section + "memory = 6G\n")
    assert host.total(user="alice") == 6144 and refuses(running, "3 * GIB")


def test_every_user_can_join_a_machine_ledger_in_roots_folder(host):
    configure(host, "memory = 2G\nledger = /run/all.ledger\n")
    assert (host.total(), host.total(user="alice")) == (2048, 2048)


def test_a_locked_flag_is_overruled_in_run_and_refused_in_set(host):
    configure(host, "lock = compute_policy\n")
    job = host.worker("/stage/gpuquota", "run", "--name", "q", "--compute", "50", "--compute-policy", "burst",
                      "--", user="alice")
    job("cuda.start()")
    assert ["is locked" in line for line in job.stderr()] == [True]
    result = host.cli("set", "q", "--compute-policy", "burst", user="alice")
    assert result.returncode == 1 and "is locked" in result.stderr
    assert host.quota("q", "alice")["compute_policy"] == "cap"
