/* scale_worker CASE ARGUMENT: one measurement for scale.py, printed as a line of JSON.
 *
 * A thousand CUDA contexts fit on no card, so each process makes the driver's raw requests, as libcuda does
 * from driver 535 on: a client, a device, a memory query and 2 MiB of memory. */
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "worker.h"

enum {
    DEVICE = 0x5C000002,
    SUBDEVICE,
    KEPT_MEMORY,
    PASSING_MEMORY,
    BLOCK = 2 << 20,
    SAMPLES = 1500,
};

typedef int ioctl_function(int fd, unsigned long number, ...);

/* The ioctl beneath the library. */
static ioctl_function *bare_ioctl;
static struct {
    char node[32];
    uint32_t instance;
} card;

struct client {
    ioctl_function *ioctl;
    int fd;
    uint32_t handle;
};

static void request(const struct client *client, int fd, unsigned escape, void *body, size_t size,
                    const uint32_t *status)
{
    int result = client->ioctl(fd, _IOC(_IOC_READ | _IOC_WRITE, 'F', escape, size), body);
    if (result == 0 && (!status || *status == 0))
        return;
    char cause[128];
    snprintf(cause, sizeof cause,
             "the driver's request %#x failed (result %d, status %#x); this needs driver 535 or later",
             escape, result, status ? *status : 0);
    fail(cause);
}

static uint32_t make(const struct client *client, uint32_t parent, uint32_t handle, uint32_t class_id,
                     void *params)
{
    uint32_t body[12] = {client->handle, parent, handle, class_id};
    memcpy(&body[4], &params, sizeof params);
    request(client, client->fd, 0x2B, body, sizeof body, &body[10]);
    return body[2];
}

static void take_memory(const struct client *client, uint32_t handle)
{
    uint32_t params[32] = {client->handle, [2] = 0x1C101, [6] = 0x18000000, [16] = BLOCK, [18] = BLOCK};
    make(client, DEVICE, handle, 0x40, params);
}

static void free_memory(const struct client *client, uint32_t handle)
{
    uint32_t body[4] = {client->handle, DEVICE, handle};
    request(client, client->fd, 0x29, body, sizeof body, &body[3]);
}

static uint64_t total_memory(const struct client *client)
{
    uint32_t body[46] = {client->handle, DEVICE, 5};
    request(client, client->fd, 0x4A, body, sizeof body, &body[5]);
    return (uint64_t)body[7] << 32 | body[6];
}

static struct client open_client(ioctl_function *through)
{
    struct client client = {through, open("/dev/nvidiactl", O_RDWR | O_CLOEXEC), 0};
    if (client.fd < 0)
        fail("this needs an NVIDIA GPU, and /dev/nvidiactl cannot be opened");
    client.handle = make(&client, 0, 0, 0x41, NULL);
    return client;
}

/* Unseen by the library, so that the children start afresh. The open node keeps the GPU up. */
static void find_card(void)
{
    struct client client = open_client(bare_ioctl);
    uint32_t cards[32][18] = {{0}};
    request(&client, client.fd, 0xC8, cards, sizeof cards, NULL);
    for (int i = 0; i < 32; i++) {
        snprintf(card.node, sizeof card.node, "/dev/nvidia%u", cards[i][14]);
        if (!(cards[i][0] & 0xFF) || open(card.node, O_RDWR | O_CLOEXEC) < 0)
            continue;
        uint32_t info[8] = {cards[i][4]}, body[8] = {client.handle, client.handle, 0x205, [6] = sizeof info};
        memcpy(&body[4], &(void *){info}, sizeof(void *));
        request(&client, client.fd, 0x2A, body, sizeof body, &body[7]);
        card.instance = info[2];
        return;
    }
    fail("no GPU can be opened");
}

static struct client start(uint64_t *total)
{
    struct client client = open_client(ioctl);
    request(&client, open(card.node, O_RDWR | O_CLOEXEC), 0xC9, &client.fd, sizeof client.fd, NULL);
    make(&client, client.handle, DEVICE, 0x80, (uint32_t[14]){card.instance, client.handle, [12] = 2});
    make(&client, DEVICE, SUBDEVICE, 0x2080, &(uint32_t){0});
    *total = total_memory(&client);
    take_memory(&client, KEPT_MEMORY);
    return client;
}

