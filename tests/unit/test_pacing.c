/* The whole compute module, on the virtual clock and GPU of virtual_gpu.h. Shares are checked from both
 * sides. Each test prints the hash of its schedule: a refactoring must leave those lines as they are. */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "ledger/snapshot.h"
#include "lib/compute/compute.h"
#include "unit.h"
#include "virtual_gpu.h"

#define KERNEL(number) ((void *)(uintptr_t)(0x1000 * (number)))
#define STREAM virtual_stream(1)
#define PERCENT (SHARE_WHOLE / 100)

static const struct gpu_id the_gpu = {.size = 16 * GIB};
static char folder[256];

/* Quotas */

struct quota {
    struct ledger ledger;
    struct quota *outer;
};

static struct quota quotas[3];
static size_t quota_count;

static struct quota *add_quota(struct limits limits, struct quota *outer)
{
    char path[300];
    struct error error;
    struct quota *quota = &quotas[quota_count];
    str_format(path, sizeof path, "%s/%zu.ledger", folder, quota_count++);
    struct ledger_params params = {.limits = &limits, .parent = "", .mode = 0600};
    assert_true(ledger_open(&quota->ledger, (struct ledger_location){.path = path}, &params, &error));
    assert_int_equal(ledger_add_gpu(&quota->ledger, &the_gpu), 0);
    assert_true(ledger_prepare_rows(&quota->ledger, 0, &error));
    quota->outer = outer;
    return quota;
}

static struct quota *share_of(uint32_t percent)
{
    return add_quota((struct limits){.compute = percent * PERCENT}, NULL);
}

static void set_share(struct quota *quota, uint32_t percent)
{
    assert_true(
        ledger_change_limits(&quota->ledger, &(struct limits){.compute = percent * PERCENT}, LIMITS_UPDATE));
}

struct counters {
    int64_t gpu_ns, wait_ns;
};

static struct counters counters_of(const struct quota *quota)
{
    struct quota_snapshot snapshot;
    struct error error;
    assert_true(snapshot_read(&snapshot, (struct ledger_location){.path = quota->ledger.path},
                              &(struct ctl_file){.fd = -1}, 0, &error));
    struct counters counters = {(int64_t)snapshot.gpus[0].gpu_ns, (int64_t)snapshot.gpus[0].wait_ns};
    snapshot_free(&snapshot);
    return counters;
}

static int set_up(void **state)
{
    (void)state;
    const char *root = getenv("TMPDIR");
    str_format(folder, sizeof folder, "%s/gpuquota-unit-XXXXXX", root ? root : "/tmp");
    virtual_start();
    return mkdtemp(folder) ? 0 : -1;
}

static int tear_down(void **state)
{
    (void)state;
    print_message("schedule %016" PRIx64 "\n", virtual_schedule_hash());
    virtual_stop();
    for (; quota_count > 0; quota_count--) {
        unlink(quotas[quota_count - 1].ledger.path);
        ledger_close(&quotas[quota_count - 1].ledger);
    }
    return rmdir(folder);
}

/* Processes. This stands in for the runtime, which would need a driver. */

struct process {
    struct quota *quota;
    void (*step)(int64_t); /* is called for ever */
    int64_t parameter;
};

const struct module *const modules[] = {&compute_module, NULL};

static struct hierarchy hierarchy;
static struct gpu gpu;
static struct ledger_slot slot;
static struct account account = {.gpu = &gpu};

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
struct hierarchy *__wrap_runtime_hierarchy(void);
struct hierarchy *__wrap_runtime_hierarchy(void)
{
    return &hierarchy;
}

struct account *__wrap_runtime_account_for_gpu(const uint8_t uuid[16], struct error *error);
struct account *__wrap_runtime_account_for_gpu(const uint8_t uuid[16], struct error *error)
{
    (void)uuid;
    (void)error;
    return &account;
}
// NOLINTEND(bugprone-reserved-identifier)

static void run_process(const void *argument)
{
    struct process process = *(const struct process *)argument;
    gpu.id = the_gpu;
    for (struct quota *quota = process.quota; quota; quota = quota->outer) {
        hierarchy.levels[hierarchy.depth++] = quota->ledger;
        account.levels[account.depth++] = (struct level){.ledger = &quota->ledger, .slot = &slot};
    }
    for (;;)
        process.step(process.parameter);
}

