#include "nvidia/cuda.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>

void *(*cuda_dlsym)(void *handle, const char *name);

bool cuda_load(void)
{
    cuda_dlsym = dlsym;
    return dlopen(CUDA_LIBRARY, RTLD_LAZY) != NULL;
}

void *cuda_library(void)
{
    static void *_Atomic library; /* never closed, so the pointers stay good */
    if (!library)
        library = dlopen(CUDA_LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
    return library;
}

void *cuda_symbol(const char *name)
{
    void *library = cuda_library();
    void *symbol = library ? cuda_dlsym(library, name) : NULL;
    if (!symbol)
        dlerror(); /* the failure is ours, not the program's */
    return symbol;
}

static CUresult absent(void)
{
    return CUDA_ERROR_NOT_INITIALIZED;
}

static void *symbol_or_absent(const char *name)
{
    void *symbol = cuda_symbol(name);
    return symbol ? symbol : (void *)absent;
}

/* Not under pthread_once: that would be a lock held while waiting for the dynamic linker's. A thread that
 * races the first fills a table of its own, so that none is written while another thread reads it. */
const struct cuda *cuda(void)
{
    static struct cuda first;
    static atomic_bool is_claimed;
    static struct cuda *_Atomic filled;
    struct cuda *functions = filled;
    if (functions)
        return functions;
    if (!atomic_exchange(&is_claimed, true) || !(functions = malloc(sizeof *functions)))
        functions = &first;
#define F(name, parameters) __atomic_store_n(&functions->name, symbol_or_absent(#name), __ATOMIC_RELAXED);
    CUDA_FUNCTIONS(F)
#undef F
    filled = functions;
    return functions;
}

bool cuda_current_gpu(CUcontext *context, uint8_t uuid[16])
{
    CUdevice device;
    return cuda()->cuCtxGetCurrent(context) == CUDA_SUCCESS && *context &&
           cuda()->cuCtxGetDevice(&device) == CUDA_SUCCESS &&
           cuda()->cuDeviceGetUuid(uuid, device) == CUDA_SUCCESS;
}
