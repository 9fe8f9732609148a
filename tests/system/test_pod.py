"""gpuquota pod: from annotations and a namespace's settings to a config file."""

import pytest
from harness.paths import CLI
from harness.process import output, run


def pod(annotations="", default="", maximum=""):
    sources = {"annotation": annotations, "default": default, "max": maximum}
    return run(CLI, "pod", *(f"--{flag}={each}" for flag, text in sources.items()
                             for each in text.split("|") if each))


@pytest.mark.parametrize("sources, expected", [
    (["memory=4Gi|compute=25%|reserve=1G|priority=High"],
     {"memory": "4Gi", "compute": "25%", "reserve": "1G", "priority": "high"}),
    (["memory= 4 GiB\r\n"], {"memory": "4 GiB"}),
    (["", "memory=2G", "memory=8G|compute=50"], {"memory": "2G", "compute": "50"}),
    (["memory=8192M", "memory=2G", "memory=8G"], {"memory": "8192M"}),
    (["reserve=none", "reserve=1G", "memory=8G"], {"reserve": "none", "memory": "8G"}),
    (["reserve=2G", "", "memory=8G"], {"reserve": "2G"}),
    (["", "", "priority=high"], {}),
    (["", "", "priority=normal"], {"priority": "normal"}),
    (["priority=none", "", "priority=normal"], {"priority": "normal"}),
    (["idle-suspend=10m", "", "idle-suspend=1h"], {"idle-suspend": "10m"}),
    (["idle-suspend=none", "idle-suspend=1h"], {"idle-suspend": "none"}),
    (["", "", "idle-suspend=1h"], {"idle-suspend": "1h"}),
])
def test_an_annotation_comes_before_the_default_and_that_before_the_maximum(sources, expected):
    settings = dict(line.split(" = ") for line in output(pod(*sources)).splitlines())
    assert "mode" in settings.pop("lock")
    assert settings == expected


@pytest.mark.parametrize("sources, cause", [
    (["memory=4"], 'gpuquota.local/memory "4": it has no unit'),
    (["memory="], "gpuquota.local/memory"),
    (["memory=none", "memory=2G"], "gpuquota.local/memory"),
    (["memory=1=4G"], "give one value"),
    (["memory=4G\nmode=warn"], "give one value"),
    (["memory=" + "1" * 100], "longer than 63 bytes"),
    (["compute=0"], "from 1 to 100"),
    (["priority=urgent"], "gpuquota.local/priority"),
    (["idle-suspend=0"], 'gpuquota.local/idle-suspend "0"'),
    (["idle-suspend=2h", "", "idle-suspend=1h"], "above the namespace's maximum of 1h"),
    (["idle-suspend=none", "", "idle-suspend=1h"], "above the namespace's maximum of 1h"),
    (["mode=warn"], "gpuquota.local/mode is not supported"),
    (["memory=9G", "", "memory=8G"], "above the namespace's maximum of 8G"),
    (["memory=1%", "", "memory=8G"], "give a size"),
    (["memory=1G", "", "memory=50%"], "give a percentage"),
    (["compute=100", "", "compute=50"], "above the namespace's maximum of 50"),
    (["priority=high", "", "priority=normal"], "above the namespace's maximum of normal"),
    (["reserve=9G", "", "memory=8G"], "above the namespace's maximum of 8G"),
    (["reserve=90%", "", "memory=8G"], "give a size"),
    (["reserve=3G", "memory=2G"], "more than the memory limit"),
    (["", "memory=9G", "memory=8G"], "the namespace's default memory"),
    (["", "", "reserve=1G"], "no maximum of its own"),
])
def test_a_bad_value_is_named(sources, cause):
    result = pod(*sources)
    assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr
