"""Requests recorded on a real GPU, replayed through the library. The simulator plays no part."""

import json
import subprocess

import pytest
from harness import MIB, replay, rm
from harness.machine import Machine, PythonWorker
from harness.paths import CLI, PROGRAMS, TESTS

TRACES = pytest.mark.parametrize("trace", sorted((TESTS / "traces").glob("*.trace")),
                                 ids=lambda path: path.stem)


@pytest.fixture
def start(trace):
    players = []

    def start(limit):
        env = Machine.environment({"LD_PRELOAD": str(PROGRAMS / "libreplay_driver.so")})
        players.append(PythonWorker([CLI, "run", "--name", "q", "--memory", f"{limit}B", "--"], env))
        players[-1](f"from harness import replay; player = replay.Player({str(trace)!r})")
        return players[-1]
    yield start
    assert [player.finish() for player in players] == [0] * len(players)


def account():
    [gpu] = json.loads(subprocess.check_output([CLI, "status", "q", "--json"]))["quotas"][0]["gpus"]
    return gpu


def holdings(steps):
    """The bytes held after each step, for as long as memory is freed handle by handle, as CUDA does."""
    held = {}
    for step in steps:
        if isinstance(step, replay.Record) and step.number & 0xFF in (replay.ALLOC, replay.FREE):
            held[step.after[:4], step.after[8:12]] = replay.video_bytes(step)
        yield sum(held.values())


@TRACES
def test_the_count_equals_the_real_drivers_figure(trace, start):
    steps = replay.read(trace)[1]
    figures = [(step, held) for step, held in zip(steps, holdings(steps)) if isinstance(step, int)]
    peak = max(holdings(steps))
    player = start(peak)
    assert len(figures) >= 3
    for figure, held in figures:
        assert player("player.play()") == ("figure", figure)
        # NVML does not list a process without a context, even if a pool of its own has outlived that.
        assert account()["used_bytes"] == (figure or held)
    assert player("player.play()") == ("end",)
    assert (account()["peak_bytes"], account()["refusals"]) == (peak, 0)
    assert player(f"player.memory_info[{rm.HEAP_SIZE}]") == peak


@TRACES
@pytest.mark.parametrize("limit", ["below the peak", "below a context"])
def test_the_first_request_that_does_not_fit_is_refused(trace, start, limit):
    held = list(holdings(replay.read(trace)[1]))
    limit = max(held) - 4096 if limit == "below the peak" else 256 * MIB
    expected = next(position for position, total in enumerate(held) if total > limit)
    event = start(limit)("next(event for event in iter(player.play, None) if event[0] != 'figure')")
    assert event == ("refused", expected, rm.NO_MEMORY)
    assert (account()["used_bytes"], account()["refusals"]) == (held[expected - 1], 1)
