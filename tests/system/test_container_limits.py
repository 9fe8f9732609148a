"""A container's limit is the one that it was started with, however a later process differs."""

import json
import os
import random
import subprocess
from pathlib import Path

import pytest
from harness import CONTEXT_BYTES, MIB
from harness.hami_cache import Cache
from harness.host import SIMULATED, TOTAL, USERS
from harness.process import TIMEOUT, output, run, wait_until

CARD = 16128
LIMIT, CACHE = "CUDA_DEVICE_MEMORY_LIMIT_0", "CUDA_DEVICE_MEMORY_SHARED_CACHE"
CACHE_PATH, ON_THE_NODE = "/tmp/vgpu/5d1c.cache", "/run/containers/0f3a_main"
KAI = {"CONTAINER_VGPU_MOUNT": "/run/kai", "POD_UID": "9c", "CONTAINER_NAME": "app",
       "CUDA_DEVICE_MEMORY_LIMIT": "2048m"}


def variables(mib, **others):
    return {LIMIT: f"{mib}m", CACHE: CACHE_PATH, "CUDA_DEVICE_SM_LIMIT": "0", **others}


def child_of(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children")
    wait_until(children.read_text)
    return int(children.read_text())


class Container:
    """A PID namespace on the host, whose first process has the scheduler's variables."""

    def __init__(self, host, env, command="cat"):
        self.host = host
        self.process = host.start("unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c",
                                  f"echo ready; {command}", env=env, stdin=subprocess.PIPE)
        assert self.process.stdout.readline() == "ready\n"
        self.init = child_of(child_of(self.process.pid))

    def command(self, user):
        ids = [f"--setuid={USERS[user]}", f"--setgid={USERS[user]}"] if user else []
        return ["nsenter", f"--target={self.init}", "--mount", "--pid", "--net", *ids]

    def total(self, env, user=None):
        """What a process that the runtime starts with these variables sees, and what it prints."""
        result = run(*self.command(user), TOTAL, env={**self.host.environment, **env})
        return int(output(result)), result.stderr

    def stop(self):
        os.kill(self.init, 9)
        self.process.communicate(timeout=TIMEOUT)


@pytest.fixture
def node(host):
    host.check(f"mkdir -p /tmp/vgpu {ON_THE_NODE} && chmod 777 {ON_THE_NODE} && "
               f"mount --bind {ON_THE_NODE} /tmp/vgpu && cp /stage/libgpuquota.so /stage/libvgpu.so")
    host.preload("/stage/libvgpu.so")
    return host


def total_and_warnings(host, env, user=None, before=""):
    result = host.shell(f"{before} {TOTAL}", user, env)
    return int(output(result)), result.stderr


def gpu_uuid(host, minor):
    return json.loads(host.check("/stage/gpuquota-sim --dir /stage/machine --state"))["gpus"][minor]["uuid"]


def differ(rng, env, limit):
    """Changes the variables as a shell might. Returns the limit that they then ask for."""
    for name in LIMIT, CACHE, "CUDA_DEVICE_SM_LIMIT", "NVIDIA_VISIBLE_DEVICES":
        if rng.random() < 0.25:
            env.pop(name, None)
    if rng.random() < 0.2:
        env[CACHE] = f"/tmp/other-{rng.randrange(2)}.cache"
    if rng.random() < 0.2:
        env.update(rng.choice([{"GPUQUOTA_HEADROOM": "4G"}, {"GPUQUOTA_MODE": "warn"}]))
    if rng.random() < 0.3:
        del env["GPUSIM_VISIBLE"]  # it sees both cards, and its own is GPU 1
    if rng.random() < 0.4:
        limit = rng.choice([0, limit - 512, limit + 4096])
        env[LIMIT] = f"{limit}m"
    return limit


@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_later_processes_lifts_or_multiplies_the_limit(node, seed):
    rng, uuid = random.Random(seed), gpu_uuid(node, 1)
    for _ in range(3):
        limit = rng.randrange(2048, 6144, 512)
        start = variables(limit, GPUSIM_VISIBLE="1", NVIDIA_VISIBLE_DEVICES=uuid, CUDA_VISIBLE_DEVICES=uuid)
        container, holder = Container(node, start), None
        for _ in range(7):
            env, user = dict(start), rng.choice([None, "alice", "bob"])
            asked = differ(rng, env, limit)
            total, warnings = container.total(env, user)
            if 0 < asked < limit and "GPUSIM_VISIBLE" in env and "GPUQUOTA_HEADROOM" not in env:
                assert (total, warnings) == (asked, ""), env
            else:
                assert total == limit or 0 < asked < limit and asked <= total < limit, env
            if asked > limit or asked == 0:
                assert f"the container's quota holds (memory 0={limit / 1024:g} GiB" in warnings, env
            if env == start:
                assert warnings == ""
            if not holder and rng.random() < 0.3:
                hold = "from harness import cuda; cuda.start(); print(flush=True); input()"
                holder = subprocess.Popen(
                    [*container.command(user), *SIMULATED.split(), "/usr/bin/python3", "-c", hold],
                    env={**node.environment, **env, "PYTHONPATH": "/stage"}, stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE)
                assert holder.stdout.readline() == b"\n"
                [gpu] = [gpu for gpu in node.quota(CACHE_PATH)["gpus"] if gpu["uuid"] == uuid]
                assert (gpu["limit_bytes"], gpu["used_bytes"]) == (limit * MIB, CONTEXT_BYTES), env
        if holder:
            holder.communicate(b"\n", TIMEOUT)
        container.stop()
    assert os.listdir(node.path(ON_THE_NODE)) == ["5d1c.cache"]


@pytest.mark.parametrize("seed", range(3))
def test_where_the_start_is_unknown_a_limit_rises_only_with_a_line(node, seed):
    rng, uuid = random.Random(seed), gpu_uuid(node, 1)
    start = variables(3072, GPUSIM_VISIBLE="1", CUDA_VISIBLE_DEVICES=uuid)
    last, _ = total_and_warnings(node, start)
    assert last == 3072
    for _ in range(15):
        env = dict(start)
        differ(rng, env, 3072)
        if env.get(CACHE) != CACHE_PATH:  # another cache file is another container's
            env.pop(CACHE, None)
        result = node.run(TOTAL, user=rng.choice([None, "alice"]), env=env)
        total = int(output(result))
        assert total <= last or "takes this process's limits" in result.stderr, env
        last = total


def test_with_sshd_as_pid_1_the_first_gpu_program_may_come_through_sudo(node):
    node.allow_sudo("alice")
    login = node.start_sshd("alice").replace("2222", "2223")
    node.check("sed -i s/2222/2223/ /stage/sshd.conf /stage/known_hosts && rm /run/sshd.pid")
    sshd = "exec /usr/sbin/sshd -D -f /stage/sshd.conf"
    container = Container(node, variables(2048, SECRET="hunter2"), sshd)
    wait_until(node.path("/run/sshd.pid").exists)
    assert os.listdir(node.path(ON_THE_NODE)) == []
    assert node.total(f"{login} sudo") == 2048
    assert node.total(f"{login} sudo -u bob") == 2048
    [record] = node.path("/tmp").glob(".gpuquota-start-*")
    assert b"2048m" in record.read_bytes() and b"hunter2" not in record.read_bytes()
    container.stop()


def test_a_process_that_cannot_learn_its_limit_says_so(node):
    total, warnings = total_and_warnings(node, {}, "alice")
    assert total == CARD and "this process has no limit" in warnings


def test_a_child_with_other_variables_stays_in_its_parents_quota(node):
    for change in f"{LIMIT}=8g", f"{CACHE}=/tmp/other.cache", f"{LIMIT}=0":
        result = node.shell(f"{change} {TOTAL}; true", env=variables(2048))
        assert result.stdout == "2048\n" and "the container's quota holds" in result.stderr
    assert not node.path("/tmp/other.cache").exists()


def test_unsetting_the_memory_variable_leaves_the_stored_limit(node):
    assert node.total(env=variables(3000)) == 3000
    env = variables(3000)
    del env[LIMIT]
    assert total_and_warnings(node, env) == (3000, "")
    del env[CACHE]
    assert total_and_warnings(node, env) == (3000, "")


@pytest.mark.parametrize("earlier", [{LIMIT: "2g"}, {"CUDA_DEVICE_MEMORY_LIMIT_1": "1g"}])
def test_a_cache_from_another_numbering_limits_the_card(node, earlier):
    node.total(env={CACHE: CACHE_PATH, "CUDA_VISIBLE_DEVICES": "1", **earlier})
    assert node.total(env=variables(2048, GPUSIM_VISIBLE="1")) == 2048
    assert Cache(node.path(CACHE_PATH)).uuids()[0] == gpu_uuid(node, 1)


def test_a_restart_forgets_the_numbering(node):
    limits = {"CUDA_DEVICE_MEMORY_LIMIT_1": "1g", **variables(4096)}
    for visible, expected in ({"CUDA_VISIBLE_DEVICES": "1"}, 1024), ({"GPUSIM_VISIBLE": "1"}, 4096):
        container = Container(node, limits)
        assert container.total({**limits, **visible}) == (expected, "")
        container.stop()


def test_a_gpu_that_the_variables_leave_out_is_named(node):
    total, warnings = total_and_warnings(node, variables(2048, CUDA_VISIBLE_DEVICES="1"))
    assert total == CARD and "but none for GPU 1" in warnings


def test_a_kai_pod_that_may_not_make_its_directory_keeps_one_limit(node):
    node.check("mkdir -p -m 755 /run/kai/containers")
    first = node.worker(user="alice", env=KAI)
    first("cuda.start(); cuda.alloc(GIB)")
    assert any("may not write to /run/kai/containers" in line for line in first.stderr())
    assert node.worker(env=KAI)("cuda.code_of(cuda.start)") != 0  # 1 GiB and two contexts exceed 2 GiB
    assert os.listdir(node.path("/run/kai/containers")) == []


def test_other_users_join_a_cache_that_root_made_in_its_own_folder(node):
    node.check("mkdir -m 755 /run/own")
    env = variables(2048, **{CACHE: "/run/own/a.cache"})
    assert [total_and_warnings(node, env, user) for user in (None, "alice")] == [(2048, "")] * 2


def test_four_runs_nest_inside_the_schedulers_quota(node):
    node.write("/etc/gpuquota.conf", "memory = 12G\n[users]\nmemory = 10G\n")
    nest = "/stage/gpuquota run --memory 75% -- "
    assert node.total(f"{SIMULATED} {nest * 4}", env=variables(8192)) == 2592
    result = node.shell(f"{SIMULATED} {nest * 5} true", env=variables(8192))
    assert result.returncode == 125 and "nested 4 deep" in result.stderr


@pytest.mark.parametrize("where", ["/etc/gpuquota.conf", "the library's defaults"])
def test_an_operator_can_lock_settings_against_a_pod(node, where):
    if where.startswith("/"):
        node.write(where, "headroom = 512M\nlock = headroom, mode on-error\n")
    else:
        node.check("/stage/gpuquota bake /stage/libvgpu.so headroom=512M lock=all")
        node.write("/etc/gpuquota.conf", "mode = warn\nheadroom = 10G\n")  # in the pod's own image
    env = variables(2048, GPUQUOTA_HEADROOM="10G", GPUQUOTA_MODE="warn", GPUQUOTA_ON_ERROR="allow")
    worker = node.worker(env=env)
    assert worker("cuda.start(); cuda.memory_info()[1] >> 20, cuda.code_of(cuda.alloc, 3 * GIB)") == (2560, 2)
    said = "\n".join(worker.stderr())
    assert said.count(f"GPUQUOTA_HEADROOM is locked by {where}, and stays 512 MiB") == 1
    assert said.count(f"GPUQUOTA_MODE is locked by {where}, and stays enforce") == 1
    assert node.shell(TOTAL, env={**env, CACHE: "/missing/a.cache"}).returncode != 0


def test_the_limit_is_found_behind_many_other_variables(node):
    """Kubernetes gives a pod variables for every service in its namespace."""
    services = {f"SERVICE_{number}_PORT": "x" * 100 for number in range(4000)}
    container = Container(node, {**services, **variables(2048)})
    assert container.total({}, user="alice") == (2048, "")
    container.stop()


def test_the_override_file_may_begin_with_a_byte_order_mark(node):
    node.write("/overrideEnv", f"\ufeff{LIMIT}=3g\r\n")
    assert node.total(env=variables(2048)) == 3072


@pytest.mark.parametrize("depth", ["", "busybox time -o /dev/null"])
def test_below_static_programs_a_user_without_the_variables_gets_the_limit(node, depth):
    """Only root can read PID 1's variables, and here its one dynamic program has none of its own."""
    node.check("umount /tmp/vgpu && chmod 777 /tmp/vgpu && ldd /usr/bin/busybox 2>&1 | grep 'not a dynamic'")
    script = f"{depth} busybox env -i /usr/bin/setpriv --reuid=alice {TOTAL}; true"
    # unshare loads the library too, but on the host, whose PID 1 has no limit.
    result = node.run("unshare", "--pid", "--fork", "--mount-proc", "busybox", "sh", "-c", script,
                      env=variables(2048))
    assert (result.stdout, result.stderr) == ("2048\n", "")


def test_with_a_read_only_tmp_the_start_is_recorded_in_dev_shm(node):
    node.check("mount -t tmpfs -o ro none /tmp && mkdir -m 777 /run/own")
    container = Container(node, variables(2048, **{CACHE: "/run/own/a.cache"}))
    assert container.total({}, user="alice") == (2048, "")
    assert len(list(node.path("/dev/shm").glob(".gpuquota-start-*"))) == 1
    container.stop()


def test_containers_that_share_tmp_keep_their_own_limits(node):
    containers = {mib: Container(node, variables(mib, **{CACHE: f"/tmp/{mib}.cache"}))
                  for mib in (2048, 3072)}
    for mib, container in containers.items():
        assert container.total({}, user="alice") == (mib, "")
        container.stop()
