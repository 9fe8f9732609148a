"""gpuquota cdi, and its spec under real podman and runc, with an image that has only libc and busybox."""

import json
import os
import re
import shutil

import pytest
from harness import CARD_MIB, CONTEXT_MIB, GIB, MIB
from harness.deploy import copy_libraries, filled
from harness.host import PrivateHost
from harness.needs import require_success
from harness.paths import BUILD_DIR, CLI, FILL
from harness.process import output, run, wait_until

pytestmark = pytest.mark.xdist_group("podman")

KIND = "gpuquota.local/limit"
QUOTAS = "/run/gpuquota/containers"
MACHINE = "/stage/machine"
SIMULATOR_VARIABLES = ["GPUSIM_DIR=/machine", "LD_LIBRARY_PATH=/sim"]
# Stands in for NVIDIA's own spec.
GPU_SPEC = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": [{"name": "0", "containerEdits": {
    "env": SIMULATOR_VARIABLES,
    "mounts": [{"hostPath": MACHINE, "containerPath": "/machine", "options": ["bind"]},
               {"hostPath": str(BUILD_DIR / "sim"), "containerPath": "/sim", "options": ["bind", "ro"]}]}}]}
PODMAN = ["podman", "--root", "/run/store", "--runroot", "/run/state", "--tmpdir", "/run/scratch",
          "--runtime", "runc", "--cgroup-manager", "cgroupfs", "--events-backend", "none"]
# Podman's default limits can exceed the hard ones.
RUN_FLAGS = ["--network=none", "--ulimit", "nofile=1024:1024", "--ulimit", "nproc=4096:4096"]


class Host(PrivateHost):
    images = 0

    def image(self):
        """A new root folder. Its /etc/ld.so.preload names the simulator, so that must be kept too."""
        self.images += 1
        name = f"/run/image {self.images} & co"
        root = self.path(name)
        for folder in "bin", "etc":
            (root / folder).mkdir(parents=True)
        shutil.copy(FILL, root / "bin")
        shutil.copy(shutil.which("busybox"), root / "bin")
        for applet in "sh", "env", "true", "find", "touch":
            (root / "bin" / applet).symlink_to("busybox")
        for program in FILL, CLI, BUILD_DIR / "libgpuquota.so":
            copy_libraries(program, root)
        (root / "etc/ld.so.preload").write_text("/sim/libgpusim.so\n")
        return name

    def command(self, presets, command, flags=(), image=None):
        devices = [f"--device={KIND}={preset}" for preset in presets.split()]
        return [*PODMAN, "run", *RUN_FLAGS, *flags, "--device=nvidia.com/gpu=0", *devices,
                "--rootfs", image or self.image(), *command]

    def contain(self, presets, *command, flags=(), image=None):
        return self.run(*self.command(presets, command, ["--rm", *flags], image))

    def id_of(self, name):
        return output(self.run(*PODMAN, "inspect", "--format", "{{.Id}}", name)).strip()

    def hook(self, identifier, *flags):
        return self.run(CLI, "cdi", *flags, input=json.dumps({"id": identifier, "bundle": "/run"}))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Host(tmp_path_factory.mktemp("host"), sanitized=True) as host:
        require_success(host.run(*PODMAN, "run", "--rm", *RUN_FLAGS, "--rootfs", host.image(), "true"),
                        "containers cannot start here")
        output(host.run(CLI, "cdi", "--memory", "1.5G", "--output", "/etc/cdi/gpuquota.json"))
        host.path("/etc/cdi/nvidia.json").write_text(json.dumps(GPU_SPEC))
        yield host
        host.run(*PODMAN, "rm", "--all", "--force", "--time", "0")


def test_extra_presets_are_named_by_their_value():
    flags = "--memory 5G --memory 1.5GiB --memory 12.5% --memory 4096M --compute 15".split()
    names = [device["name"] for device in json.loads(output(run(CLI, "cdi", *flags)))["devices"]]
    assert names[-4:] == ["5g", "1536m", "mem12.50", "sm15"]
    assert names.count("4g") == names.count("sm30") == 1


@pytest.mark.parametrize("flags, cause", [
    (["--memory", "4"], "no unit"),
    (["--memory", "0=4G"], "leave out GPU="),
    (["--compute", "0"], "from 1 to 100"),
    (["4g"], "one word too many"),
    (["--output", "gpuquota.yaml"], "ends in .json"),
    (["--output", "no/such/folder.json"], "No such file"),
    ([f"--memory={size}M" for size in range(1, 300)], "at most 256"),
])
def test_bad_arguments_are_refused(flags, cause, tmp_path):
    result = run(CLI, "cdi", *flags, cwd=tmp_path)
    assert result.returncode in (1, 2) and cause in result.stderr
    assert not result.stdout and not list(tmp_path.iterdir())


