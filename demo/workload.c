/* An ordinary CUDA program that knows nothing of quotas. It takes memory until it is refused, and then goes
 * on with less. With --probe it only tells, by its exit status, whether there is a GPU. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB ((size_t)1 << 20)

enum {
    OUT_OF_MEMORY = 2
};

static void *library;

static void *function(const char *name)
{
    void *found = dlsym(library, name);
    if (!found) {
        fprintf(stderr, "demo: libcuda has no %s\n", name);
        exit(1);
    }
    return found;
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): the list of types brings its own
#define CUDA(name, types, ...) ((int(*) types)function(name))(__VA_ARGS__)

static void check(int result, const char *step)
{
    if (result != 0) {
        fprintf(stderr, "demo: cannot %s: CUDA error %d\n", step, result);
        exit(1);
    }
}

static bool has_gpu(void)
{
    int count = 0;
    library = dlopen("libcuda.so.1", RTLD_LAZY);
    return library && CUDA("cuInit", (unsigned), 0) == 0 && CUDA("cuDeviceGetCount", (int *), &count) == 0 &&
           count > 0;
}

static void show(const char *event)
{
    size_t free_bytes, total;
    check(CUDA("cuMemGetInfo_v2", (size_t *, size_t *), &free_bytes, &total), "ask for the free memory");
    printf("  %-32s %5zu MiB free of %zu\n", event, free_bytes / MIB, total / MIB);
}

static bool take(size_t mebibytes)
{
    unsigned long long address;
    int result = CUDA("cuMemAlloc_v2", (unsigned long long *, size_t), &address, mebibytes * MIB);
    if (result != OUT_OF_MEMORY)
        check(result, "allocate");
    char event[64];
    snprintf(event, sizeof event, "%zu MiB: %s", mebibytes, result ? "out of memory" : "granted");
    show(event);
    return result == 0;
}

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--probe") == 0)
        return !has_gpu();
    if (argc > 1 || !has_gpu()) {
        fputs(argc > 1 ? "usage: gpuquota-demo [--probe]\n" : "demo: there is no CUDA GPU\n", stderr);
        return 1;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    void *context;
    check(CUDA("cuDevicePrimaryCtxRetain", (void **, int), &context, 0), "make a context");
    check(CUDA("cuCtxSetCurrent", (void *), context), "use the context");
    show("a CUDA context");
    while (take(512)) {
    }
    for (size_t smaller = 256; smaller >= 2; smaller /= 2)
        if (take(smaller))
            break;
    return 0;
}