/* Returns its context. */
static int start(struct quota *quota, void (*step)(int64_t), int64_t parameter)
{
    slot.slot_index = (slot.slot_index + 1) % 8;
    return virtual_spawn(run_process, &(struct process){quota, step, parameter});
}

/* Loads. These call the module as the CUDA hooks do. */

static void launch_shaped(void *code, uint64_t shape, CUstream stream, int64_t duration)
{
    int64_t slice = compute_slice_for_share(&gpu); /* as lib/priority does */
    virtual_set_slice(slice);
    compute_note_slice(&gpu, slice);
    struct stream_state *state = compute_may_be_on() ? compute_before_launch(code, shape, stream) : NULL;
    if (duration > 0)
        virtual_launch(stream, duration);
    if (state)
        compute_after_launch(state, duration > 0);
}

/* A duration of 0 is a launch that the driver refuses. */
static void launch(void *code, CUstream stream, int64_t duration)
{
    launch_shaped(code, 1, stream, duration);
}

static void rest(void)
{
    virtual_sleep(3600 * SECOND);
}

static int64_t elapsed(void)
{
    return virtual_now() - VIRTUAL_START;
}

static void steady(int64_t duration)
{
    launch(KERNEL(1), STREAM, duration);
}

static void on_the_legacy_stream(int64_t duration)
{
    launch(KERNEL(1), virtual_stream(0), duration);
}

static void awaited(int64_t duration)
{
    steady(duration);
    virtual_synchronize();
}

static void graphs(int64_t duration)
{
    launch_shaped(KERNEL(1), 0, STREAM, duration);
}

static void long_and_short(int64_t duration)
{
    awaited(duration);
    awaited(20 * MICROSECOND);
}

static void always_new(int64_t duration)
{
    static uintptr_t count;
    launch(KERNEL(++count), STREAM, duration);
}

static void always_new_and_awaited(int64_t duration)
{
    always_new(duration);
    virtual_synchronize();
}

static void two_streams(int64_t duration)
{
    steady(duration);
    launch(KERNEL(1), virtual_stream(2), duration);
}

static void two_streams_awaited(int64_t duration)
{
    two_streams(duration);
    virtual_synchronize();
}

static void one_kernel_long_and_short_in_parallel(int64_t duration)
{
    steady(duration);
    launch(KERNEL(1), virtual_stream(2), MICROSECOND);
    virtual_synchronize();
}

static void training_step(int64_t duration)
{
    for (int layer = 0; layer < 200; layer++)
        launch(KERNEL(1 + layer % 10), STREAM, duration * (1 + layer % 10) / 5);
    virtual_synchronize();
    virtual_sleep(MILLISECOND);
}

static void grows_after_a_second(int64_t duration)
{
    steady(elapsed() < SECOND ? 100 * MICROSECOND : duration);
}

static void last_of_a_loop_grows(int64_t duration)
{
    for (int i = 0; i < 4; i++) {
        steady(3 * MICROSECOND);
        virtual_sleep(70 * MICROSECOND);
    }
    launch(KERNEL(2), STREAM, elapsed() < 20 * MILLISECOND ? 3 * MICROSECOND : duration);
    virtual_synchronize();
}

static void light_service(int64_t duration)
{
    awaited(duration);
    virtual_sleep(20 * MILLISECOND);
}

/* Checks */

/* Lets time pass, and returns the percentage of it that each context had. */
static void measure(int64_t duration, const int *contexts, double *percents, size_t count)
{
    for (size_t i = 0; i < count; i++)
        percents[i] = (double)-virtual_gpu_time(contexts[i]);
    virtual_sleep(duration);
    for (size_t i = 0; i < count; i++) {
        percents[i] = (percents[i] + (double)virtual_gpu_time(contexts[i])) * 100 / (double)duration;
        print_message("used %.3f%%\n", percents[i]);
    }
}

static double percent_used(int context, int64_t duration)
{
    double percent;
    measure(duration, &context, &percent, 1);
    return percent;
}

#define assert_near(value, expected, tolerance) \
    assert_float_equal((double)(value) / (double)(expected), 1, tolerance)

/* Tests */

struct load {
    const char *name;
    void (*step)(int64_t);
    int64_t duration;
    uint32_t percent;
};

