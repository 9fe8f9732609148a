"""A managed pool is charged its reserved size, whichever function returned it."""
import pytest
from harness import GIB, MIB, cuda
from harness.gpu import mib, python_workload, record, same_mib

QUOTA, PAST_THE_QUOTA = 8 * GIB, 10 * GIB


@pytest.mark.parametrize("location", ["device", "none"])
@pytest.mark.parametrize("entry", cuda.POOL_ENTRIES)
def test_charged_refused_and_refunded(machine, card, entry, location):
    if card.memory().free < 2 * PAST_THE_QUOTA:
        pytest.skip("the card has too little free memory to ask for managed memory safely")
    quota = machine.quota("--memory", f"{QUOTA // MIB}M")
    workload = quota.start(python_workload("managed_pools.py", entry, location))
    workload.ask("init")

    def charged_after(*request):
        workload.ask(*request)
        status = quota.status()
        assert same_mib(status["used_bytes"], quota.oracle.total() + status["managed_bytes"]), status
        return status["managed_bytes"]

    assert "CUDA_ERROR_OUT_OF_MEMORY" in workload.error_of("take", PAST_THE_QUOTA)
    steps = [("take", GIB), ("take", 1), ("release",), ("keep",), ("take", GIB), ("release",),
             ("take", 512 * MIB), ("release",), ("trim",)]
    charges = [charged_after(*step) for step in steps]
    record(f"{entry}-{location}", managed_mib="/".join(map(mib, charges)))
    assert charges == [GIB, GIB + 32 * MIB, 0, 0, GIB, GIB, GIB, GIB, 0]
    assert quota.status()["refusals"] > 0 and quota.status()["peak_bytes"] < 2 * GIB
