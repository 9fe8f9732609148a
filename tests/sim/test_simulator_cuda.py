"""The stand-ins for libcuda and NVML: devices and memory."""

import pytest
from harness import CONTEXT_BYTES, GIB, MIB, cuda


@pytest.fixture
def machine(new_machine):
    return new_machine("--gpus", "4", "--fastest", "2")


@pytest.fixture
def program(machine):
    worker = machine.worker()
    worker("context = cuda.start()")
    return worker


def beyond_context(machine):
    return machine.used(2) - CONTEXT_BYTES


@pytest.mark.parametrize("env, minors", [
    ({}, [2, 0, 1, 3]), ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [0, 1, 2, 3]),
    ({"CUDA_VISIBLE_DEVICES": "3,0"}, [3, 2]), ({"CUDA_VISIBLE_DEVICES": "1,9,2"}, [0]),
    ({"CUDA_VISIBLE_DEVICES": "{3},{1:.8}"}, [3, 1]), ({"GPUSIM_VISIBLE": "1,3"}, [1, 3]),
    ({"GPUSIM_VISIBLE": "1,3", "CUDA_VISIBLE_DEVICES": "1"}, [3])])
def test_device_order(machine, env, minors):
    gpus = machine.state()["gpus"]
    worker = machine.worker(env={k: v.format(*(gpu["uuid"] for gpu in gpus)) for k, v in env.items()})
    assert worker("[(cuda.uuid(i), cuda.pci_address(i).lower()) for i in range(cuda.device_count())]") == [
        (gpus[minor]["uuid"], gpus[minor]["pci"]) for minor in minors]
    assert all(gpus[minor]["device_instance"] not in (minor, ordinal)
               for ordinal, minor in enumerate(minors) if minor != 3)


@pytest.mark.parametrize("visible, code", [
    ("", cuda.NO_DEVICE), ("-1", cuda.NO_DEVICE), ("0,0", cuda.INVALID_DEVICE)])
def test_no_usable_device(machine, visible, code):
    assert machine.worker(env={"CUDA_VISIBLE_DEVICES": visible})("cuda.code_of(cuda.init)") == code


def test_a_container_with_some_of_the_gpus(machine):
    worker = machine.worker(env={"GPUSIM_VISIBLE": "1,3"})
    assert worker("[nvml.minor(i) for i in range(nvml.count())]") == [1, 3]
    assert worker("[i for i in range(5) if os.access(f'/dev/nvidia{i}', os.R_OK)]") == [1, 3]
    assert worker("list(rm.cards(rm.open_control()))") == [0, 1, 2, 3]


def test_cuda_nvml_and_the_simulators_state_agree(machine, program):
    program("cuda.alloc(GIB)")
    gpu, used = machine.gpu(2), GIB + CONTEXT_BYTES
    free, reserved = gpu["heap_size"] - used, gpu["size"] - gpu["heap_size"]
    assert program("cuda.memory_info(), cuda.total_memory()") == ((free, gpu["heap_size"]), gpu["heap_size"])
    assert program("nvml.memory(2)") == dict(total=16 * GIB, reserved=reserved, free=free, used=used)
    assert program("nvml.memory(2, 1)") == dict(total=16 * GIB, free=free, used=used + reserved)
    for version in 1, 2, 3:
        assert program(f"nvml.processes(2, version={version})") == [(program.process.pid, used)]
    assert program("nvml.processes(0), nvml.processes(2, 'Graphics')") == ([], [])
    program("rm.Client(2).engine(rm.GRAPHICS)")
    assert program("nvml.processes(2, 'Graphics')") == [(program.process.pid, used)]


@pytest.mark.parametrize("take, size, give_back", [
    ("p = cuda.alloc(4325376)", 6 * MIB, "cuda.free(p)"),
    ("p = [cuda.alloc(512) for _ in range(4097)]", 4 * MIB, "for a in p: cuda.free(a)"),
    ("p = cuda.alloc_pitched(1000, 30000)", 30 * MIB, "cuda.free(p)"),
    ("p = cuda.alloc_async(65 * MIB)", 96 * MIB, "cuda.free_async(p); cuda.synchronize()"),
    ("h = cuda.vmm_create(GIB); p = cuda.vmm_map(h, GIB); cuda.vmm_release(h)", GIB,
     "cuda.vmm_unmap(p, GIB)"),
    ("h = cuda.vmm_create(GIB); fd = cuda.vmm_export(h); cuda.vmm_release(h)\n"
     "h = cuda.vmm_import(fd); os.close(fd); p = cuda.vmm_map(h, GIB)", GIB,
     "cuda.vmm_unmap(p, GIB); cuda.vmm_release(h)"),
    ("p = cuda.alloc_managed(100 * GIB)", 0, "cuda.free(p)"),
    ("c = cuda.create_context(); cuda.alloc(GIB)", GIB + CONTEXT_BYTES, "cuda.destroy_context(c)"),
], ids=["odd", "small", "pitched", "async", "vmm", "vmm-fd", "managed", "context"])
def test_routes(machine, program, take, size, give_back):
    program(take)
    assert beyond_context(machine) == size
    program(give_back)
    assert beyond_context(machine) == 0


