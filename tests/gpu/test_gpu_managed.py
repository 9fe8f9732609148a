"""Managed memory is charged at its full size, as a kind of its own: the driver's figure leaves it out."""
import pytest
from harness import GIB, MIB
from harness.gpu import QUOTA, cuda_workload, mib, record, same_mib

ROUTES = {"managed-driver": "CUDA_ERROR_OUT_OF_MEMORY", "managed-runtime": "cudaErrorMemoryAllocation",
          "managed-context": "CUDA_ERROR_OUT_OF_MEMORY"}
PAST_THE_QUOTA = QUOTA + GIB


@pytest.fixture(autouse=True)
def room_on_the_card(card):
    """More managed memory than is free can hang a card. The margin is for tests that run beside this one."""
    if card.memory().free < 3 * PAST_THE_QUOTA:
        pytest.skip("the card has too little free memory to ask for managed memory safely")


def managed_bytes(quota):
    status = quota.status()
    drivers = quota.oracle.total()
    assert same_mib(status["used_bytes"], drivers + status["managed_bytes"]), f"driver: {drivers}; {status}"
    assert status["used_bytes"] <= QUOTA
    return status["managed_bytes"]


@pytest.mark.parametrize("route", ROUTES)
def test_charged_refused_and_refunded(machine, route):
    quota = machine.quota()
    workload = quota.start_cuda()
    charges = [managed_bytes(quota)]
    workload.ask("take", route, GIB)
    charges.append(managed_bytes(quota))
    workload.ask("release")
    charges.append(managed_bytes(quota))
    error = workload.error_of("take", route, PAST_THE_QUOTA)
    fullest = managed_bytes(quota)
    workload.ask("release")
    workload.ask("take", route, 256 * MIB)
    charges.append(managed_bytes(quota))
    record(route, managed_mib="/".join(map(mib, charges)), when_refused_mib=mib(fullest),
           error=repr(error[:80]))
    assert charges == [0, GIB, 0, 256 * MIB]
    assert ROUTES[route] in error
    assert quota.status()["refusals"] > 0


def test_ignore_is_a_setting_of_the_whole_quota(machine):
    quota = machine.quota()
    without_the_variable = ["env", "-u", "GPUQUOTA_MANAGED", *cuda_workload()]
    workload = quota.start(without_the_variable, {"GPUQUOTA_MANAGED": "ignore"})
    workload.ask("init")
    workload.ask("take", "managed-driver", PAST_THE_QUOTA)
    quota.agreed_count("with managed memory ignored")
    workload.ask("release")
    assert "CUDA_ERROR_OUT_OF_MEMORY" in workload.error_of("take", "driver", PAST_THE_QUOTA)
