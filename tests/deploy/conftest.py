import pytest
from harness.paths import ROOT
from harness.process import output, run


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh") / "gpuquota"
    output(run("git", "clone", "--quiet", ROOT, folder))
    return folder