#define LOAD(step, duration, percent)                                   \
    {                                                                   \
#step " of " #duration " at " #percent, step, duration, percent \
    }

static const struct load loads[] = {
    LOAD(steady, 10 * MICROSECOND, 25),
    LOAD(steady, 50 * MICROSECOND, 25),
    LOAD(steady, MILLISECOND, 1),
    LOAD(steady, MILLISECOND, 25),
    LOAD(steady, MILLISECOND, 90),
    LOAD(steady, 20 * MILLISECOND, 25),
    LOAD(on_the_legacy_stream, MILLISECOND, 25),
    LOAD(awaited, 500 * MICROSECOND, 50),
    LOAD(graphs, 3 * MILLISECOND, 25),
    LOAD(training_step, 50 * MICROSECOND, 50),
    LOAD(long_and_short, 5 * MILLISECOND, 25),
    LOAD(always_new, 5 * MILLISECOND, 25),
    LOAD(always_new_and_awaited, 20 * MILLISECOND, 25),
    LOAD(two_streams, MILLISECOND, 25),
    LOAD(two_streams_awaited, MILLISECOND, 25),
    LOAD(one_kernel_long_and_short_in_parallel, MILLISECOND, 25),
    LOAD(last_of_a_loop_grows, 5 * MILLISECOND, 10),
};

static void the_share_holds(void **state)
{
    const struct load *load = *state;
    struct quota *quota = share_of(load->percent);
    int job = start(quota, load->step, load->duration);
    virtual_sleep(4 * SECOND);
    struct counters before = counters_of(quota);
    double used = percent_used(job, 10 * SECOND);
    assert_near(used, load->percent, 0.02);
    assert_near(counters_of(quota).gpu_ns - before.gpu_ns, used / 100 * 10 * SECOND, 0.02);
}

TEST(a_job_starts_with_100_ms_of_credit)
{
    int job = start(share_of(25), steady, MILLISECOND);
    assert_near(percent_used(job, SECOND), 25 * 1.1, 0.02);
}

TEST(waiting_is_counted)
{
    struct quota *quota = share_of(10);
    start(quota, awaited, 10 * MILLISECOND);
    virtual_sleep(10 * SECOND);
    assert_near(counters_of(quota).wait_ns, 9 * SECOND, 0.02);
}

TEST(a_light_service_is_not_delayed)
{
    struct quota *quota = share_of(10);
    assert_near(percent_used(start(quota, light_service, MILLISECOND), 5 * SECOND), 100.0 / 21, 0.01);
    assert_int_equal(counters_of(quota).wait_ns, 0);
}

TEST(a_kernel_that_grows_is_paid_for_afterwards)
{
    int job = start(share_of(50), grows_after_a_second, 5 * MILLISECOND);
    assert_near(percent_used(job, 10 * SECOND), 50, 0.02);
    assert_near(percent_used(job, 2 * SECOND), 50, 0.02);
}

static unsigned queue_after_growth(uint32_t percent)
{
    int job = start(share_of(percent), grows_after_a_second, SECOND);
    virtual_sleep(1400 * MILLISECOND);
    return virtual_deepest_queue(job);
}

/* 20 ms may be queued at the old estimate of 0.1 ms, and then one more batch. Events count too. */
TEST(a_kernel_that_grows_cannot_run_up_a_long_queue)
{
    assert_in_range(queue_after_growth(90), 200, 260);
}

/* Where a sleep ends every batch, the queue is checked only at samples, which are at most 200 ms apart. */
TEST(a_kernel_that_grows_under_a_small_share_is_stopped_at_a_sample)
{
    assert_in_range(queue_after_growth(10), 200, 480);
}

TEST(a_changed_share_holds_at_once)
{
    static const uint32_t percents[] = {75, 10, 40};
    struct quota *quota = share_of(25);
    int job = start(quota, steady, MILLISECOND);
    virtual_sleep(SECOND);
    FOR_EACH (percent, percents) {
        set_share(quota, *percent);
        virtual_sleep(500 * MILLISECOND);
        assert_near(percent_used(job, 2 * SECOND), *percent, 0.02);
    }
}

