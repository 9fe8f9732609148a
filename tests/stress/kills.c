/* kills SEED SIGNALS: kills and stops workers at random instructions, and prints figures as JSON.
 *
 * Each worker sets a timer that sends it the signal, which therefore lands wherever it happens to be running.
 * While a worker is stopped, a new process must get all its work done. An epoch has two halves: in the first
 * the workers create, replace and remove the ledger, and in the second they compete for the quota. */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "util.h"
#include "util/clock.h"

enum {
    WORKERS = 4,
    NEW_PROCESS = WORKERS,
    FIRST_HALF_SIGNALS = 8,
    SECOND_HALF_SIGNALS = 24,
    TIMEOUT_SECONDS = 60,
};

/* Where a worker is: in an operation, or in one of these. */
enum {
    AT_OPENING = OP_COUNT,
    AT_REPLACING,
    AT_REMOVING,
    AT_STARTING,
    AT_OTHER,
    AT_REST,
    PLACES
};
static const char *const place_names[] = {"open_or_create", "replace", "remove", "start", "other"};

static struct {
    struct shared_state shared_state;
    atomic_bool is_first_half, must_rest;
    _Atomic int64_t longest_ns;
    _Atomic uint64_t lifecycle_steps[3];
    struct {
        _Atomic uint32_t place, continuations;
    } workers[WORKERS + 1];
} * shared;

static uint64_t seed, started, signals, stops, checks, landed[PLACES];
static struct {
    pid_t pid;
    bool is_stopped;
} workers[WORKERS];

static int self, schedstat;

/* A clock that stands still while this process waits for a core, so that other work cannot move it. */
static int64_t own_time(void)
{
    for (int64_t before = -1, now = 0;;) {
        char text[96] = "", *end;
        if (pread(schedstat, text, sizeof text - 1, 0) <= 0)
            die("this kernel has no /proc/self/schedstat");
        strtoull(text, &end, 10);
        int64_t runnable = strtoll(end, NULL, 10);
        if (runnable == before)
            return now - runnable;
        before = runnable;
        now = clock_ns(CLOCK_MONOTONIC);
    }
}

static void do_timed(uint32_t place, uint64_t *rng)
{
    uint32_t continuations = shared->workers[self].continuations;
    int64_t start = own_time();
    shared->workers[self].place = place;
    if (place < OP_COUNT) {
        workload_run(place, rng);
    } else if (place == AT_STARTING) {
        workload_start(&shared->shared_state);
        workload_allocate_once(random_below(rng, STRESS_GPUS), 64 << 10);
    } else {
        shared->lifecycle_steps[place - AT_OPENING] += ledger_lifecycle_step(place - AT_OPENING);
    }
    shared->workers[self].place = AT_OTHER;
    int64_t took = own_time() - start, longest = shared->longest_ns;
    while (continuations == shared->workers[self].continuations && took > longest &&
           !atomic_compare_exchange_weak(&shared->longest_ns, &longest, took)) {
    }
}

static timer_t set_alarm(uint64_t *rng)
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL,
                             .sigev_signo = random_below(rng, 2) ? SIGKILL : SIGSTOP};
    uint32_t span = 50 * MICROSECOND << random_below(rng, shared->is_first_half ? 6 : 7);
    struct itimerspec when = {.it_value.tv_nsec = 1 + random_below(rng, span)};
    if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 || timer_settime(timer, 0, &when, NULL) != 0)
        die("no timer");
    return timer;
}

static void work(uint64_t *rng)
{
    uint64_t alarm_dice = rng_seed(*rng, 1);
    bool has_started =
        !shared->is_first_half && random_below(rng, 8); /* or most would die before their first operation */
    if (has_started)
        do_timed(AT_STARTING, rng);
    for (uint32_t chores = shared->is_first_half ? random_below(rng, 12) : 0;;) {
        uint32_t continuations = shared->workers[self].continuations;
        timer_t timer = set_alarm(&alarm_dice);
        while (!shared->must_rest && continuations == shared->workers[self].continuations) {
            if (chores && shared->is_first_half) {
                chores--;
                do_timed(AT_OPENING + random_below(rng, 3), rng);
            } else if (!has_started) {
                do_timed(AT_STARTING, rng);
                has_started = true;
            } else if (!shared->is_first_half) {
                do_timed(workload_choose(rng), rng);
            } else {
                _exit(0); /* or the ledger would never be idle again */
            }
        }
        timer_delete(timer);
        if (shared->must_rest) {
            shared->workers[self].place = AT_REST;
            raise(SIGSTOP);
            shared->workers[self].place = AT_OTHER;
        }
    }
}

static pid_t spawn(int number, uint64_t *rng)
{
    *rng = rng_seed(seed, ++started);
    shared->workers[number].place = AT_OTHER;
    pid_t pid = fork();
    if (pid < 0)
        die("cannot fork");
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        self = number;
        schedstat = open("/proc/self/schedstat", O_RDONLY | O_CLOEXEC);
    }
    return pid;
}

static void start_worker(int number)
{
    uint64_t rng;
    workers[number].is_stopped = false;
    if ((workers[number].pid = spawn(number, &rng)) == 0)
        work(&rng);
}

