/* The arithmetic of pacing, part by part. test_pacing.c tests the parts together. */
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>

#include "ledger/format.h"
#include "ledger/rate_limit.h"
#include "lib/compute/contention.h"
#include "lib/compute/estimate.h"
#include "lib/compute/tokens.h"
#include "unit.h"

#define START (1000 * SECOND)

struct worker {
    int64_t cost, ready, used, longest_pause;
};

/* Runs workers that always have more to launch. */
static void work(uint32_t share, struct worker *workers, size_t count, int64_t duration)
{
    struct ledger_gpu gpu = {0};
    for (size_t i = 0; i < count; i++)
        workers[i].ready = START;
    for (;;) {
        struct worker *next = workers;
        for (size_t i = 1; i < count; i++)
            next = workers[i].ready < next->ready ? &workers[i] : next;
        if (next->ready >= START + duration)
            return;
        struct rate_limit limit = {&gpu, share, (uint32_t)(next - workers), NULL, 0, false};
        int64_t quantum = rate_limit_quantum(limit, next->ready, next->cost, false);
        int64_t pause = rate_limit_book(limit, next->ready, quantum) - next->ready;
        next->longest_pause = pause > next->longest_pause ? pause : next->longest_pause;
        next->ready += (pause > 0 ? pause : 0) + quantum;
        next->used += quantum;
    }
}

TEST(the_share_holds_for_kernels_of_any_length)
{
    static const int64_t estimates[] = {10 * MICROSECOND, MILLISECOND, 100 * MILLISECOND};
    static const uint32_t shares[] = {100, 1000, 2500, 7500, 9900};
    FOR_EACH (cost, estimates)
        FOR_EACH (share, shares) {
            struct worker worker = {.cost = *cost};
            work(*share, &worker, 1, 100 * SECOND);
            assert_in_range(worker.used * SHARE_WHOLE / (100 * SECOND), *share - 1, *share + 25);
        }
}

TEST(pauses_between_short_kernels_are_short)
{
    struct worker worker = {.cost = 10 * MICROSECOND};
    work(2500, &worker, 1, SECOND);
    assert_int_equal(worker.longest_pause, 3 * MILLISECOND);
}

TEST(short_kernels_do_not_starve_beside_long_ones_of_the_same_quota)
{
    struct worker workers[] = {
        {.cost = 10 * MICROSECOND}, {.cost = 100 * MILLISECOND}, {.cost = MILLISECOND}};
    work(3000, workers, COUNT_OF(workers), 100 * SECOND);
    FOR_EACH (worker, workers)
        assert_in_range(worker->used, 9 * SECOND, 11 * SECOND);
}

TEST(idle_time_earns_the_stated_credit_and_no_more)
{
    struct ledger_gpu gpu = {0};
    struct rate_limit limit = {&gpu, 2500, 0, NULL, 0, false};
    int64_t free_of_charge = 0;
    while (rate_limit_book(limit, START, MILLISECOND) < START)
        free_of_charge += MILLISECOND;
    assert_int_equal(free_of_charge, RATE_CREDIT_MAX / 4);
}

TEST(a_light_service_never_waits)
{
    struct ledger_gpu gpu = {0};
    struct rate_limit limit = {&gpu, 2500, 0, NULL, 0, false};
    for (int64_t now = START; now < START + 10 * SECOND; now += 50 * MILLISECOND)
        for (int launch = 0; launch < 10; launch++)
            assert_true(rate_limit_book(limit, now, MILLISECOND) <= now);
}

TEST(a_wrong_estimate_is_charged_or_refunded)
{
    struct ledger_gpu gpu = {.paid_until = START};
    struct rate_limit limit = {&gpu, 2500, 0, NULL, 0, false};
    rate_limit_book(limit, START, MILLISECOND);
    rate_limit_correct(limit, START + SECOND, SECOND - MILLISECOND);
    assert_int_equal(gpu.paid_until, START + 4 * SECOND);
    rate_limit_correct(limit, START + SECOND, -SECOND / 2);
    assert_int_equal(gpu.paid_until, START + 2 * SECOND);
}

TEST(no_debt_makes_a_wait_longer_than_the_bound)
{
    struct ledger_gpu gpu = {0};
    struct rate_limit limit = {&gpu, 100, 1, NULL, 0, false};
    rate_limit_correct(limit, START, 3600 * SECOND);
    for (int64_t now = START; now < START + 100 * SECOND; now += 10 * SECOND) {
        assert_int_equal(rate_limit_book(limit, now, 3600 * SECOND), now + RATE_WAIT_MAX);
        assert_int_equal(rate_limit_book(limit, now, 3600 * SECOND), now + RATE_WAIT_MAX);
    }
}