TEST(a_raised_share_ends_the_wait_for_the_old_one)
{
    struct quota *quota = share_of(1);
    int job = start(quota, awaited, 100 * MILLISECOND);
    virtual_sleep(SECOND);
    assert_true(percent_used(job, 5 * SECOND) == 0);
    set_share(quota, 90);
    virtual_sleep(200 * MILLISECOND);
    assert_true(percent_used(job, SECOND) > 80);
}

static void assert_equal_parts(const int jobs[2], double percent)
{
    double used[2];
    virtual_sleep(2 * SECOND);
    measure(20 * SECOND, jobs, used, 2);
    assert_near(used[0] + used[1], percent, 0.03);
    assert_near(used[0], used[1], 0.1);
}

TEST(two_processes_have_equal_parts_of_one_share)
{
    struct quota *quota = share_of(25);
    int first = start(quota, steady, 200 * MICROSECOND);
    assert_equal_parts((int[]){first, start(quota, steady, 10 * MILLISECOND)}, 25);
}

static void steady_in_a_time_namespace(int64_t offset)
{
    virtual_set_clock_offset(offset);
    steady(offset > 0 ? 10 * MILLISECOND : 200 * MICROSECOND);
}

TEST(processes_in_different_time_namespaces_have_equal_parts_of_one_share)
{
    struct quota *quota = share_of(25);
    int first = start(quota, steady_in_a_time_namespace, 20 * SECOND);
    assert_equal_parts((int[]){first, start(quota, steady_in_a_time_namespace, -900 * SECOND)}, 25);
}

TEST(inner_quotas_have_equal_parts_of_an_outer_share)
{
    struct quota *outer = share_of(25);
    struct limits half = {.compute = 50 * PERCENT};
    int first = start(add_quota(half, outer), steady, MILLISECOND / 2);
    assert_equal_parts((int[]){first, start(add_quota(half, outer), steady, 50 * MILLISECOND)}, 25);
}

TEST(the_tighter_of_an_inner_and_an_outer_share_holds)
{
    struct quota *outer = share_of(20), *inner = add_quota((struct limits){.compute = 90 * PERCENT}, outer);
    int job = start(inner, steady, MILLISECOND);
    virtual_sleep(SECOND);
    assert_near(percent_used(job, 2 * SECOND), 20, 0.02);
    set_share(inner, 10);
    virtual_sleep(SECOND);
    assert_near(percent_used(job, 2 * SECOND), 10, 0.02);
}

static void *second_thread(void *duration)
{
    for (;;)
        launch(KERNEL(2), virtual_stream(2), *(int64_t *)duration);
    return NULL;
}

static void two_threads(int64_t duration)
{
    pthread_t thread;
    pthread_create(&thread, NULL, second_thread, &duration);
    for (;;)
        steady(duration);
}

TEST(threads_have_one_share_between_them)
{
    int job = start(share_of(20), two_threads, MILLISECOND);
    assert_near(percent_used(job, 20 * SECOND), 20, 0.02);
    assert_near(percent_used(job, 5 * SECOND), 20, 0.02);
}

/* As in PyTorch, where the forward and backward passes are on different threads. */
static void *backward_passes(void *unused)
{
    for (int count = 20;; count = count > 9 ? count - 1 : 20) {
        virtual_sleep(100 * MILLISECOND - elapsed() % (100 * MILLISECOND) + MILLISECOND);
        for (int i = 0; i < count; i++)
            launch(KERNEL(2), STREAM, 200 * MICROSECOND);
    }
    return unused;
}

static void forward_passes(int64_t duration)
{
    pthread_t thread;
    pthread_create(&thread, NULL, backward_passes, NULL);
    for (;;) {
        steady(duration);
        virtual_sleep(100 * MILLISECOND - elapsed() % (100 * MILLISECOND));
    }
}

TEST(idle_time_between_two_threads_on_one_stream_is_not_charged)
{
    struct quota *quota = share_of(100);
    int job = start(quota, forward_passes, 5 * MILLISECOND);
    virtual_sleep(2050 * MILLISECOND);
    int64_t before = counters_of(quota).gpu_ns;
    double used = percent_used(job, 5 * SECOND);
    assert_near(counters_of(quota).gpu_ns - before, used / 100 * 5 * SECOND, 0.02);
}

static void waits_between_kernels(int64_t duration)
{
    for (int i = 0; i < 10; i++) {
        if (i == 5) {
            compute_before_wait(STREAM);
            virtual_block_stream(STREAM, 20 * MILLISECOND);
        }
        steady(duration);
    }
    virtual_synchronize();
}

