"""gpuquota-sim as a command."""

import json
import os
import shutil
import signal
import subprocess
import tempfile

import pytest
from harness import GIB
from harness.machine import Machine
from harness.paths import BUILD_DIR, SIMULATOR
from harness.process import TIMEOUT


def simulate(*arguments, simulator=SIMULATOR, env=None, **run):
    return subprocess.run([simulator, *map(str, arguments)], env=Machine.environment(env),
                          capture_output=True, text=True, timeout=TIMEOUT, **run)


@pytest.mark.parametrize("command, status", [
    (["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -KILL $$"], 137),
    (["/"], 126), (["no-such-command"], 127)])
def test_it_exits_as_the_command_did_and_leaves_nothing(tmp_path, command, status):
    assert simulate("--", *command, env={"TMPDIR": str(tmp_path)}).returncode == status
    assert not os.listdir(tmp_path)


def test_signals_reach_the_command():
    command = [SIMULATOR, "--", "sh", "-c", "echo; exec sleep infinity"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(TIMEOUT) == 128 + signal.SIGTERM


@pytest.mark.parametrize("arguments, cause", [
    ("--gpus 0", "from 1 to 32"), ("--gpus 2x", "from 1 to 32"), ("--memory 16", "not a size"),
    ("--memory 9T", "and 2T"), ("--driver 470", "from 515 on"), ("--driver 535.x", "from 515 on"),
    ("--mig 2=1G", "no GPU 2"), ("--mig 0=9G,9G", "more than its memory"), ("--mig 1G", "GPU=SIZE"),
    ("--fastest 5", "no GPU 5"), ("--cgroup-limit 1G", "--driver 615"), ("--grow-alloc 9", "multiple of 8"),
    ("--state", "not inside"), ("", "no command")])
def test_mistakes_are_named(arguments, cause):
    result = simulate(*arguments.split())
    assert result.returncode == 125 and cause in result.stderr


def test_a_kept_machine_is_joined_only_as_it_is(tmp_path):
    assert simulate("--dir", tmp_path, "--gpus", "3").returncode == 0
    assert len(json.loads(simulate("--dir", tmp_path, "--gpus", "3", "--state").stdout)["gpus"]) == 3
    assert "not the one described" in simulate("--dir", tmp_path, "--gpus", "4", "--truth").stderr


def test_it_comes_last_among_the_preloads():
    result = simulate("--", "printenv", "LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"})
    assert result.stdout == f"libm.so.6:{BUILD_DIR}/sim/libgpusim.so\n"


def test_a_copy_works_elsewhere_and_for_any_user():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        copy = shutil.copy(SIMULATOR, folder)
        shutil.copytree(BUILD_DIR / "sim", f"{folder}/sim", ignore=shutil.ignore_patterns("CMakeFiles"))
        script = f"test -c /dev/nvidia0 && grep -q {folder}/sim/ /proc/$$/maps && {copy} --state"
        result = simulate("--memory", "1.5G", "--", "sh", "-c", script, simulator=copy, cwd="/",
                          user=65534 if os.getuid() == 0 else None)
    assert [gpu["size"] for gpu in json.loads(result.stdout)["gpus"]] == [1.5 * GIB] * 2
