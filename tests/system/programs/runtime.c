/* The calls of take_memory.c, found as the CUDA runtime finds them: by dlopen and dlsym. */
#include <dlfcn.h>
#include <stddef.h>

// NOLINTBEGIN(bugprone-macro-parentheses): the lists bring their own
#define FORWARD(name, parameters, arguments)                                                  \
    int name parameters;                                                                      \
    int name parameters                                                                       \
    {                                                                                         \
        return ((int(*) parameters)dlsym(dlopen("libcuda.so.1", RTLD_LAZY), #name))arguments; \
    }
// NOLINTEND(bugprone-macro-parentheses)

FORWARD(cuInit, (unsigned flags), (flags))
FORWARD(cuDevicePrimaryCtxRetain, (void **context, int device), (context, device))
FORWARD(cuCtxSetCurrent, (void *context), (context))
FORWARD(cuMemAlloc_v2, (unsigned long long *address, size_t bytes), (address, bytes))
FORWARD(cuMemAllocManaged, (unsigned long long *address, size_t bytes, unsigned flags),
        (address, bytes, flags))