TEST(a_stream_that_waits_is_not_charged)
{
    struct quota *quota = share_of(50);
    int job = start(quota, waits_between_kernels, 700 * MICROSECOND);
    virtual_sleep(5 * SECOND);
    assert_near(counters_of(quota).gpu_ns, virtual_gpu_time(job), 0.02);
}

/* Batches hold three of these kernels, so the waits fall both inside and between batches. */
static void context_waits_between_kernels(int64_t duration)
{
    for (int i = 0; i < 12; i++) {
        if (i % 4 == 3) {
            compute_before_wait(EVERY_STREAM);
            virtual_block_stream(STREAM, (i + 1) * 5 * MILLISECOND);
        }
        steady(duration);
    }
    virtual_synchronize();
}

TEST(a_context_that_waits_is_not_charged)
{
    struct quota *quota = share_of(50);
    int job = start(quota, context_waits_between_kernels, 700 * MICROSECOND);
    virtual_sleep(10 * SECOND);
    assert_near(counters_of(quota).gpu_ns, virtual_gpu_time(job), 0.02);
}

static void all_reduce(int64_t duration)
{
    launch(NCCL_KERNEL, STREAM, duration);
    virtual_synchronize();
}

TEST(nccl_kernels_without_a_peer_in_the_quota_are_free)
{
    struct quota *quota = share_of(1);
    assert_near(percent_used(start(quota, all_reduce, 50 * MILLISECOND), SECOND), 100, 0.01);
    assert_in_range(counters_of(quota).gpu_ns, 0, 10 * MICROSECOND);
}

static void step_and_all_reduce(int64_t duration)
{
    for (int i = 0; i < 10; i++)
        steady(MILLISECOND);
    all_reduce(duration);
}

TEST(a_job_with_nccl_kernels_keeps_the_default_slice)
{
    virtual_set_neighbour(true);
    int job = start(share_of(75), step_and_all_reduce, 4 * MILLISECOND);
    virtual_sleep(2 * SECOND);
    /* A step's 14 ms and its events take eight slices, and the neighbour has one after each. */
    assert_near(percent_used(job, 5 * SECOND), 100.0 * 14 / (14 + 8 * 2), 0.02);
}

static void all_reduce_with_peers(int64_t duration)
{
    struct stream_state *state = compute_before_launch(NCCL_KERNEL, 1, STREAM);
    virtual_launch_collective(STREAM, duration);
    if (state)
        compute_after_launch(state, true);
}

/* A forward pass, and a backward pass that reduces each layer's gradients. */
static void data_parallel_step(int64_t duration)
{
    for (int i = 1; i <= 60; i++) {
        steady(duration);
        if (i > 20 && i % 8 == 4)
            all_reduce_with_peers(MILLISECOND);
    }
    virtual_synchronize();
}

static void assert_two_ranks_use(uint32_t percent)
{
    struct quota *quota = share_of(percent);
    int first = start(quota, data_parallel_step, 400 * MICROSECOND);
    int second = start(quota, data_parallel_step, 400 * MICROSECOND);
    virtual_sleep(3 * SECOND);
    int64_t before = virtual_gpu_time(first) + virtual_gpu_time(second);
    virtual_sleep(10 * SECOND);
    int64_t used = virtual_gpu_time(first) + virtual_gpu_time(second) - before;
    /* The two contexts overlap only some of the time, for which the probes overcharge them a little. */
    assert_in_range(used * 100 / percent, 9 * SECOND, 10 * SECOND + SECOND / 5);
}

TEST(two_ranks_keep_the_gpu_busy_for_a_share_of_25)
{
    assert_two_ranks_use(25);
}

TEST(two_ranks_keep_the_gpu_busy_for_a_share_of_50)
{
    assert_two_ranks_use(50);
}

/* As when the first rank evaluates the model, and the second waits at a barrier. */
static void train_and_then(int64_t duration)
{
    for (int i = 0; i < 5 + !duration; i++)
        step_and_all_reduce(MILLISECOND);
    if (!duration)
        rest();
    for (;;)
        steady(duration);
}

