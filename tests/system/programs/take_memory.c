/* Links libcuda, as a program or as a plugin, and prints the results of a small and a large request. */
#include <stdio.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuMemAlloc_v2(unsigned long long *address, size_t bytes);
int cuMemAllocManaged(unsigned long long *address, size_t bytes, unsigned flags);

#ifdef STARTS_EARLY
__attribute__((constructor)) static void start(void)
{
    cuInit(0);
}
#endif

__attribute__((visibility("default"))) int take_memory(void);
int take_memory(void)
{
    const size_t small = 64 << 20, large = 1 << 30;
    void *context;
    unsigned long long address;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context))
        return 1;
    printf("plain %d", cuMemAlloc_v2(&address, small));
    printf(" %d", cuMemAlloc_v2(&address, large));
    printf(", managed %d", cuMemAllocManaged(&address, small, 1));
    printf(" %d\n", cuMemAllocManaged(&address, large, 1));
    fflush(stdout); /* the libc of a namespace made by dlmopen does not do so at exit */
    return 0;
}

int main(void)
{
    return take_memory();
}