static void send_a_newcomer(void)
{
    uint64_t rng;
    pid_t pid = spawn(NEW_PROCESS, &rng);
    if (pid == 0) {
        alarm(TIMEOUT_SECONDS);
        do_timed(AT_STARTING, &rng);
        for (int i = 0; i < 16 && !shared->is_first_half; i++)
            do_timed(workload_choose(&rng), &rng);
        _exit(0);
    }
    int status;
    if (waitpid(pid, &status, 0) != pid || status != 0)
        die("beside a stopped process, a new one hung or failed (status %#x)", status);
}

static void resume(int number)
{
    shared->workers[number].continuations++;
    workers[number].is_stopped = false;
    kill(workers[number].pid, SIGCONT);
}

/* Waits for a worker to stop or end, and returns its number. */
static int next_event(void)
{
    int status, number = 0;
    alarm(2 * TIMEOUT_SECONDS);
    pid_t pid = waitpid(-1, &status, WUNTRACED);
    while (number < WORKERS && workers[number].pid != pid)
        number++;
    bool is_stopped = WIFSTOPPED(status), is_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (number == WORKERS || (status != 0 && !is_stopped && !is_killed))
        die("a worker ended with status %#x", status);
    uint32_t place = shared->workers[number].place;
    workers[number].is_stopped = is_stopped;
    workers[number].pid = is_stopped ? pid : 0;
    if (status != 0 && place != AT_REST) {
        signals++;
        stops += is_stopped;
        landed[place]++;
        if (is_stopped)
            send_a_newcomer();
    }
    return number;
}

/* Leaves every worker dead, or stopped between two operations. */
static void bring_to_rest(void)
{
    shared->must_rest = true;
    for (int number = 0; number < WORKERS; number++)
        while (workers[number].pid &&
               !(workers[number].is_stopped && shared->workers[number].place == AT_REST)) {
            if (workers[number].is_stopped)
                resume(number);
            next_event();
        }
    shared->must_rest = false;
}

/* One worker at a time stays stopped while the others go on, so that it resumes with stale values. */
static void play_half(bool is_first)
{
    shared->is_first_half = is_first;
    for (int number = 0; number < WORKERS; number++)
        (workers[number].pid ? resume : start_worker)(number);
    int sleeper = -1;
    for (uint64_t goal = signals + (is_first ? FIRST_HALF_SIGNALS : SECOND_HALF_SIGNALS); signals < goal;) {
        int number = next_event();
        if (!workers[number].pid) {
            start_worker(number);
            continue;
        }
        if (sleeper >= 0)
            resume(sleeper);
        sleeper = number;
    }
    bring_to_rest();
}

static void kill_all(void)
{
    for (int number = 0; number < WORKERS; number++)
        if (workers[number].pid && kill(workers[number].pid, SIGKILL) == 0 &&
            waitpid(workers[number].pid, NULL, 0) > 0)
            workers[number].pid = 0;
}

static uint64_t check(const char *when)
{
    checks++;
    /* A duplicate is never refused, and is charged after the call. So only descriptors stay within the limit.
     */
    for (uint32_t gpu = 0; gpu < FIRST_DUP_GPU; gpu++)
        if (driver_peak(gpu) > expected_limit())
            die("%s: GPU %u has held %" PRIu64 " bytes, more than the limit", when, gpu, driver_peak(gpu));
    return check_counts(&shared->shared_state, when);
}

static void play_epoch(void)
{
    play_half(true);
    hold_ledger(true);
    check("after the ledger was fought over");
    play_half(false);
    check("after the quota was fought over");
    kill_all();
    check("with descriptors alone");
    shared_state_drain(&shared->shared_state);
    if (check("with everyone dead"))
        die("the simulator still holds memory");
    hold_ledger(false);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        die("usage: kills SEED SIGNALS");
    seed = strtoull(argv[1], NULL, 10);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    shared_state_open(&shared->shared_state);
    while (signals < strtoull(argv[2], NULL, 10))
        play_epoch();
    /* Random sizes add up to the limit exactly only by chance. */
    uint64_t peak = driver_peak(0);
    workload_start(&shared->shared_state);
    if (!workload_allocate_once(0, expected_limit()))
        die("the whole limit is not available at the end");

    printf("{\"signals\": %" PRIu64 ", \"stops\": %" PRIu64 ", \"checks\": %" PRIu64
           ", \"longest_ms\": %.2f, "
           "\"peak_mib\": %.2f, \"replaced\": %" PRIu64 ", \"removed\": %" PRIu64 ", \"landed_in\": {",
           signals, stops, checks, (double)shared->longest_ns / MILLISECOND, (double)peak / (1 << 20),
           shared->lifecycle_steps[1], shared->lifecycle_steps[2]);
    for (int place = 0; place < AT_REST; place++)
        printf("%s\"%s\": %" PRIu64, place ? ", " : "",
               place < OP_COUNT ? op_names[place] : place_names[place - OP_COUNT], landed[place]);
    printf("}}\n");
    return 0;
}