TEST(timestamps_of_another_clock_count_for_nothing)
{
    static const int64_t foreign[] = {START + 100 * SECOND, START + 86400 * SECOND, INT64_MAX, 0, INT64_MIN};
    FOR_EACH (value, foreign) {
        struct ledger_gpu gpu = {
            .paid_until = *value, .capped_until = *value, .longest_cost = SECOND, .longest_until = *value};
        struct rate_limit limit = {&gpu, 2500, 1, NULL, 0, false};
        assert_false(rate_limit_has_neighbour(limit, START));
        assert_int_equal(rate_limit_quantum(limit, START, MICROSECOND, false), MILLISECOND);
        rate_limit_quantum(limit, START, 10 * MILLISECOND, false);
        assert_int_equal(gpu.longest_until, START + 80 * MILLISECOND);
        assert_int_equal(rate_limit_book(limit, START, MILLISECOND), START - RATE_CREDIT_MAX);
        gpu.paid_until = *value;
        rate_limit_correct(limit, START, MILLISECOND);
        assert_int_equal(gpu.paid_until, START - RATE_CREDIT_MAX + 3 * MILLISECOND);
    }
}

TEST(processes_in_different_time_namespaces_agree)
{
    struct ledger_gpu gpu = {.paid_until = START};
    struct rate_limit ahead = {&gpu, 2500, 0, NULL, 10 * SECOND, false},
                      behind = {&gpu, 2500, 1, NULL, -SECOND, false};
    rate_limit_note_neighbour(ahead, START + 10 * SECOND);
    assert_true(rate_limit_has_neighbour(behind, START - SECOND + CONTENTION_TIMEOUT));
    assert_false(rate_limit_has_neighbour(behind, START - SECOND + CONTENTION_TIMEOUT + 1));
    rate_limit_quantum(ahead, START + 10 * SECOND, 50 * MILLISECOND, false);
    assert_int_equal(rate_limit_quantum(behind, START - SECOND, 1, false), 50 * MILLISECOND);
    assert_int_equal(rate_limit_quantum(behind, START, 1, false), MILLISECOND);
    assert_int_equal(rate_limit_book(ahead, START + 10 * SECOND, MILLISECOND), START + 10 * SECOND);
    rate_limit_correct(ahead, START + 10 * SECOND, MILLISECOND);
    assert_int_equal(rate_limit_book(behind, START - SECOND, 1), START - SECOND + 8 * MILLISECOND);
}

static struct tokens racing_tokens;
static _Atomic int64_t refunded, refund_count;

static void refund_all(int signal_number)
{
    (void)signal_number;
    refunded += tokens_take_all(&racing_tokens);
    refund_count++;
}

/* A timer's signal stands for the worker thread. It lands between any two instructions, even on one core. */
TEST(a_launch_that_races_with_a_refund_does_not_restore_the_refunded_time)
{
    int64_t booked = 0, spent = 0;
    signal(SIGALRM, refund_all);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, NULL);
    while (refund_count < 500) {
        tokens_add(&racing_tokens, MILLISECOND);
        booked += MILLISECOND;
        while (tokens_try_spend(&racing_tokens, MICROSECOND))
            spent += MICROSECOND;
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    signal(SIGALRM, SIG_IGN);
    assert_int_equal(spent + refunded + tokens_take_all(&racing_tokens), booked);
}

static int64_t add_span(struct contention *contention, int64_t start, int64_t end)
{
    return contention_add_span(contention, (struct span){start, end}, 1);
}

TEST(parallel_streams_count_once)
{
    struct contention contention = {0};
    assert_int_equal(add_span(&contention, 100, 200), 100);
    assert_int_equal(add_span(&contention, 300, 400), 100);
    assert_int_equal(add_span(&contention, 120, 180), 0);
    assert_int_equal(add_span(&contention, 50, 450), 200);
    assert_int_equal(add_span(&contention, 500, 490), 0);
    for (int64_t start = 1000; start < 100000; start += 100)
        assert_int_equal(add_span(&contention, start, start + 50) + add_span(&contention, start, start + 60),
                         60);
}

/* The context has 2 ms of each cycle. Its clock is far from the host's, and 50 ppm fast. */
static double fraction_seen(int64_t cycle, unsigned launches_per_span, bool defers_probes)
{
    struct contention contention = {0};
    unsigned seed = 1;
    int64_t now = 0, span_start = 0;
    double sum = 0;
    enum {
        SPANS = 400
    };
    for (int spans = 0; spans < SPANS;) {
        now += 1250 * MICROSECOND + rand_r(&seed) % (2500 * MICROSECOND);
        bool is_prompt = now % cycle < 2 * MILLISECOND && !(defers_probes && spans % 2);
        int64_t stamp = (is_prompt ? now : now - now % cycle + cycle) + 10 * MICROSECOND,
                host = START + now - now / 20000;
        contention_add_probe(&contention, host - 5 * MICROSECOND, host, stamp);
        if (now - span_start > 200 * MILLISECOND) {
            contention_add_span(&contention, (struct span){span_start, now}, launches_per_span);
            sum += contention_own_fraction(&contention);
            span_start = now;
            spans++;
        }
    }
    return sum / SPANS;
}

