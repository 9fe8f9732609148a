/* Loads the GPU for share.py, and reports when each batch of work was complete.
 *
 * "calibrate" is answered with the kernel's steps per second.
 * "MODE START END STEPS BATCH" launches batches of BATCH kernels of STEPS steps, from the time START until
 * a batch is complete after END. The modes:
 *   batches  waits for each batch
 *   graph    likewise, with the batch captured as one graph
 *   deep     never waits; events tell afterwards when each batch was complete
 *   service  begins a batch every 20 ms, and reports how long each took */
#include "worker.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_BATCHES 200000
#define MAX_EVENTS 4096
#define SERVICE_PERIOD 0.02
#define CAPTURE_THREAD_LOCAL 1

struct job {
    double start, end;
    uint64_t steps;
    long batch;
};

static cuda_handle stream, kernel;
static double times[MAX_BATCHES];
static int time_count;

static void note(double time)
{
    if (time_count == MAX_BATCHES)
        fail("more than 200,000 batches in one run");
    times[time_count++] = time;
}

static void sleep_until(double time)
{
    struct timespec until = {.tv_sec = (time_t)time};
    until.tv_nsec = (long)((time - (double)until.tv_sec) * 1e9);
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

static void launch_batch(const struct job *job)
{
    for (long i = 0; i < job->batch; i++)
        launch_spin(kernel, stream, job->steps);
}

static double time_batch(const struct job *job)
{
    double start = now();
    launch_batch(job);
    CUDA(wait_for_stream, stream);
    return now() - start;
}

static void run_waiting(const struct job *job, cuda_handle graph)
{
    sleep_until(job->start);
    do {
        if (graph)
            CUDA(launch_graph, graph, stream);
        else
            launch_batch(job);
        CUDA(wait_for_stream, stream);
        note(now());
    } while (times[time_count - 1] < job->end);
}

static void run_batches(const struct job *job)
{
    run_waiting(job, NULL);
}

static void run_graph(const struct job *job)
{
    cuda_handle graph = NULL, executable = NULL;
    CUDA(begin_capture, stream, CAPTURE_THREAD_LOCAL);
    launch_batch(job);
    CUDA(end_capture, stream, &graph);
    CUDA(instantiate_graph, &executable, graph, 0);
    run_waiting(job, executable);
}

static void run_deep(const struct job *job)
{
    static cuda_handle events[MAX_EVENTS];
    for (int i = 0; i < MAX_EVENTS; i++)
        if (!events[i])
            CUDA(create_event, &events[i], 0);
    sleep_until(job->start);
    CUDA(record_event, events[0], stream);
    CUDA(wait_for_event, events[0]);
    double origin = now();
    int count = 1;
    do {
        if (count == MAX_EVENTS)
            fail("more than 4,095 batches in one deep run");
        launch_batch(job);
        CUDA(record_event, events[count++], stream);
    } while (now() < job->end);
    CUDA(wait_for_stream, stream);
    for (int i = 1; i < count; i++) {
        float milliseconds = 0;
        CUDA(time_between, &milliseconds, events[0], events[i]);
        note(origin + milliseconds * 1e-3);
    }
}

static void run_service(const struct job *job)
{
    for (int request = 0; now() < job->end; request++) {
        sleep_until(job->start + request * SERVICE_PERIOD);
        note(time_batch(job));
    }
}

/* Doubling until a kernel lasts 20 ms also brings an idle GPU's clocks up. */
static void calibrate(void)
{
    struct job job = {.steps = 1 << 14, .batch = 1};
    while (time_batch(&job) < 0.02) {
        if (job.steps > 1ULL << 40)
            fail("the kernel takes no time, however many steps it is given");
        job.steps *= 2;
    }
    double least = time_batch(&job);
    for (int i = 0; i < 5; i++) {
        double seconds = time_batch(&job);
        least = seconds < least ? seconds : least;
    }
    printf("@{\"steps_per_second\": %.0f}\n", (double)job.steps / least);
}

static const struct {
    const char *name;
    void (*run)(const struct job *);
} modes[] = {{"batches", run_batches}, {"graph", run_graph}, {"deep", run_deep}, {"service", run_service}};

static void run(const char *mode, char *numbers)
{
    struct job job;
    job.start = strtod(numbers, &numbers);
    job.end = strtod(numbers, &numbers);
    job.steps = strtoull(numbers, &numbers, 10);
    job.batch = strtol(numbers, &numbers, 10);
    size_t chosen = 0, count = sizeof modes / sizeof *modes;
    while (chosen < count && strcmp(mode, modes[chosen].name) != 0)
        chosen++;
    if (chosen == count || job.batch < 1)
        fail("expected MODE START END STEPS BATCH");
    time_count = 0;
    modes[chosen].run(&job);
    printf("@{\"times\": [");
    for (int i = 0; i < time_count; i++)
        printf("%s%.7f", i ? "," : "", times[i]);
    printf("]}\n");
}

int main(void)
{
    open_gpu();
    stream = create_stream();
    kernel = load_spin_kernel();
    char name[128] = "", line[256];
    CUDA(device_name, name, sizeof name, 0);
    printf("@{\"pid\": %d, \"gpu\": \"%s\"}\n", getpid(), name);
    while (fflush(stdout) == 0 && fgets(line, sizeof line, stdin)) {
        char *rest = line;
        const char *command = strsep(&rest, " \n");
        if (strcmp(command, "calibrate") == 0)
            calibrate();
        else
            run(command, rest ? rest : line);
    }
    return 0;
}
