/* host_programs SCENARIO: programs that treat the library badly. Each ends with status 0 only if the quota
 * held and its count is the driver's. Built a second time as a library, whose constructor and destructor call
 * CUDA. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/rm.h"
#include "cuda_calls.h"

#define MUST(condition) ((condition) ? (void)0 : die(#condition, __LINE__))

static void die(const char *condition, int line)
{
    fprintf(stderr, "FAULT: line %d: not true: %s\n", line, condition);
    _exit(1);
}

static void *start_cuda(void)
{
    void *context = NULL;
    MUST(cuInit(0) == 0 && cuCtxCreate_v2(&context, 0, 0) == 0);
    return context;
}

/* The limit is 1 GiB. */
static void check_cuda(void)
{
    uint64_t address;
    size_t free_bytes, total;
    MUST(cuMemAlloc_v2(&address, GIB) == CUDA_OUT_OF_MEMORY && cuMemAlloc_v2(&address, 64 * MIB) == 0);
    MUST(cuMemGetInfo_v2(&free_bytes, &total) == 0);
    MUST(total == GIB && total - free_bytes == gpusim_usage(0).used);
}

#ifdef AS_LIBRARY
__attribute__((constructor)) static void before_everything(void)
{
    start_cuda();
    check_cuda();
}

__attribute__((destructor)) static void after_everything(void)
{
    check_cuda();
    puts("checked in a destructor");
}
#else

struct client {
    struct session session;
    struct attachment gpu;
};

static void open_client(struct client *client)
{
    MUST(rm_open(&client->session, false) == NV_OK);
    client->gpu = (struct attachment){.card = client->session.cards, .device = 1, .subdevice = 2};
    MUST(rm_attach(&client->session, &client->gpu) == NV_OK);
}

static uint32_t take(const struct client *client, uint32_t handle, uint64_t size)
{
    return rm_alloc(&client->session, client->gpu.device, handle, CLASS_VIDEO_MEMORY,
                    &(struct memory_params){.size = size});
}

static void churn(const struct client *client, uint32_t handle, int rounds)
{
    for (int i = 0; i < rounds; i++)
        MUST(take(client, handle, (2 + i % 3 * 2) * MIB) == NV_OK &&
             rm_free(&client->session, handle) == NV_OK);
}

/* Exactly what the driver has left under the limit can be had, and no more. */
static void check_raw(void)
{
    struct client client;
    open_client(&client);
    MUST(take(&client, 10, GIB - gpusim_usage(0).used) == NV_OK && take(&client, 11, 1) == NV_NO_MEMORY);
    rm_close(&client.session);
}

