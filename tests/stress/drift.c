/* drift SEED OPERATIONS forks|threads: random operations from many threads and processes, with figures as
 * JSON. Every thousand operations all threads pause and the count is checked. With "forks", threads also fork
 * and exec while the others act. */
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "util.h"

enum {
    PROCESSES = 5,
    THREADS = 4,
    OPS_PER_ROUND = 50, /* of one thread, between two checks */
    ACTS_PER_FORK = 400,
    FORKS_PER_EXEC = 4,
    TIMEOUT_SECONDS = 120,
    SHARED_FD = 100, /* survives exec */
};

struct thread {
    uint64_t rng;
    int acts_left;
};

static struct {
    struct shared_state shared_state;
    bool may_fork;
    _Atomic uint64_t forks, execs;
    struct thread threads[PROCESSES][THREADS];
} * shared;

static char *again[] = {"/proc/self/exe", NULL, NULL};

static void fork_or_exec(uint64_t *rng)
{
    uint64_t childs_dice = rng_seed(*rng, 0);
    if (random_below(rng, FORKS_PER_EXEC + 1) == 0) {
        shared->execs++;
        execv(again[0], again);
        die("cannot exec");
    }
    shared->forks++;
    if (fork() != 0)
        return;
    /* It keeps its parent's descriptors, and with them the parent's memory. */
    workload_start(&shared->shared_state);
    for (int i = 0; i < 20; i++)
        workload_run(workload_choose(&childs_dice), &childs_dice);
    if (random_below(&childs_dice, 2))
        execl("/bin/true", "true", NULL);
    _exit(0);
}

static void *take_turn(void *argument)
{
    struct thread *thread = argument;
    while (thread->acts_left-- > 0) {
        if (random_below(&thread->rng, ACTS_PER_FORK) == 0 && shared->may_fork)
            fork_or_exec(&thread->rng);
        else
            workload_run(workload_choose(&thread->rng), &thread->rng);
    }
    return NULL;
}

static void work(char *number)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    again[1] = number;
    workload_start(&shared->shared_state);
    for (;;) {
        pthread_t threads[THREADS];
        for (int i = 0; i < THREADS; i++)
            if (pthread_create(&threads[i], NULL, take_turn, &shared->threads[*number - '0'][i]) != 0)
                die("cannot start a thread");
        for (int i = 0; i < THREADS; i++)
            pthread_join(threads[i], NULL);
        for (int status; wait(&status) > 0;)
            if (status != 0)
                die("a forked child ended with status %#x", status);
        raise(SIGSTOP);
    }
}

static pid_t start_process(int number)
{
    pid_t pid = fork();
    if (pid < 0)
        die("cannot fork");
    if (pid == 0)
        work((char[]){(char)('0' + number), '\0'});
    return pid;
}

static void play_turn(pid_t pids[PROCESSES])
{
    alarm(TIMEOUT_SECONDS);
    for (int number = 0; number < PROCESSES; number++) {
        for (int i = 0; i < THREADS; i++)
            shared->threads[number][i].acts_left = OPS_PER_ROUND;
        if (pids[number])
            kill(pids[number], SIGCONT);
        else
            pids[number] = start_process(number);
    }
    for (int number = 0, status = 0; number < PROCESSES; number++)
        if (waitpid(pids[number], &status, WUNTRACED) < 0 || !WIFSTOPPED(status))
            die("a process ended with status %#x", status);
}

static uint64_t acts_done(void)
{
    uint64_t sum = 0;
    for (int op = 0; op < OP_COUNT; op++)
        sum += shared->shared_state.done[op];
    return sum;
}

static void supervise(uint64_t seed, uint64_t operations)
{
    pid_t pids[PROCESSES] = {0};
    uint64_t checks = 0;
    shared_state_open(&shared->shared_state);
    for (int number = 0; number < PROCESSES * THREADS; number++)
        shared->threads[number / THREADS][number % THREADS].rng = rng_seed(seed, number);
    while (acts_done() < operations) {
        char when[48];
        play_turn(pids);
        snprintf(when, sizeof when, "at check %" PRIu64, ++checks);
        check_counts(&shared->shared_state, when);
    }
    for (int number = 0; number < PROCESSES; number++)
        if (kill(pids[number], SIGKILL) == 0)
            waitpid(pids[number], NULL, 0);
    shared_state_drain(&shared->shared_state);
    if (check_counts(&shared->shared_state, "at the end"))
        die("the simulator still holds memory");

    printf("{\"operations\": %" PRIu64 ", \"checks\": %" PRIu64 ", \"forks\": %" PRIu64
           ", \"execs\": %" PRIu64 ", \"succeeded_of\": {",
           acts_done(), checks, shared->forks, shared->execs);
    for (int op = 0; op < OP_COUNT; op++)
        printf("%s\"%s\": [%" PRIu64 ", %" PRIu64 "]", op ? ", " : "", op_names[op],
               shared->shared_state.succeeded[op], shared->shared_state.done[op]);
    printf("}}\n");
}

int main(int argc, char **argv)
{
    if (argc == 4 && (dup2((int)syscall(SYS_memfd_create, "drift", 0), SHARED_FD) < 0 ||
                      ftruncate(SHARED_FD, sizeof *shared) != 0))
        die("no shared memory");
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, SHARED_FD, 0);
    if (shared == MAP_FAILED)
        die("usage: drift SEED OPERATIONS forks|threads");
    if (argc == 2)
        work(argv[1]);
    shared->may_fork = strcmp(argv[3], "forks") == 0;
    supervise(strtoull(argv[1], NULL, 10), strtoull(argv[2], NULL, 10));
    return 0;
}