def test_a_failed_allocation_is_tried_twice_and_leaves_nothing(machine, program):
    machine.fail_next(3)
    assert program("[cuda.code_of(cuda.alloc, GIB) for _ in range(2)]") == [cuda.OUT_OF_MEMORY, 0]
    assert program("cuda.code_of(cuda.alloc_async, 15 * GIB)") == cuda.OUT_OF_MEMORY
    assert program("cuda.alloc(14 * GIB); cuda.code_of(cuda.create_context)") == cuda.OUT_OF_MEMORY
    assert beyond_context(machine) == 15 * GIB


def test_reset_frees_everything_and_the_context_comes_back(machine, program):
    program("p = cuda.alloc(GIB); cuda.reset()")
    assert machine.used(2) == 0
    assert program("cuda.code_of(cuda.free, p)") == cuda.INVALID_VALUE
    assert program("cuda.get('cuPointerGetAttribute', 1, cuda.alloc_managed(MIB)) == context")
    assert machine.used(2) == CONTEXT_BYTES
    program("cuda.call('cuDevicePrimaryCtxRelease_v2', 0)")
    assert machine.used(2) == 0


def test_ipc_memory_moves_to_the_importer_when_the_exporter_dies(machine, program):
    importer = machine.worker()
    handle = program("cuda.ipc_export(cuda.alloc(GIB))")
    importer(f"cuda.start(); p = cuda.ipc_open({handle})")
    assert machine.figures(2) == {
        program.process.pid: CONTEXT_BYTES + GIB, importer.process.pid: CONTEXT_BYTES}
    program.kill()
    assert machine.figures(2) == {importer.process.pid: CONTEXT_BYTES + GIB}
    importer("cuda.ipc_close(p)")
    assert beyond_context(machine) == 0


def test_peer_access_duplicates_but_takes_nothing(machine, program):
    program("p = cuda.alloc(GIB); cuda.start(1); cuda.call('cuCtxEnablePeerAccess', context, 0)")
    assert machine.gpu(2)["processes"][0]["duplicated_bytes"] == GIB
    assert (beyond_context(machine), machine.used(0)) == (GIB, CONTEXT_BYTES)
    program("cuda.free(p)")
    assert beyond_context(machine) == 0


def test_calls_out_of_turn(machine):
    worker = machine.worker()
    assert worker("cuda.code_of(cuda.alloc, 1)") == cuda.NOT_INITIALIZED
    assert worker("cuda.init(); cuda.code_of(cuda.alloc_managed, 1)") == cuda.INVALID_CONTEXT
    assert worker("cuda.start(); cuda.status('cuMemAllocManaged', None, 1, 1)") == cuda.INVALID_VALUE
    assert worker("""
        if not os.fork():
            os._exit(cuda.code_of(cuda.init))
        os.waitstatus_to_exitcode(os.wait()[1])
    """) == cuda.NOT_INITIALIZED


def test_deep_binding_still_reaches_the_driver(machine):
    machine.worker()("cuda.load(os.RTLD_DEEPBIND); cuda.start(); cuda.alloc(GIB)")
    assert beyond_context(machine) == GIB


@pytest.mark.parametrize("request_, symbol", [
    ("'cuCtxCreate', 11030", "cuCtxCreate_v2"), ("'cuCtxCreate', 12040", "cuCtxCreate_v3"),
    ("'cuCtxCreate', 13000", "cuCtxCreate_v4"), ("'cuGetProcAddress', 12000", "cuGetProcAddress_v2"),
    ("'cuLaunchKernel'", "cuLaunchKernel"), ("'cuLaunchKernel', per_thread=True", "cuLaunchKernel_ptsz"),
    ("'cuMemFree', per_thread=True", "cuMemFree_v2")])
def test_proc_address(machine, request_, symbol):
    assert machine.worker()(f"""
        import ctypes
        cuda.proc_address({request_}) == ctypes.cast(cuda.load().{symbol}, ctypes.c_void_p).value
    """)