static int compare(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double quantile(double *values, size_t count, double fraction)
{
    qsort(values, count, sizeof *values, compare);
    return values[(size_t)(fraction * (double)(count - 1))];
}

static double cpu_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* Processes that start at one signal, and then stay until `stay` is closed. */
static int stay[2];

static void await_end_of(int fd)
{
    char nothing;
    while (read(fd, &nothing, 1) > 0) {
    }
}

struct batch {
    double began, *ready, *cpu;
};

static struct batch start_batch(int count)
{
    int go[2], lined_up[2], done[2];
    double *times = mmap(NULL, (2 * count + 1) * sizeof *times, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (times == MAP_FAILED || pipe(go) || pipe(lined_up) || pipe(done))
        fail("no pipe or memory for the batch");
    struct batch batch = {0, times, times + count};
    for (int i = 0; i < count; i++) {
        pid_t child = fork();
        if (child < 0)
            fail("cannot start so many processes");
        if (child)
            continue;
        uint64_t total;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        close(stay[1]), close(go[1]), close(lined_up[1]);
        await_end_of(go[0]);
        double cpu = cpu_seconds();
        start(&total);
        batch.ready[i] = now();
        batch.cpu[i] = cpu_seconds() - cpu;
        close(done[1]);
        await_end_of(stay[0]);
        _exit(0);
    }
    close(lined_up[1]), close(done[1]);
    await_end_of(lined_up[0]);
    batch.began = now();
    close(go[1]);
    await_end_of(done[0]);
    for (int i = 0; i < count; i++)
        if (!batch.ready[i])
            fail("a process of the batch failed");
    return batch;
}

static void time_batch(int count)
{
    struct batch batch = start_batch(count);
    uint64_t total;
    start(&total);
    printf("@{\"total\": %ju, \"p99\": %.9f, \"cpu\": %.9f}\n", (uintmax_t)total,
           quantile(batch.ready, count, 0.99) - batch.began, quantile(batch.cpu, count, 0.5));
}

/* Anonymous memory and page tables. */
static long private_kib(void)
{
    char line[256];
    long sum = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, "RssAnon:", 8) == 0 || strncmp(line, "VmPTE:", 6) == 0)
            sum += strtol(strchr(line, ':') + 1, NULL, 10);
    if (!status || !sum)
        fail("/proc/self/status does not give the memory in use");
    fclose(status);
    return sum;
}

static void time_private_memory(void)
{
    uint64_t total;
    start(&total);
    printf("@{\"total\": %ju, \"kib\": %ld}\n", (uintmax_t)total, private_kib());
}

/* Through the library and past it in turn, in one process, so that both meet the same driver. */
static void time_charges(int most)
{
    static double seconds[2][SAMPLES];
    uint64_t total;
    struct client limited = start(&total), bare = limited;
    bare.ioctl = bare_ioctl;
    for (int processes = 1, goal = 1; goal <= most; processes = goal, goal = goal == 1 ? 100 : goal * 10) {
        start_batch(goal - processes);
        for (int i = 0; i < 2 * SAMPLES; i++) {
            int side = (i ^ i >> 1) & 1;
            double began = now();
            take_memory(side ? &limited : &bare, PASSING_MEMORY);
            free_memory(side ? &limited : &bare, PASSING_MEMORY);
            seconds[side][i / 2] = now() - began;
        }
        printf("@{\"total\": %ju, \"processes\": %d, \"bare\": %.10f, \"limited\": %.10f}\n",
               (uintmax_t)total, goal, quantile(seconds[0], SAMPLES, 0.5),
               quantile(seconds[1], SAMPLES, 0.5));
        fflush(stdout);
    }
    await_end_of(STDIN_FILENO); /* while the script counts the processes */
}

static void time_true(const char *library)
{
    static double seconds[2][SAMPLES / 3];
    char *preload;
    if (asprintf(&preload, "LD_PRELOAD=%s", library) < 0)
        fail("no memory");
    for (int i = 0; i < 2 * (SAMPLES / 3); i++) {
        int side = (i ^ i >> 1) & 1, status;
        pid_t child;
        double began = now();
        if (posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL},
                        (char *[]){side ? preload : NULL, NULL}) ||
            waitpid(child, &status, 0) < 0 || status)
            fail("/bin/true failed");
        seconds[side][i / 2] = now() - began;
    }
    free(preload);
    printf("@{\"bare\": %.9f, \"limited\": %.9f}\n", quantile(seconds[0], SAMPLES / 3, 0.5),
           quantile(seconds[1], SAMPLES / 3, 0.5));
}

int main(int argc, char **argv)
{
    if (argc != 3 || pipe(stay))
        fail("usage: scale_worker batch COUNT | charges PROCESSES | memory - | true LIBRARY");
    if (strcmp(argv[1], "true") == 0) {
        time_true(argv[2]);
        return 0;
    }
    void *simulator = dlopen("libgpusim.so", RTLD_LAZY | RTLD_NOLOAD);
    bare_ioctl = (ioctl_function *)dlsym(simulator ? simulator : dlopen("libc.so.6", RTLD_LAZY), "ioctl");
    find_card();
    if (strcmp(argv[1], "batch") == 0)
        time_batch((int)strtol(argv[2], NULL, 10));
    else if (strcmp(argv[1], "charges") == 0)
        time_charges((int)strtol(argv[2], NULL, 10));
    else
        time_private_memory();
    close(stay[1]);
    while (wait(NULL) > 0) {
    }
    return 0;
}
