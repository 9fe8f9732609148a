/* The queue for turns, with real locks on a scratch directory and a clock that the test advances. */
#include <stdlib.h>
#include <unistd.h>

#include "lib/priority/turn.h"
#include "unit.h"
#include "util/filelock.h"

enum {
    CONTEXTS = 4
};

static const struct gpu_id the_gpu = {.uuid = {1}}, another_gpu = {.uuid = {2}};
static char folder[256];
static int64_t now, overlap, gap;

static struct context {
    struct notices notices;
    struct turn turn;
    int64_t wakes_at, gpu_time, waiting_since, longest_wait;
    int64_t busy_for, period; /* it has work for this long in each period */
    bool is_present;
} contexts[CONTEXTS];

static int set_up(void **state)
{
    (void)state;
    const char *root = getenv("TMPDIR");
    str_format(folder, sizeof folder, "%s/gpuquota-unit-XXXXXX", root ? root : "/tmp");
    now = 1000 * SECOND;
    return mkdtemp(folder) ? 0 : -1;
}

static void kill_context(struct context *context)
{
    if (context->notices.directory_fd > 0)
        close(context->notices.directory_fd);
    *context = (struct context){0};
}

static int tear_down(void **state)
{
    (void)state;
    FOR_EACH (context, contexts)
        kill_context(context);
    return rmdir(folder);
}

static void start(int count)
{
    for (int i = 0; i < count; i++)
        contexts[i] = (struct context){.notices = {.gpu = &the_gpu, .directory = folder, .control_fd = -1},
                                       .wakes_at = now + i * MILLISECOND,
                                       .busy_for = SECOND,
                                       .period = SECOND,
                                       .is_present = true};
}

/* Lets time pass, and notes who could run in it. */
static void pass(int64_t duration)
{
    const int64_t step = 100 * MICROSECOND;
    overlap = gap = 0;
    FOR_EACH (context, contexts) {
        context->gpu_time = context->longest_wait = 0;
        context->waiting_since = now;
    }
    for (int64_t end = now + duration; now < end; now += step) {
        int running = 0;
        FOR_EACH (context, contexts) {
            if (!context->is_present)
                continue;
            bool is_busy = now % context->period < context->busy_for;
            if (now >= context->wakes_at)
                context->wakes_at = now + turn_update(&context->turn, &context->notices, now, is_busy);
            if (!turn_must_wait(&context->turn)) {
                context->waiting_since = now;
                context->gpu_time += is_busy ? step : 0;
                running += is_busy;
            } else if (now - context->waiting_since > context->longest_wait) {
                context->longest_wait = now - context->waiting_since;
            }
        }
        overlap += running > 1 ? step : 0;
        gap += running == 0 ? step : 0;
    }
}

TEST(a_context_alone_never_waits)
{
    start(1);
    pass(SECOND);
    assert_int_equal(contexts[0].gpu_time, SECOND);
}

TEST(contexts_take_equal_turns_one_at_a_time)
{
    start(CONTEXTS);
    pass(SECOND);
    pass(10 * SECOND);
    assert_int_equal(overlap, 0);
    assert_in_range(gap, 0, 100 * MILLISECOND);
    FOR_EACH (context, contexts) {
        assert_in_range(context->gpu_time, 2400 * MILLISECOND, 2550 * MILLISECOND);
        assert_in_range(context->longest_wait, 3 * TURN_LENGTH, 3 * TURN_LENGTH + 5 * MILLISECOND);
    }
}

static void assert_recovery(bool is_killed)
{
    for (int64_t moment = 0; moment < 3 * TURN_LENGTH; moment += 7 * MILLISECOND) {
        start(3);
        pass(300 * MILLISECOND + moment);
        contexts[0].is_present = false;
        if (is_killed)
            kill_context(&contexts[0]);
        pass(200 * MILLISECOND);
        assert_in_range(gap, 0, is_killed ? 10 * MILLISECOND : 90 * MILLISECOND);
        pass(SECOND);
        assert_in_range(gap + overlap, 0, 10 * MILLISECOND);
        contexts[0].is_present = !is_killed;
        pass(SECOND);
        assert_true(is_killed || contexts[0].gpu_time > 250 * MILLISECOND);
        FOR_EACH (context, contexts)
            kill_context(context);
    }
}

TEST(a_killed_context_holds_nobody_up)
{
    assert_recovery(true);
}

TEST(a_stopped_context_is_passed_over_and_can_come_back)
{
    assert_recovery(false);
}

TEST(a_light_load_takes_no_turns)
{
    start(2);
    contexts[1].period = 20 * MILLISECOND;
    contexts[1].busy_for = 11 * MILLISECOND;
    pass(2 * SECOND);
    assert_int_equal(contexts[0].longest_wait + contexts[1].longest_wait, 0);
}

TEST(a_context_without_work_gives_up_its_turn)
{
    start(2);
    contexts[1].busy_for = 100 * MILLISECOND;
    pass(5 * SECOND);
    assert_in_range(gap, 0, 100 * MILLISECOND);
    assert_true(contexts[0].gpu_time > 4500 * MILLISECOND);
}

TEST(each_gpu_has_a_queue_of_its_own)
{
    start(2);
    contexts[1].notices.gpu = &another_gpu;
    pass(SECOND);
    assert_int_equal(overlap, SECOND);
}

TEST(a_crowd_of_stopped_processes_delays_a_turn_only_so_long)
{
    struct notices stopped[100];
    for (size_t i = 0; i < COUNT_OF(stopped); i++) {
        stopped[i] = (struct notices){.gpu = &the_gpu, .control_fd = -1, .directory = folder};
        notice_post(&stopped[i], SUBJECT_TICKET, now - (int64_t)(i + 1) * 100 * MICROSECOND);
    }
    start(1);
    pass(5 * SECOND);
    assert_in_range(contexts[0].longest_wait, SECOND, TURN_WAIT_MAX + 10 * MILLISECOND);
    FOR_EACH (notices, stopped)
        close(notices->directory_fd);
}

TEST(a_lock_on_the_whole_directory_is_no_ticket)
{
    int fd = open(folder, O_RDONLY);
    assert_int_equal(fcntl(fd, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK}), 0);
    start(1);
    pass(SECOND);
    assert_int_equal(contexts[0].longest_wait, 0);
    close(fd);
}

#define TURN_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TURN_TEST(a_context_alone_never_waits),
        TURN_TEST(contexts_take_equal_turns_one_at_a_time),
        TURN_TEST(a_killed_context_holds_nobody_up),
        TURN_TEST(a_stopped_context_is_passed_over_and_can_come_back),
        TURN_TEST(a_light_load_takes_no_turns),
        TURN_TEST(a_context_without_work_gives_up_its_turn),
        TURN_TEST(each_gpu_has_a_queue_of_its_own),
        TURN_TEST(a_crowd_of_stopped_processes_delays_a_turn_only_so_long),
        TURN_TEST(a_lock_on_the_whole_directory_is_no_ticket),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