@pytest.mark.parametrize("state, cause", [
    ("", "for the runtime to call"),
    ('{"id": "a", "bundle": "/run', "for the runtime to call"),
    ('{"annotations": {"id": "a", "bundle": "/run"}}', "for the runtime to call"),
    ('{"id": "a" "bundle": "/run"}', "not valid JSON"),
    ('{"id": "a", "bundle": "/run"} {}', "not valid JSON"),
    pytest.param('{"x": ' + "[" * 100_000, "not valid JSON", id="deep"),
    (r'{"id": "a\u0000b", "bundle": "/run"}', "no container's id"),
    (r'{"hard": 18446744073709551615, "id": "a", "bundle": "/\u00e9"}', "cannot read /é/config.json"),
    ('{"id": "a/b", "bundle": "/run"}', "cannot name a folder"),
    ('{"id": "..", "bundle": "/run"}', "cannot name a folder"),
    (r'{"x": ["\"}", {}], "id": "a", "bundle": "\/no\u0026ne"}', "cannot read /no&ne/config.json"),
])
def test_a_hook_refuses_a_bad_state(state, cause):
    result = run(CLI, "cdi", "--on-create", "GPUQUOTA_MEMORY=1G", input=state)
    assert result.returncode == 1 and cause in result.stderr


@pytest.mark.parametrize("flags", [[], ["--user", "1000"], ["--read-only"], ["--pid", "host"],
                                   ["--read-only", "--user", "1000", "--cap-drop", "all"]], ids=" ".join)
def test_an_image_is_limited(host, flags):
    result = host.contain("4g", "fill-gpu", flags=flags)
    assert output(result) == filled(4096)
    assert result.stderr.startswith("gpuquota: out of memory") and result.stderr.count("\n") == 1


def test_a_container_with_users_of_its_own(host):
    image, flags = host.image(), ["--uidmap", "0:100000:65536"]
    output(host.run("chown", "-hR", "100000:100000", image))
    require_success(host.run(*PODMAN, "run", "--rm", *RUN_FLAGS, *flags, "--rootfs", image, "true"),
                    "containers with a user namespace cannot start here")
    assert output(host.contain("2g sm30", "fill-gpu", flags=flags, image=image)) == filled(2048)


