"""A reservation on a card that a neighbour keeps full."""
import pytest
from harness import GIB, MIB
from harness.gpu import python_workload, record, settled

pytestmark = [pytest.mark.whole_card, pytest.mark.lengthy]
PHASE_MIB = 2560  # with two contexts, nearly all of the reservation


def phases():
    return python_workload("phases.py", needs=["torch"])


def test_a_job_keeps_its_reservation_beside_a_neighbour_in_a_tight_loop(machine):
    before = machine.card.memory().used
    quota = machine.quota("--reserve", "4G")
    job, parent = quota.start(phases()), quota.start(phases())
    job.ask("init")
    off = settled(lambda: abs(machine.card.memory().used - before - 4 * GIB), lambda off: off < 32 * MIB)
    assert off < 32 * MIB
    status = quota.status()
    assert status["reserved_bytes"] - 2 * MIB < status["used_bytes"] + status["held_bytes"] <= 4 * GIB
    quota.agreed_count("at rest")

    neighbour = machine.quota("--memory", "1T").start(python_workload("filler.py"))
    neighbour.ask("fill")
    neighbour.ask("retry", 2, 0)
    refused = job.ask("phases", 990, PHASE_MIB)["refused"]
    refused += parent.ask("killed-workers", 10, PHASE_MIB)["refused"]
    refused += job.ask("phases", 3, PHASE_MIB)["refused"]
    result = neighbour.ask("stop")
    status = quota.status()
    record("reservation", refused=refused, **result, used=status["used_bytes"], held=status["held_bytes"])
    assert result["tries"] > 100
    assert refused == 0 and result["wins"] == 0