static void wait_for(pid_t child)
{
    int status;
    MUST(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static atomic_bool is_over;

static void *churn_until_over(void *client)
{
    while (!is_over)
        churn(client, 10, 1);
    return NULL;
}

static void fork_beside_a_thread(void)
{
    struct client client, childs;
    pthread_t thread;
    open_client(&client);
    pthread_create(&thread, NULL, churn_until_over, &client);
    for (int i = 0; i < 200; i++) {
        pid_t child = fork();
        if (child == 0) {
            open_client(&childs);
            MUST(take(&childs, 10, 900 * MIB) == NV_OK && take(&childs, 11, 200 * MIB) == NV_NO_MEMORY);
            _exit(0);
        }
        wait_for(child);
    }
    is_over = true;
    pthread_join(thread, NULL);
    check_raw();
}

/* No atfork handler runs. The child prints its PID and waits, so that the test can see whose memory
 * is whose. */
static void raw_fork(void)
{
    struct client client;
    open_client(&client);
    MUST(take(&client, 10, 2 * MIB) == NV_OK);
    pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    churn(&client, child ? 11 : 12, 20000);
    if (child == 0) {
        MUST(take(&client, 13, 8 * MIB) == NV_OK);
        dprintf(STDOUT_FILENO, "%d\n", (int)syscall(SYS_getpid));
        _exit(getchar() != '\n');
    }
    wait_for(child);
    check_raw();
}

static void orphan(void)
{
    struct client client;
    int ends[2];
    char nothing;
    open_client(&client);
    MUST(take(&client, 10, 600 * MIB) == NV_OK && pipe(ends) == 0);
    if (fork() != 0)
        return;
    close(ends[1]);
    MUST(read(ends[0], &nothing, 1) == 0 && gpusim_usage(0).used == 600 * MIB);
    check_raw();
    close(client.session.fd);
    close(client.gpu.fd);
    struct client successor;
    open_client(&successor);
    while (gpusim_usage(0).used || take(&successor, 10, GIB) != NV_OK) /* the parent may still be exiting */
        usleep(1000);
    puts("the orphan got the whole quota");
}

static void replace_descriptors(bool by_dup2)
{
    struct client client;
    FILE *scratch = tmpfile();
    int own = fcntl(fileno(scratch), F_DUPFD, 200);
    for (int round = 0; round < 20; round++) {
        open_client(&client);
        MUST(take(&client, 10, 600 * MIB) == NV_OK && take(&client, 11, 600 * MIB) == NV_NO_MEMORY);
        for (int fd = 3; fd < 100; fd++)
            by_dup2 ? dup2(own, fd) : close(fd);
        check_raw();
        for (int fd = 3; by_dup2 && fd < 100; fd++)
            MUST(close(fd) == 0); /* the library has closed none of them */
        for (int fd = 100; fd < 200; fd++)
            close(fd);
    }
    MUST(lseek(own, 0, SEEK_END) == 0);
}

static void close_everything(void)
{
    replace_descriptors(false);
}

static void dup2_over_everything(void)
{
    replace_descriptors(true);
}

static void *print_forever(void *unused)
{
    while (!is_over)
        (void)!write(STDOUT_FILENO, "what a program prints", 21);
    return unused;
}

/* Descriptor 1 is free, so a plain open in the library would get it. */
static void print_to_a_closed_stdout(void)
{
    struct client client;
    pthread_t thread;
    open_client(&client);
    close(STDOUT_FILENO);
    pthread_create(&thread, NULL, print_forever, NULL);
    for (int i = 0; i < 3000; i++) {
        struct rm_alloc request = {.class_id = CLASS_CLIENT};
        MUST(rm_free(&client.session, client.session.client) == NV_OK);
        MUST(rm_escape(client.session.fd, ESCAPE_ALLOC, &request, 48, NULL) == NV_OK);
        client.session.client = request.handle;
        MUST(rm_alloc(&client.session, request.handle, client.gpu.device, CLASS_DEVICE,
                      &(struct device_params){.instance = client.gpu.instance}) == NV_OK);
        churn(&client, 10, 1);
    }
    is_over = true;
    pthread_join(thread, NULL);
    check_raw();
}

static void at_exit(void)
{
    check_cuda();
    puts("checked in an exit handler");
}

static void exit_handler(void)
{
    atexit(at_exit);
    start_cuda();
}

/* The refusals make the library open, read and write files, each of which is a cancellation point. */
static void *call_while_cancelled(void *context)
{
    uint64_t address;
    MUST(cuCtxSetCurrent(context) == 0);
    pthread_cancel(pthread_self());
    MUST(cuMemAllocManaged(&address, GIB, 1) == CUDA_OUT_OF_MEMORY);
    MUST(cuMemAlloc_v2(&address, GIB) == CUDA_OUT_OF_MEMORY && cuMemAlloc_v2(&address, 64 * MIB) == 0);
    is_over = true;
    pthread_testcancel();
    return NULL;
}

static void cancelled_thread(void)
{
    pthread_t thread;
    void *result;
    pthread_create(&thread, NULL, call_while_cancelled, start_cuda());
    MUST(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED && is_over);
    check_cuda();
}

int main(int argc, char **argv)
{
#define SCENARIO(name) \
    {                  \
#name, name    \
    }
    static const struct {
        const char *name;
        void (*play)(void);
    } scenarios[] = {SCENARIO(fork_beside_a_thread),
                     SCENARIO(raw_fork),
                     SCENARIO(orphan),
                     SCENARIO(close_everything),
                     SCENARIO(dup2_over_everything),
                     SCENARIO(print_to_a_closed_stdout),
                     SCENARIO(exit_handler),
                     SCENARIO(cancelled_thread)};
    size_t i = 0;
    while (argc == 2 && i < COUNT_OF(scenarios) && strcmp(scenarios[i].name, argv[1]) != 0)
        i++;
    MUST(argc == 2 && i < COUNT_OF(scenarios));
    alarm(100);
    scenarios[i].play();
    return 0;
}
#endif