@pytest.mark.parametrize("presets, limit", [("1536m", 1536), ("mem25", CARD_MIB // 4)])
def test_other_presets(host, presets, limit):
    assert output(host.contain(presets, "fill-gpu")) == filled(limit)


def test_warn_refuses_nothing(host):
    assert output(host.contain("1g warn", "fill-gpu", "2048")).endswith("taken 2048\n")


def test_the_limit_needs_no_variable_and_no_variable_lifts_it(host):
    bare = " ".join(["env", "-i", *SIMULATOR_VARIABLES])
    script = f"{bare} /bin/fill-gpu; GPUQUOTA_MEMORY=8G fill-gpu"
    assert output(host.contain("2g", "sh", "-c", script)) == 2 * filled(2048)


def test_the_command_works_inside(host):
    script = "/.gpuquota/bin/gpuquota run --memory 50% -- fill-gpu"
    assert output(host.contain("4g", "sh", "-c", script, flags=["--read-only"])) == filled(2048)


def test_two_containers_are_apart_and_the_host_sees_both(host):
    image = host.image()
    holders = {name: host.start(*host.command(presets, ["fill-gpu", "512", "/dev/shm/done"],
                                              ["--name", name], image))
               for name, presets in [("small", "2g sm30 burst"), ("large", "sm50 4g")]}
    assert holders["small"].stdout.readline() == "total 2048 taken 512\n"
    assert holders["large"].stdout.readline() == "total 4096 taken 512\n"
    held = CONTEXT_MIB + 512
    top, metrics = output(host.cli("top", "--once")), output(host.cli("metrics"))
    for name, limit, share, policy in ("small", 2, 30, "burst"), ("large", 4, 50, "cap"):
        identifier = host.id_of(name)
        assert f"container {identifier[:12]}" in top
        assert re.search(rf'^gpuquota_memory_used_bytes.*"{identifier[:12]}.* {held * MIB}$', metrics, re.M)
        folder = f"{QUOTAS}/{identifier}"
        quota = host.quota(f"{folder}/container.ledger")
        assert (quota["compute_percent"], quota["compute_policy"]) == (share, policy)
        (gpu,) = (gpu for gpu in quota["gpus"] if gpu["used_bytes"])
        assert (gpu["limit_bytes"], gpu["used_bytes"]) == (limit * GIB, held * MIB)
        assert host.path(folder).stat().st_mode & 0o77 == 0

        inside = [*PODMAN, "exec", "--user", "1000", *(f"--env={each}" for each in SIMULATOR_VARIABLES), name]
        assert output(host.run(*inside, "fill-gpu")) == filled(limit * 1024, held)
        search = "find / -path /proc -prune -o -path /sys -prune -o -name *.ledger -print".split()
        assert output(host.run(*PODMAN, "exec", name, *search)) == "/.gpuquota/container.ledger\n"

    assert "2 GiB" in output(host.run(*PODMAN, "exec", "small", "/.gpuquota/bin/gpuquota", "explain"))
    output(host.cli("set", f"{folder}/container.ledger", "--memory", "3G"))
    assert output(host.run(*inside, "fill-gpu")) == filled(3072, held)
    for name, holder in holders.items():
        host.run(*PODMAN, "exec", name, "touch", "/dev/shm/done")
        assert holder.wait() == 0


def test_the_settings_are_read_only(host):
    script = "echo >/etc/gpuquota.conf; echo >/etc/ld.so.preload; fill-gpu"
    result = host.contain("1g", "sh", "-c", script)
    assert output(result) == filled(1024) and result.stderr.count("Read-only file system") == 2


def test_a_restart_keeps_the_limit_and_the_history(host):
    assert output(host.run(*host.command("2g sm30", ["fill-gpu"], ["--name", "again"]))) == filled(2048)
    folder = f"{QUOTAS}/{host.id_of('again')}"
    wait_until(host.path(f"{folder}/ended").exists, "the end to be noted")
    refusals = host.quota(f"{folder}/container.ledger")["gpus"][0]["refusals"]
    assert output(host.run(*PODMAN, "start", "--attach", "again")) == filled(2048)
    assert host.quota(f"{folder}/container.ledger")["gpus"][0]["refusals"] == 2 * refusals > 0


def test_a_container_that_used_no_gpu_leaves_nothing(host):
    output(host.run(*host.command("measure", ["true"], ["--name", "idle"])))
    folder = host.path(f"{QUOTAS}/{host.id_of('idle')}")
    wait_until(lambda: not folder.exists(), "the folder to go")


def test_ended_quotas_go_after_a_day_or_sixteen_others(host):
    quotas = host.path(QUOTAS)
    shutil.rmtree(quotas, ignore_errors=True)
    (quotas / "live").mkdir(parents=True)
    os.utime(quotas / "live", (0, 0))
    now = quotas.stat().st_mtime

    def end(name, hours_ago):
        (quotas / name).mkdir()
        (quotas / name / "ended").touch()
        os.utime(quotas / name / "ended", (now, now - hours_ago * 3600))

    end("old", 25)
    end("recent", 23)
    output(host.hook("other", "--on-stop"))
    assert set(os.listdir(quotas)) == {"live", "recent"}
    for hours in range(16):
        end(f"newer{hours}", hours)
    output(host.hook("other", "--on-stop"))
    assert set(os.listdir(quotas)) == {"live", *(f"newer{hours}" for hours in range(16))}


def test_presets_that_clash_stop_the_container(host):
    result = host.contain("2g 4g", "fill-gpu")
    assert result.returncode and not result.stdout and "do not go together" in result.stderr


def test_a_link_in_the_image_is_not_followed(host):
    image = host.image()
    host.path(f"{image}/etc/gpuquota.conf").symlink_to("/run/elsewhere")
    result = host.contain("2g", "fill-gpu", image=image)
    assert result.returncode and "must be a plain file" in result.stderr
    assert not host.path("/run/elsewhere").exists()


def test_the_limit_holds_where_the_engine_cannot_write_under_run(host):
    host.path(QUOTAS).mkdir(parents=True, exist_ok=True)
    output(host.run("mount", "-t", "tmpfs", "-o", "ro", "tmpfs", QUOTAS))
    try:
        assert output(host.contain("2g", "fill-gpu")) == filled(2048)
    finally:
        output(host.run("umount", QUOTAS))


def test_the_recipe_without_cdi(host):
    flags = ["-v", f"{BUILD_DIR}/libgpuquota.so:/libgpuquota.so:ro", "-e", "LD_PRELOAD=/libgpuquota.so",
             "-e", "GPUQUOTA_MEMORY=4G", "-e", "GPUQUOTA_LEDGER=/dev/shm/container.ledger",
             "--read-only", "--user", "1000"]
    assert output(host.contain("", "fill-gpu", flags=flags)) == filled(4096)
