/* Another preload, such as a profiler: it wraps a few calls and finds the next definition by RTLD_NEXT. */
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define NEXT(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static int requests, allocations;

EXPORT int cuMemAlloc_v2(unsigned long long *address, size_t bytes);
int cuMemAlloc_v2(unsigned long long *address, size_t bytes)
{
    allocations++;
    return NEXT(cuMemAlloc_v2)(address, bytes);
}

EXPORT pid_t getppid(void)
{
    return NEXT(getppid)();
}

EXPORT int ioctl(int fd, unsigned long request, ...)
{
    va_list arguments;
    va_start(arguments, request);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    requests += _IOC_TYPE(request) == 'F';
    return NEXT(ioctl)(fd, request, argument);
}

__attribute__((destructor)) static void report(void)
{
    if (requests)
        printf("the neighbour saw %d requests and %d allocations\n", requests, allocations);
}
