/* A CUDA program that knows nothing of gpuquota and needs only libc, for places that have no Python.
 * Usage: fill-gpu [MIB [FILE [REQUEST]]]. Takes GPU memory until it is refused or has MIB, and prints the
 * total that it was shown and what it got, in MiB. With FILE, it then keeps the memory until that file
 * exists. With REQUEST, it marks each block, and whenever that file appears it checks the marks and then
 * removes it. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    BLOCK_MIB = 64,
    MARKS_MAX = 1024,
    OUT_OF_MEMORY = 2,
    WAIT_SECONDS_MAX = 1800
};

static void *find(const char *name)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    void *function = library ? dlsym(library, name) : NULL;
    if (!function) {
        fprintf(stderr, "fill-gpu: %s\n", dlerror());
        exit(1);
    }
    return function;
}

static void check(int result, const char *step)
{
    if (result) {
        fprintf(stderr, "fill-gpu: %s gave %d\n", step, result);
        exit(1);
    }
}

static uint64_t marked[MARKS_MAX];
static size_t mark_count;

static void mark(uint64_t address)
{
    int (*copy)(uint64_t, const void *, size_t) = find("cuMemcpyHtoD_v2");
    check(mark_count == MARKS_MAX, "counting the blocks");
    marked[mark_count++] = address;
    check(copy(address, &address, sizeof address), "cuMemcpyHtoD");
}

static void check_marks(void)
{
    int (*copy)(void *, uint64_t, size_t) = find("cuMemcpyDtoH_v2");
    for (size_t i = 0; i < mark_count; i++) {
        uint64_t found = 0;
        check(copy(&found, marked[i], sizeof found), "cuMemcpyDtoH");
        check(found != marked[i], "comparing a mark");
    }
}

int main(int argc, char **argv)
{
    int (*start)(unsigned) = find("cuInit");
    int (*create_context)(void **, unsigned, int) = find("cuCtxCreate_v2");
    int (*memory_info)(size_t *, size_t *) = find("cuMemGetInfo_v2");
    int (*allocate)(uint64_t *, size_t) = find("cuMemAlloc_v2");

    void *context;
    size_t free_bytes, total, taken = 0, wanted = argc > 1 ? strtoul(argv[1], NULL, 10) : SIZE_MAX;
    check(start(0), "cuInit");
    check(create_context(&context, 0, 0), "cuCtxCreate");
    check(memory_info(&free_bytes, &total), "cuMemGetInfo");
    for (uint64_t address; taken < wanted; taken += BLOCK_MIB) {
        int result = allocate(&address, (size_t)BLOCK_MIB << 20);
        if (result == OUT_OF_MEMORY)
            break;
        check(result, "cuMemAlloc");
        if (argc > 3)
            mark(address);
    }
    printf("total %zu taken %zu\n", total >> 20, taken);
    fflush(stdout);
    for (int turn = 0; argc > 2 && access(argv[2], F_OK) != 0; turn++) {
        check(turn > 50 * WAIT_SECONDS_MAX, "waiting");
        if (argc > 3 && access(argv[3], F_OK) == 0) {
            check_marks();
            unlink(argv[3]);
        }
        usleep(20000);
    }
    return 0;
}
