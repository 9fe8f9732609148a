/* Times CUDA calls for overhead.py.
 *
 * usage: overhead_worker [PROCESSES]
 * Each process makes a context, prints when main began and when the context was ready, and lives until
 * stdin ends. A line "CASE SECONDS" runs that case for so long, and is answered with the seconds per call. */
#include "worker.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SMALL 512
#define LARGE (64 << 20)
#define MANY 20000

static cuda_handle stream, kernel;

static void need_stream(void)
{
    if (!stream)
        stream = create_stream();
}

static void need_kernel(void)
{
    need_stream();
    if (!kernel)
        kernel = load_spin_kernel();
}

/* With no other small allocation alive, every pair would take and return a whole block. */
static void keep_alive(int count)
{
    static int alive;
    for (uint64_t address = 0; alive < count; alive++)
        CUDA(allocate, &address, SMALL);
}

static void need_one_alive(void)
{
    keep_alive(1);
}

static void need_many_alive(void)
{
    keep_alive(MANY);
}

static void launch(void)
{
    launch_spin(kernel, stream, 0);
}

static void allocate_and_free(size_t bytes)
{
    uint64_t address = 0;
    CUDA(allocate, &address, bytes);
    CUDA(release, address);
}

static void small_pair(void)
{
    allocate_and_free(SMALL);
}

static void large_pair(void)
{
    allocate_and_free(LARGE);
}

static void async_pair(void)
{
    uint64_t address = 0;
    CUDA(allocate_async, &address, 1 << 20, stream);
    CUDA(release_async, address, stream);
}

static void memory_info(void)
{
    size_t free_bytes, total_bytes;
    CUDA(memory_info, &free_bytes, &total_bytes);
}

static const struct timed_case {
    const char *name;
    void (*prepare)(void);
    void (*call)(void);
    int batch; /* few enough that the GPU's queue never fills */
} cases[] = {
    {"launch", need_kernel, launch, 200},       {"small", need_one_alive, small_pair, 200},
    {"large", need_one_alive, large_pair, 8},   {"async", need_stream, async_pair, 500},
    {"info", need_one_alive, memory_info, 200}, {"many-live", need_many_alive, small_pair, 200},
};

static double time_batch(const struct timed_case *timed)
{
    if (stream)
        CUDA(wait_for_stream, stream);
    timed->call(); /* untimed: an async pool is emptied at each wait, and this fills it again */
    double start = now();
    for (int i = 0; i < timed->batch; i++)
        timed->call();
    return now() - start;
}

static double seconds_per_call(const struct timed_case *timed, double seconds)
{
    timed->prepare();
    time_batch(timed); /* another process had the core and the GPU until now */
    double spent = 0, end = now() + seconds;
    int calls = 0;
    do {
        spent += time_batch(timed);
        calls += timed->batch;
    } while (now() < end);
    if (stream)
        CUDA(wait_for_stream, stream);
    return spent / calls;
}

static void obey(char *line)
{
    const char *name = strsep(&line, " ");
    for (size_t i = 0; line && i < sizeof cases / sizeof *cases; i++) {
        if (strcmp(name, cases[i].name) == 0) {
            printf("@{\"seconds\": %.6e}\n", seconds_per_call(&cases[i], strtod(line, NULL)));
            return;
        }
    }
    fail("expected a case and a number of seconds");
}

int main(int argc, char **argv)
{
    double began = now();
    for (long others = argc > 1 ? strtol(argv[1], NULL, 10) - 1 : 0; others > 0; others--) {
        pid_t child = fork();
        if (child < 0)
            fail("cannot fork");
        if (child == 0)
            break;
    }
    open_gpu();
    double ready = now();
    char name[128] = "", line[128];
    size_t free_bytes = 0, total_bytes = 0;
    CUDA(device_name, name, sizeof name, 0);
    CUDA(memory_info, &free_bytes, &total_bytes);
    printf("@{\"pid\": %d, \"began\": %.6f, \"ready\": %.6f, \"gpu\": \"%s\", \"total\": %zu}\n", getpid(),
           began, ready, name, total_bytes);
    while (fflush(stdout) == 0 && fgets(line, sizeof line, stdin))
        obey(line);
    while (wait(NULL) > 0)
        continue;
    return 0;
}