TEST(a_rank_that_is_awaited_for_long_keeps_to_the_share)
{
    struct quota *quota = share_of(25);
    int evaluating = start(quota, train_and_then, MILLISECOND);
    start(quota, train_and_then, 0);
    virtual_sleep(3 * SECOND);
    assert_near(percent_used(evaluating, 5 * SECOND), 25, 0.02);
}

static void assert_reached_beside_a_neighbour(uint32_t percent, void (*step)(int64_t), int64_t duration)
{
    virtual_set_neighbour(true);
    int job = start(share_of(percent), step, duration);
    virtual_sleep(2 * SECOND);
    assert_float_equal(percent_used(job, 10 * SECOND), percent, 3);
}

TEST(a_share_above_half_is_reached_beside_a_neighbour)
{
    assert_reached_beside_a_neighbour(75, steady, MILLISECOND);
}

static void twelve_streams(int64_t duration)
{
    for (int stream = 1; stream <= 12; stream++)
        launch(KERNEL(1), virtual_stream(stream), duration);
    virtual_synchronize();
}

TEST(twelve_streams_reach_their_share_beside_a_neighbour)
{
    assert_reached_beside_a_neighbour(30, twelve_streams, 4 * MILLISECOND);
}

TEST(shares_that_exceed_the_gpu_are_weights)
{
    struct quota *with_two_workers = share_of(80);
    int jobs[] = {start(with_two_workers, steady, MILLISECOND), start(with_two_workers, steady, MILLISECOND),
                  start(share_of(80), steady, MILLISECOND)};
    double used[3];
    virtual_sleep(4 * SECOND);
    measure(10 * SECOND, jobs, used, 3);
    assert_float_equal(used[2], 50, 3);
}

/* The share of time slices is found by sampling, so the band is wider. */
static void assert_share_beside_a_neighbour(int64_t duration)
{
    virtual_set_neighbour(true);
    struct quota *quota = share_of(30);
    int job = start(quota, steady, duration);
    virtual_sleep(2 * SECOND);
    assert_near(percent_used(job, 20 * SECOND), 30, 0.07);
    assert_near(counters_of(quota).gpu_ns, virtual_gpu_time(job), 0.07);
}

TEST(a_neighbours_slices_are_not_charged_to_short_kernels)
{
    assert_share_beside_a_neighbour(500 * MICROSECOND);
}

TEST(a_neighbours_slices_are_not_charged_to_long_kernels)
{
    assert_share_beside_a_neighbour(40 * MILLISECOND);
}

static void assert_burst_gives_way(uint32_t percent, double tolerance)
{
    struct limits limits = {.compute = percent * PERCENT, .options[OPTION_COMPUTE_POLICY] = POLICY_BURST};
    int job = start(add_quota(limits, NULL), steady, 5 * MILLISECOND);
    assert_near(percent_used(job, 2 * SECOND), 100, 0.01);
    virtual_set_neighbour(true);
    virtual_sleep(SECOND);
    assert_near(percent_used(job, 20 * SECOND), percent, tolerance);
    virtual_set_neighbour(false);
    virtual_sleep(1500 * MILLISECOND);
    assert_near(percent_used(job, 2 * SECOND), 100, 0.01);
}

TEST(burst_takes_an_idle_gpu_and_gives_way_to_a_neighbour)
{
    assert_burst_gives_way(10, 0.1);
}

TEST(burst_with_long_slices_still_sees_the_neighbour)
{
    assert_burst_gives_way(60, 0.05);
}

static void bursts_then_rests(int64_t duration)
{
    for (int i = 0; i < 5; i++)
        awaited(duration);
    rest();
}

TEST(a_process_that_stops_launching_leaves_the_whole_share_to_the_other)
{
    struct quota *quota = share_of(40);
    start(quota, bursts_then_rests, MILLISECOND);
    int job = start(quota, steady, 50 * MILLISECOND);
    virtual_sleep(SECOND);
    assert_near(percent_used(job, 10 * SECOND), 40, 0.02);
}

