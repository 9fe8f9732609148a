/* kills SEED SIGNALS: kills and stops tenants at random instructions, and prints figures as JSON.
 *
 * Each worker sets a timer that sends it the signal, which therefore lands wherever it happens to be running.
 * While a worker is stopped, a new process must get all its work done. An epoch has two halves: in the first
 * the workers create, replace and remove the ledger, and in the second they fight over the quota. */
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
    NEWCOMER = WORKERS,
    FIRST_HALF_SIGNALS = 8,
    SECOND_HALF_SIGNALS = 24,
    PATIENCE_SECONDS = 60,
};

/* Where a worker is: in an act, or in one of these. */
enum {
    AT_OPENING = ACT_COUNT,
    AT_REPLACING,
    AT_REMOVING,
    AT_STARTING,
    AT_OTHER,
    AT_REST,
    PLACES
};
static const char *const place_names[] = {"open_or_create", "replace", "remove", "start", "other"};

static struct {
    struct commons commons;
    atomic_bool is_first_half, must_rest;
    _Atomic int64_t longest_ns;
    _Atomic uint64_t meddled[3];
    struct {
        _Atomic uint32_t place, continuations;
    } workers[WORKERS + 1];
} * shared;

static uint64_t seed, births, signals, stops, checks, landed[PLACES];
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
            give_up("this kernel has no /proc/self/schedstat");
        strtoull(text, &end, 10);
        int64_t runnable = strtoll(end, NULL, 10);
        if (runnable == before)
            return now - runnable;
        before = runnable;
        now = clock_ns(CLOCK_MONOTONIC);
    }
}

static void do_timed(uint32_t place, uint64_t *dice)
{
    uint32_t continuations = shared->workers[self].continuations;
    int64_t start = own_time();
    shared->workers[self].place = place;
    if (place < ACT_COUNT) {
        tenant_act(place, dice);
    } else if (place == AT_STARTING) {
        tenant_start(&shared->commons);
        tenant_take_a_little(roll(dice, STRESS_GPUS));
    } else {
        shared->meddled[place - AT_OPENING] += meddle_with_ledger(place - AT_OPENING);
    }
    shared->workers[self].place = AT_OTHER;
    int64_t took = own_time() - start, longest = shared->longest_ns;
    while (continuations == shared->workers[self].continuations && took > longest &&
           !atomic_compare_exchange_weak(&shared->longest_ns, &longest, took)) {
    }
}

static timer_t set_alarm(uint64_t *dice)
{
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = roll(dice, 2) ? SIGKILL : SIGSTOP};
    uint32_t span = 50 * MICROSECOND << roll(dice, shared->is_first_half ? 6 : 7);
    struct itimerspec when = {.it_value.tv_nsec = 1 + roll(dice, span)};
    if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0 || timer_settime(timer, 0, &when, NULL) != 0)
        give_up("no timer");
    return timer;
}

static void work(uint64_t *dice)
{
    uint64_t alarm_dice = new_dice(*dice, 1);
    bool has_started = !shared->is_first_half && roll(dice, 8); /* or most would die before their first act */
    if (has_started)
        do_timed(AT_STARTING, dice);
    for (uint32_t chores = shared->is_first_half ? roll(dice, 12) : 0;;) {
        uint32_t continuations = shared->workers[self].continuations;
        timer_t timer = set_alarm(&alarm_dice);
        while (!shared->must_rest && continuations == shared->workers[self].continuations) {
            if (chores && shared->is_first_half) {
                chores--;
                do_timed(AT_OPENING + roll(dice, 3), dice);
            } else if (!has_started) {
                do_timed(AT_STARTING, dice);
                has_started = true;
            } else if (!shared->is_first_half) {
                do_timed(tenant_choose(dice), dice);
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

static pid_t spawn(int number, uint64_t *dice)
{
    *dice = new_dice(seed, ++births);
    shared->workers[number].place = AT_OTHER;
    pid_t pid = fork();
    if (pid < 0)
        give_up("cannot fork");
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        self = number;
        schedstat = open("/proc/self/schedstat", O_RDONLY | O_CLOEXEC);
    }
    return pid;
}

static void start_worker(int number)
{
    uint64_t dice;
    workers[number].is_stopped = false;
    if ((workers[number].pid = spawn(number, &dice)) == 0)
        work(&dice);
}

static void send_a_newcomer(void)
{
    uint64_t dice;
    pid_t pid = spawn(NEWCOMER, &dice);
    if (pid == 0) {
        alarm(PATIENCE_SECONDS);
        do_timed(AT_STARTING, &dice);
        for (int i = 0; i < 16 && !shared->is_first_half; i++)
            do_timed(tenant_choose(&dice), &dice);
        _exit(0);
    }
    int status;
    if (waitpid(pid, &status, 0) != pid || status != 0)
        give_up("beside a stopped process, a new one hung or failed (status %#x)", status);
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
    alarm(2 * PATIENCE_SECONDS);
    pid_t pid = waitpid(-1, &status, WUNTRACED);
    while (number < WORKERS && workers[number].pid != pid)
        number++;
    bool is_stopped = WIFSTOPPED(status), is_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    if (number == WORKERS || (status != 0 && !is_stopped && !is_killed))
        give_up("a worker ended with status %#x", status);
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

/* Leaves every worker dead, or stopped between two acts. */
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

/* One worker at a time stays stopped while the others go on, so that it wakes up to a changed world. */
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
    /* A duplicate is never refused, and is charged after the call. So only descriptors keep this promise. */
    for (uint32_t gpu = 0; gpu < FIRST_DUP_GPU; gpu++)
        if (driver_peak(gpu) > expected_limit())
            give_up("%s: GPU %u has held %" PRIu64 " bytes, more than the limit", when, gpu,
                    driver_peak(gpu));
    return check_counts(&shared->commons, when);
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
    commons_empty_post(&shared->commons);
    if (check("with everyone dead"))
        give_up("the simulator still holds memory");
    hold_ledger(false);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        give_up("usage: kills SEED SIGNALS");
    seed = strtoull(argv[1], NULL, 10);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    commons_open(&shared->commons);
    while (signals < strtoull(argv[2], NULL, 10))
        play_epoch();

    printf("{\"signals\": %" PRIu64 ", \"stops\": %" PRIu64 ", \"checks\": %" PRIu64
           ", \"longest_ms\": %.2f, "
           "\"peak_mib\": %.2f, \"replaced\": %" PRIu64 ", \"removed\": %" PRIu64 ", \"landed_in\": {",
           signals, stops, checks, (double)shared->longest_ns / MILLISECOND,
           (double)driver_peak(0) / (1 << 20), shared->meddled[1], shared->meddled[2]);
    for (int place = 0; place < AT_REST; place++)
        printf("%s\"%s\": %" PRIu64, place ? ", " : "",
               place < ACT_COUNT ? act_names[place] : place_names[place - ACT_COUNT], landed[place]);
    printf("}}\n");
    return 0;
}
