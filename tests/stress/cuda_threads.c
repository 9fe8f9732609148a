/* cuda_threads SEED ROUNDS: threads launch, allocate and query through CUDA, for ThreadSanitizer to watch.
 * Some share a context and a stream; the others keep making and destroying their own. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cuda_calls.h"
#include "util.h"

#define MUST(call) ((call) == 0 ? (void)0 : die("%s failed", #call))

enum {
    THREADS = 6,
    CALLS_PER_ROUND = 100
};

struct fixture {
    void *context, *stream, *kernel;
};

static struct fixture common;
static uint64_t seed, rounds;
static _Atomic uint64_t launches, allocations;

static struct fixture make_scene(int device)
{
    struct fixture fixture;
    void *module;
    MUST(cuCtxCreate_v2(&fixture.context, 0, device));
    MUST(cuModuleLoadData(&module, "spin"));
    MUST(cuModuleGetFunction(&fixture.kernel, module, "spin"));
    MUST(cuStreamCreate(&fixture.stream, 1));
    return fixture;
}

static void make_a_call(const struct fixture *fixture, void *own_stream, uint64_t *rng)
{
    uint64_t address, nanoseconds = 1000 << random_below(rng, 8);
    size_t free_bytes, total, size = 1 + random_below(rng, 32 << 20);
    uint32_t kind = random_below(rng, 16);
    void *stream = (void *[]){fixture->stream, own_stream, NULL}[random_below(rng, 3)];
    if (kind < 9) {
        MUST(cuLaunchKernel(fixture->kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&nanoseconds}, NULL));
        launches++;
    } else if (kind < 13) {
        MUST(kind == 9 ? cuMemAllocManaged(&address, size, 1) : cuMemAlloc_v2(&address, size));
        MUST(cuMemFree_v2(address));
        allocations++;
    } else if (kind < 15) {
        MUST(cuMemGetInfo_v2(&free_bytes, &total));
        if (total != expected_limit())
            die("the quota is not in force");
    } else {
        MUST(cuStreamSynchronize(stream));
    }
}

static void *run(void *number)
{
    uint64_t rng = rng_seed(seed, (uintptr_t)number);
    bool has_its_own = (uintptr_t)number >= THREADS / 2;
    for (uint64_t round = 0; round < rounds; round++) {
        struct fixture fixture = has_its_own ? make_scene((int)random_below(&rng, 2)) : common;
        void *stream;
        MUST(cuCtxSetCurrent(fixture.context));
        MUST(cuStreamCreate(&stream, 1));
        for (int i = 0; i < CALLS_PER_ROUND; i++)
            make_a_call(&fixture, stream, &rng);
        MUST(has_its_own ? cuCtxDestroy_v2(fixture.context) : cuStreamDestroy_v2(stream));
    }
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc != 3)
        die("usage: cuda_threads SEED ROUNDS");
    seed = strtoull(argv[1], NULL, 10);
    rounds = strtoull(argv[2], NULL, 10);
    MUST(cuInit(0));
    common = make_scene(0);
    pthread_t threads[THREADS];
    for (uintptr_t i = 0; i < THREADS; i++)
        MUST(pthread_create(&threads[i], NULL, run, (void *)i));
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    size_t free_bytes, total;
    MUST(cuMemGetInfo_v2(&free_bytes, &total));
    if (total - free_bytes != driver_used(0))
        die("the quota counts %zu bytes, the driver %zu", total - free_bytes, (size_t)driver_used(0));
    printf("{\"launches\": %ju, \"allocations\": %ju}\n", (uintmax_t)launches, (uintmax_t)allocations);
    return 0;
}
