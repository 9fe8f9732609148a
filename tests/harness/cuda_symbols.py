"""Which of a libcuda's functions may take memory or start work, and why each that has no hook needs none."""

import fnmatch
import re

from .paths import LIBRARY
from .process import output, run

SUSPECT = re.compile("Alloc|Launch|Create|Pool|Managed|Import|Open|Load|Instantiate|Upload|Prefetch|Map|"
                     "Register|GraphAdd|Memcpy|Memset|Decompress|SetLimit|Restore|ExportTable|ProcAddress")

# A name stands for all of its variants (_v2, _ptsz), unless one of them is hooked: then it must be exact.
UNHOOKED = {
    "any video memory that it takes or imports passes the ioctl hook": """
        cuMemAlloc cuMemAllocPitch cuArrayCreate cuArray3DCreate cuCtxCreate cuGLCtxCreate cuVDPAUCtxCreate
        cuGreenCtxCreate cuGreenCtxStreamCreate cuCtxSetLimit cuStreamCreate cuStreamCreateWithPriority
        cuEventCreate cuFuncLoad cuGraphInstantiate cuGraphInstantiateWithFlags cuGraphInstantiateWithParams
        cuGraphUpload cuGraphConditionalHandleCreate cuImportExternalMemory cuImportExternalSemaphore
        cuIpcOpenEventHandle cuIpcOpenMemHandle cuMemImportFromShareableHandle cuMulticastCreate
        cuMemPoolImportFromShareableHandle cuMemPoolImportPointer cuSurfObjectCreate cuTexObjectCreate
        cuCheckpointProcessRestore cuGraphics*Register* cuGLRegisterBufferObject""",
    "the same, but for __managed__ globals, which the manual lists as not counted": """
        cuModuleLoad cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary cuLibraryLoadData
        cuLibraryLoadFromFile cuLibraryGetManaged""",
    "graph memory is device memory even if managed memory is asked for, so the ioctl hook counts it": """
        cuGraphAddMemAllocNode cuGraphAddNode""",
    "it only describes work, which cuGraphLaunch starts": """
        cuGraphCreate cuGraphAddBatchMemOpNode cuGraphAddChildGraphNode cuGraphAddDependencies
        cuGraphAddEmptyNode cuGraphAddEvent*Node cuGraphAddExternalSemaphores*Node cuGraphAddHostNode
        cuGraphAddKernelNode cuGraphAddMemFreeNode cuGraphAddMemcpyNode cuGraphAddMemsetNode
        cuGraph*Node[GS]etParams""",
    "it takes host memory, or runs on the host": """
        cuMemAllocHost cuMemHostAlloc cuMemHostRegister cuLaunchHostFunc cuLinkCreate cuUserObjectCreate
        cuTexRefCreate cuTensorMap* cuLogsRegisterCallback cuDeviceRegisterAsyncNotification""",
    "it maps or moves memory that is charged already": """
        cuMemMap cuMemMapArrayAsync cuMemPrefetch* cuMemDiscardAndPrefetchBatchAsync cuGLMapBufferObject*
        cuGraphicsMapResources cuExternalMemoryGetMapped* cuMemRetainAllocationHandle""",
    "copies and fills are not paced, as the manual says": "cuMemcpy* cuMemset* cuMemBatchDecompressAsync",
    "a device's own pool is never managed, and cuMemAllocAsync takes from no other": """
        cuDeviceGetDefaultMemPool cuDeviceGetMemPool cuDeviceSetMemPool cuMemSetMemPool""",
    "it only reads or sets a property": """
        cuMemPool[GS]etAccess cuMemPool[GS]etAttribute cuMemPoolExport* cuMemGetAllocation* cuFuncIsLoaded
        cuModuleGetLoadingMode cuGraphics*GetMapped* cu*MapFlags cuCheckpointProcessGetRestoreThreadId
        cudbgEnableLaunchBlocking""",
    "its tables are private to NVIDIA's libraries, and have no published layout": "cuGetExportTable",
}


def exported(library):
    return {line.split()[-1] for line in output(run("nm", "-D", "--defined-only", library)).splitlines()}


def family(name):
    return re.sub(r"(_v\d+)?(_ptsz|_ptds)?$", "", name)


def unexplained(names):
    """The functions among these that are neither hooked nor listed."""
    hooked = exported(LIBRARY)
    hooked_families = set(map(family, hooked))
    patterns = " ".join(UNHOOKED.values()).split()
    # Programs have linked the _v2 functions since CUDA 3.2; these return 32-bit sizes or pointers.
    obsolete = {"cuMemFree", "cuMemGetInfo", "cuDeviceTotalMem"}

    def is_explained(name):
        if family(name) in hooked_families:
            return name in patterns or name in obsolete
        return not SUSPECT.search(name) or any(fnmatch.fnmatchcase(family(name), each) for each in patterns)

    return sorted(name for name in names - hooked if name.startswith("cu") and not is_explained(name))
