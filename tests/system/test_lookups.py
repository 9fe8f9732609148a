"""CUDA's functions are counted however a program finds them."""

from harness.paths import CLI, PROGRAMS

LIMITED = "plain 0 2, managed 0 2\n"


def limited(machine, *command):
    result = machine.run(CLI, "run", "--memory", "1G", "--", *command)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_threads_that_race_to_dlsym_after_a_deep_bound_load(machine):
    assert limited(machine, PROGRAMS / "racing_lookups", PROGRAMS / "libplugin_bound_now.so") == LIMITED
