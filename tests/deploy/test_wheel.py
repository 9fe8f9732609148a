"""pip gives a gpuquota that limits and measures a program with the checkout out of sight."""

import os
import sys

import pytest
from harness.deploy import check_pip_installation
from harness.host import PrivateHost
from harness.process import PLAIN_ENVIRONMENT, output, run

COMPILE_SECONDS = 1200
# pip builds in an isolated environment, with Debian's wheels of the backend in place of an index.
PIP_SETTINGS = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/usr/share/python-wheels", "PIP_NO_CACHE_DIR": "1"}


@pytest.fixture(scope="module")
def wheel(clone):
    """Built from the source archive, which is thereby tested too."""
    output(run(sys.executable, "-m", "build", "--no-isolation", clone, timeout=COMPILE_SECONDS))
    [path] = clone.glob("dist/*.whl")
    return path


@pytest.fixture
def host(tmp_path_factory):
    with PrivateHost(tmp_path_factory.mktemp("host"), shared=[tmp_path_factory.getbasetemp()]) as host:
        yield host


def test_the_wheel(host, wheel, clone):
    assert wheel.name.endswith(f"-py3-none-linux_{os.uname().machine}.whl")
    check_pip_installation(host, wheel, [clone])


def test_a_git_url(host, clone):
    check_pip_installation(host, f"git+file://{clone}", [clone], env=PIP_SETTINGS, timeout=COMPILE_SECONDS)


def test_the_module_finds_its_command_in_a_target_folder_and_is_typed(wheel, tmp_path):
    output(run(sys.executable, "-m", "pip", "install", "--no-index", "--target", tmp_path / "site", wheel))
    variables = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert output(run(sys.executable, "-m", "gpuquota", "run", "--", *ignored, env=variables)) == output(
        run(*ignored))
    code = "import gpuquota\nwith gpuquota.peak() as p:\n    reveal_type(p.by_gpu)\ngpuquota.mark(p.bytes)"
    found = run("mypy", "--strict", "-c", code, env=variables, cwd=tmp_path).stdout
    assert "dict[builtins.int, builtins.int]" in found and 'type "int"; expected "str"' in found


def test_a_missing_build_tool_is_explained(clone, tmp_path):
    result = run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, clone,
                 env={**PLAIN_ENVIRONMENT, "PATH": str(tmp_path)})
    assert result.returncode != 0 and "cmake libjansson-dev" in result.stdout + result.stderr