TEST(probes_find_the_part_of_a_span_that_was_ours)
{
    assert_float_equal(fraction_seen(2 * MILLISECOND, 1000, false), 1, 0.001);
    assert_float_equal(fraction_seen(4 * MILLISECOND, 1000, false), 0.5, 0.035);
    assert_float_equal(fraction_seen(6 * MILLISECOND, 1000, false), 0.333, 0.035);
    assert_float_equal(fraction_seen(4 * MILLISECOND, 1, true), 0.5, 0.035);
}

TEST(clocks_that_drift_during_a_rest_are_no_neighbour)
{
    struct contention contention = {0};
    int64_t host = START;
    for (int64_t drift = 0; drift <= 100 * MICROSECOND; drift += 100 * MICROSECOND, host += 20 * SECOND)
        for (int i = 0; i < 130; i++, host += 14 * MILLISECOND)
            assert_true(contention_add_probe(&contention, host - 5 * MICROSECOND, host, host + drift));
}

/* A job with a small share sends few probes, and the clocks drift all the while. */
TEST(clocks_that_drift_between_rare_probes_are_no_neighbour)
{
    static const int64_t parts_per_million[] = {-100, 8, 100};
    FOR_EACH (ppm, parts_per_million) {
        struct contention contention = {0};
        for (int64_t host = START; host < START + 60 * SECOND; host += 150 * MILLISECOND)
            assert_true(contention_add_probe(&contention, host - 5 * MICROSECOND, host,
                                             host + host / 1000000 * *ppm));
    }
}

static void measure(struct estimate *cost, int64_t ns, bool is_noisy)
{
    estimates_update(&(struct launch){cost, cost->ns}, 1, ns, is_noisy);
}

TEST(an_estimate_follows_the_measurements)
{
    static struct estimate_table estimates;
    struct estimate *cost = estimate_find(&estimates, &estimates, 1);
    measure(cost, 900 * MICROSECOND, false);
    measure(cost, 100 * MICROSECOND, false);
    assert_int_equal(cost->state, ESTIMATE_KNOWN);
    assert_in_range(cost->ns, 99 * MICROSECOND, 100 * MICROSECOND);
    measure(cost, 2 * MILLISECOND, true); /* may be a neighbour's slice */
    assert_in_range(cost->ns, 110 * MICROSECOND, 200 * MICROSECOND);
    measure(cost, 50 * MILLISECOND, false);
    assert_in_range(cost->ns, 49 * MILLISECOND, 50 * MILLISECOND);
    assert_ptr_equal(estimate_find(&estimates, &estimates, 1), cost);
    assert_int_equal(estimate_find(&estimates, &estimates, 2)->state, ESTIMATE_NEW);
}

TEST(one_slow_launch_does_not_make_a_tiny_kernel_expensive)
{
    static struct estimate_table estimates;
    struct estimate *cost = estimate_find(&estimates, &estimates, 1);
    measure(cost, 5 * MICROSECOND, false);
    measure(cost, 5 * MICROSECOND, false);
    measure(cost, 150 * MICROSECOND, false);
    assert_in_range(cost->ns, 6 * MICROSECOND, 15 * MICROSECOND);
    for (int i = 0; i < 15; i++)
        measure(cost, 150 * MICROSECOND, false);
    assert_in_range(cost->ns, 140 * MICROSECOND, 150 * MICROSECOND);
}

TEST(a_flood_of_new_kernels_does_not_evict_an_expensive_one)
{
    static struct estimate_table estimates;
    measure(estimate_find(&estimates, &estimates, 0), SECOND, false);
    for (uint64_t shape = 1; shape < 100000; shape++)
        estimate_find(&estimates, &estimates, shape);
    assert_int_equal(estimate_find(&estimates, &estimates, 0)->state, ESTIMATE_MEASURED_ONCE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_share_holds_for_kernels_of_any_length),
        cmocka_unit_test(pauses_between_short_kernels_are_short),
        cmocka_unit_test(short_kernels_do_not_starve_beside_long_ones_of_the_same_quota),
        cmocka_unit_test(idle_time_earns_the_stated_credit_and_no_more),
        cmocka_unit_test(a_light_service_never_waits),
        cmocka_unit_test(a_wrong_estimate_is_charged_or_refunded),
        cmocka_unit_test(no_debt_makes_a_wait_longer_than_the_bound),
        cmocka_unit_test(timestamps_of_another_clock_count_for_nothing),
        cmocka_unit_test(processes_in_different_time_namespaces_agree),
        cmocka_unit_test(a_launch_that_races_with_a_refund_does_not_restore_the_refunded_time),
        cmocka_unit_test(parallel_streams_count_once),
        cmocka_unit_test(probes_find_the_part_of_a_span_that_was_ours),
        cmocka_unit_test(clocks_that_drift_during_a_rest_are_no_neighbour),
        cmocka_unit_test(clocks_that_drift_between_rare_probes_are_no_neighbour),
        cmocka_unit_test(an_estimate_follows_the_measurements),
        cmocka_unit_test(one_slow_launch_does_not_make_a_tiny_kernel_expensive),
        cmocka_unit_test(a_flood_of_new_kernels_does_not_evict_an_expensive_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
