/* Another preload that hooks dlsym, as GPU sharing tools do. It turns plain allocations into managed ones,
 * and finds the real functions with libc's own dlsym. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

static void *real_dlsym(void *handle, const char *name)
{
    return ((__typeof__(dlsym) *)dlvsym(RTLD_NEXT, "dlsym", FIRST_VERSION))(handle, name);
}

EXPORT int cuMemAlloc_v2(unsigned long long *address, size_t bytes);
int cuMemAlloc_v2(unsigned long long *address, size_t bytes)
{
    int (*managed)(unsigned long long *, size_t, unsigned) =
        real_dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuMemAllocManaged");
    fputs("interposed\n", stderr);
    return managed(address, bytes, 1);
}

static int allocate(unsigned long long *address, size_t bytes) __attribute__((alias("cuMemAlloc_v2")));

/* A tail call keeps the caller's identity for RTLD_NEXT. */
EXPORT void *dlsym(void *handle, const char *name)
{
    if (handle != RTLD_NEXT && strcmp(name, "cuMemAlloc_v2") == 0)
        return allocate;
    return ((__typeof__(dlsym) *)dlvsym(RTLD_NEXT, "dlsym", FIRST_VERSION))(handle, name);
}