/* Everything that a program may do, in a seeded order. The model aborts if an event gets into a capture. */
static void random_calls(int64_t seed)
{
    static unsigned calls;
    unsigned state = (unsigned)seed + ++calls * 2654435761U;
    int kernel = 1 + rand_r(&state) % 12, count = 1 + rand_r(&state) % 150, action = rand_r(&state) % 16;
    CUstream stream = virtual_stream(rand_r(&state) % (calls / 200 % 4 == 3 ? VIRTUAL_STREAMS : 3));
    bool captures = action == 0 && stream != virtual_stream(0);
    virtual_set_capturing(stream, captures);
    for (int i = 0; i < count; i++)
        launch(KERNEL(kernel + i % 2), stream, (kernel + i % 2) * (kernel + i % 2) * 2 * MICROSECOND);
    if (action <= 1)
        compute_before_wait(stream);
    virtual_set_capturing(stream, false);
    if (action == 2)
        launch(KERNEL(kernel), stream, 0);
    if (action == 3)
        launch(NCCL_KERNEL, stream, 10 * MICROSECOND);
    if (action == 4)
        launch_shaped(KERNEL(100), 0, stream, 2 * MILLISECOND);
    if (action == 5)
        virtual_sleep(rand_r(&state) % MILLISECOND);
    if (action >= 8)
        virtual_synchronize();
    if (calls % 500 == 0) {
        virtual_synchronize();
        compute_before_destroy(virtual_context());
        compute_after_destroy(virtual_context(), true);
    }
}

TEST(the_share_holds_for_a_random_mix_of_calls)
{
    int job = start(share_of(30), random_calls, 1);
    virtual_sleep(SECOND);
    assert_near(percent_used(job, 30 * SECOND), 30, 0.05);
}

#define PACING_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    struct CMUnitTest by_load[COUNT_OF(loads)];
    for (size_t i = 0; i < COUNT_OF(loads); i++)
        by_load[i] =
            (struct CMUnitTest){loads[i].name, the_share_holds, set_up, tear_down, (void *)&loads[i]};
    const struct CMUnitTest others[] = {
        PACING_TEST(a_job_starts_with_100_ms_of_credit),
        PACING_TEST(waiting_is_counted),
        PACING_TEST(a_light_service_is_not_delayed),
        PACING_TEST(a_kernel_that_grows_is_paid_for_afterwards),
        PACING_TEST(a_kernel_that_grows_cannot_run_up_a_long_queue),
        PACING_TEST(a_kernel_that_grows_under_a_small_share_is_stopped_at_a_sample),
        PACING_TEST(a_changed_share_holds_at_once),
        PACING_TEST(a_raised_share_ends_the_wait_for_the_old_one),
        PACING_TEST(two_processes_have_equal_parts_of_one_share),
        PACING_TEST(processes_in_different_time_namespaces_have_equal_parts_of_one_share),
        PACING_TEST(inner_quotas_have_equal_parts_of_an_outer_share),
        PACING_TEST(the_tighter_of_an_inner_and_an_outer_share_holds),
        PACING_TEST(threads_have_one_share_between_them),
        PACING_TEST(idle_time_between_two_threads_on_one_stream_is_not_charged),
        PACING_TEST(a_stream_that_waits_is_not_charged),
        PACING_TEST(a_context_that_waits_is_not_charged),
        PACING_TEST(nccl_kernels_without_a_peer_in_the_quota_are_free),
        PACING_TEST(two_ranks_keep_the_gpu_busy_for_a_share_of_25),
        PACING_TEST(two_ranks_keep_the_gpu_busy_for_a_share_of_50),
        PACING_TEST(a_rank_that_is_awaited_for_long_keeps_to_the_share),
        PACING_TEST(a_job_with_nccl_kernels_keeps_the_default_slice),
        PACING_TEST(a_share_above_half_is_reached_beside_a_neighbour),
        PACING_TEST(twelve_streams_reach_their_share_beside_a_neighbour),
        PACING_TEST(shares_that_exceed_the_gpu_are_weights),
        PACING_TEST(a_neighbours_slices_are_not_charged_to_short_kernels),
        PACING_TEST(a_neighbours_slices_are_not_charged_to_long_kernels),
        PACING_TEST(burst_takes_an_idle_gpu_and_gives_way_to_a_neighbour),
        PACING_TEST(burst_with_long_slices_still_sees_the_neighbour),
        PACING_TEST(a_process_that_stops_launching_leaves_the_whole_share_to_the_other),
        PACING_TEST(the_share_holds_for_a_random_mix_of_calls),
    };
    return cmocka_run_group_tests(by_load, NULL, NULL) + cmocka_run_group_tests(others, NULL, NULL);
}
