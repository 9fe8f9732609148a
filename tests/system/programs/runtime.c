/* The calls of take_memory.c, found by the function that LOOKUP names. The default is the CUDA runtime's way.
 */
#include <dlfcn.h>
#include <stddef.h>

#ifndef LOOKUP
#define LOOKUP by_dlopen
#endif

#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

__attribute__((unused)) static void *by_dlopen(const char *name)
{
    return dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
}

__attribute__((unused)) static void *by_dlmopen(const char *name)
{
    static void *library;
    if (!library)
        library = dlmopen(LM_ID_NEWLM, "libcuda.so.1", RTLD_LAZY);
    return dlsym(library, name);
}

__attribute__((unused)) static void *by_next(const char *name)
{
    return dlsym(RTLD_NEXT, name);
}

__attribute__((unused)) static void *by_default(const char *name)
{
    return dlsym(RTLD_DEFAULT, name);
}

__attribute__((unused)) static void *by_libc_dlsym(const char *name)
{
    __typeof__(dlsym) *in_libc = dlvsym(RTLD_NEXT, "dlsym", FIRST_VERSION);
    return in_libc(dlopen("libcuda.so.1", RTLD_LAZY), name);
}

__attribute__((unused)) static void *by_proc_address(const char *name)
{
    int (*get)(const char *, void **, int, unsigned long, void *) = by_next("cuGetProcAddress_v2");
    void *function = NULL;
    get(name, &function, 12000, 0, NULL);
    return function ? function : by_next(name);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the lists bring their own
#define FORWARD(name, parameters, arguments)                \
    int name parameters;                                    \
    int name parameters                                     \
    {                                                       \
        return ((int(*) parameters)LOOKUP(#name))arguments; \
    }
// NOLINTEND(bugprone-macro-parentheses)

FORWARD(cuInit, (unsigned flags), (flags))
FORWARD(cuDevicePrimaryCtxRetain, (void **context, int device), (context, device))
FORWARD(cuCtxSetCurrent, (void *context), (context))
FORWARD(cuMemAlloc_v2, (unsigned long long *address, size_t bytes), (address, bytes))
FORWARD(cuMemAllocManaged, (unsigned long long *address, size_t bytes, unsigned flags),
        (address, bytes, flags))

__attribute__((visibility("default"))) void *find(const char *name);
void *find(const char *name)
{
    return LOOKUP(name);
}
