/* Counting, slots, shared memory and reaping, also among processes that are stopped and killed at random. */
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fixture.h"
#include "ledger/txn.h"
#include "util/clock.h"
#include "util/hash.h"

TEST(a_pending_charge_counts_against_the_limit_but_not_towards_the_peak)
{
    struct holder holder = holder_join();
    struct totals totals;
    assert_int_equal(ledger_try_charge(&fixture.ledger, 0, &holder.slot, 6 * MIB, 8 * MIB, &totals),
                     CHARGE_GRANTED);
    assert_false(holder_take(&holder, 2 * MIB + 1, 8 * MIB));
    assert_false(holder_take(&holder, UINT64_MAX, 8 * MIB));
    ledger_commit(&fixture.ledger, 0, &holder.slot, 6 * MIB, KIND_CONTEXT, 4 * MIB);
    assert_true(holder_take(&holder, MIB, 5 * MIB));
    ledger_refund(&fixture.ledger, 0, &holder.slot, &holder.slot, KIND_CONTEXT, 4 * MIB);
    totals = fixture_totals();
    assert_true(totals.used == MIB && totals.pending == 0 && totals.peak == 5 * MIB);
    ledger_reset_peak(&fixture.ledger, 0, &holder.slot);
    assert_int_equal(fixture_totals().peak, MIB);
    holder_leave(&holder);
}

TEST(a_slot_lives_by_its_liveness_lock_or_else_by_its_lock_on_the_ledger)
{
    struct holder by_lock = holder_join(), by_slot = holder_join();
    assert_true(holder_take(&by_lock, MIB, NO_LIMIT) && holder_take(&by_slot, 2 * MIB, NO_LIMIT));
    close(by_slot.ctl.fd);
    ledger_reap(&fixture.ledger, 0, NULL, &(struct ctl_file){.fd = -1});
    struct totals totals;
    assert_true(ledger_totals(&fixture.ledger, 0, &totals) && totals.used == 3 * MIB);
    ledger_leave(&by_lock.slot);
    assert_int_equal(fixture_totals().used, MIB);
    close(by_lock.ctl.fd);
    assert_int_equal(fixture_totals().used, 0);
    ledger_leave(&by_slot.slot);
}

TEST(slots_run_out_with_a_message_and_are_reused_clean)
{
    static struct ledger_slot slots[LEDGER_SLOTS];
    struct slot_params params = {0};
    struct holder last;
    FOR_EACH (slot, slots) {
        assert_true(ledger_join(&fixture.ledger, &params, &fixture.ctl, slot, &fixture.error));
        assert_true(holder_take(&(struct holder){.slot = *slot}, MIB, NO_LIMIT));
    }
    assert_false(ledger_join(&fixture.ledger, &params, &fixture.ctl, &last.slot, &fixture.error));
    assert_contains(fixture.error.text, "all 1088 slots");
    ledger_leave(&slots[500]);
    last = holder_join();
    assert_true(last.slot.slot_index == slots[500].slot_index && holder_take(&last, 2 * MIB, NO_LIMIT));
    ledger_refund(&fixture.ledger, 0, &slots[0], &slots[500], KIND_DATA,
                  MIB); /* meant for the former owner */
    assert_int_equal(fixture_totals().used, (LEDGER_SLOTS + 1) * MIB);
    FOR_EACH (slot, slots)
        ledger_leave(slot);
    holder_leave(&last);
    assert_int_equal(fixture_totals().used, 0);
}

TEST(gpus_are_keyed_by_uuid_and_instance)
{
    assert_int_equal(ledger_add_gpu(&fixture.ledger, &(struct gpu_id){.index = 5}), 0);
    assert_int_equal(ledger_add_gpu(&fixture.ledger, &(struct gpu_id){.instance = 1}), 1);
    for (int gpu = 2; gpu <= LEDGER_GPUS; gpu++)
        assert_int_equal(ledger_add_gpu(&fixture.ledger, &(struct gpu_id){.uuid = {gpu}}),
                         gpu < LEDGER_GPUS ? gpu : -1);
}

TEST(gpus_in_the_extension_are_counted_reaped_and_read_like_the_others)
{
    struct holder live = holder_join(), dead = holder_join();
    struct stat status;
    for (int gpu = 1; gpu < LEDGER_GPUS; gpu++) {
        assert_int_equal(stat(fixture.path, &status), 0);
        assert_int_equal(status.st_size, gpu <= BASE_GPUS ? LEDGER_FILE_SIZE : LEDGER_EXTENDED_SIZE);
        struct ledger_watch watch = ledger_watch_start(&fixture.ledger, -1);
        assert_false(ledger_watch_has_changed(&watch));
        assert_int_equal(ledger_add_gpu(&fixture.ledger, &(struct gpu_id){.uuid = {gpu}, .index = gpu}), gpu);
        assert_true(ledger_watch_has_changed(&watch) &&
                    ledger_prepare_rows(&fixture.ledger, gpu, &fixture.error));
        ledger_commit(&fixture.ledger, gpu, &live.slot, 0, KIND_DATA, gpu * MIB);
        ledger_commit(&fixture.ledger, gpu, &dead.slot, 0, KIND_DATA, MIB);
    }
    holder_leave(&dead);
    const struct gpu_snapshot *gpus = fixture_snapshot();
    assert_int_equal(fixture.snapshot.gpu_count, LEDGER_GPUS);
    for (int gpu = 1; gpu < LEDGER_GPUS; gpu++)
        assert_true(gpus[gpu].used == gpu * MIB && gpus[gpu].peak == (gpu + 1) * MIB);

    fixture.ledger.file->slots[live.slot.slot_index].generation++; /* as release 0.1 takes a slot */
    assert_int_equal(fixture_snapshot()[BASE_GPUS].used, 0);

    assert_true(ledger_guard(&fixture.ledger));
    assert_int_equal(truncate(fixture.path, LEDGER_FILE_SIZE), 0);
    assert_false(ledger_guard(&fixture.ledger));
    holder_leave(&live);
}

TEST(a_watch_sees_charges_and_new_limits)
{
    struct holder holder = holder_join();
    struct ledger_watch counted = ledger_watch_start(&fixture.ledger, 0),
                        absent = ledger_watch_start(&fixture.ledger, -1);
    assert_false(ledger_watch_has_changed(&counted));
    assert_true(holder_take(&holder, MIB, NO_LIMIT));
    assert_true(ledger_watch_has_changed(&counted) && !ledger_watch_has_changed(&absent));
    counted = ledger_watch_start(&fixture.ledger, 0);
    assert_true(ledger_change_limits(&fixture.ledger, &(struct limits){.memory = MIB}, LIMITS_UPDATE));
    assert_true(ledger_watch_has_changed(&counted) && ledger_watch_has_changed(&absent));
    holder_leave(&holder);
}

static bool hold(const struct holder *holder, uint32_t tag, int from_kind)
{
    struct shared_mem_claim claim = {tag, 4 * MIB, from_kind};
    return shared_mem_hold(&fixture.ledger, 0, &holder->slot, &holder->ctl, &claim);
}

static void release(const struct holder *holder, uint32_t tag)
{
    shared_mem_release(&fixture.ledger, 0, &holder->slot, &holder->slot, &holder->ctl,
                       &(struct shared_mem_claim){tag, 4 * MIB, -1});
}

TEST(shared_memory_is_charged_once_while_any_lock_remains)
{
    struct holder exporter = holder_join(), importer = holder_join();
    assert_true(holder_take(&exporter, 4 * MIB, NO_LIMIT) && hold(&exporter, 7, KIND_DATA));
    int exported = open(fixture.device, O_RDWR);
    shared_mem_lock_export(&fixture.ledger, exported, 0, 7, true);
    assert_true(hold(&importer, 7, -1));
    assert_int_equal(shared_mem_find_gpu(&fixture.ledger, 7), 0);
    holder_leave(&exporter);
    assert_int_equal(fixture_totals().used, 4 * MIB);
    release(&importer, 7);
    assert_int_equal(fixture_totals().used, 4 * MIB);
    close(exported);
    assert_true(fixture_totals().used == 0 && fixture_totals().peak == 4 * MIB);
    assert_int_equal(shared_mem_find_gpu(&fixture.ledger, 7), -1);
    holder_leave(&importer);
}

TEST(a_reaper_with_another_device_node_does_not_refund_shared_memory)
{
    struct holder holder = holder_join();
    assert_true(hold(&holder, 7, -1));
    shared_mem_lock_export(&fixture.ledger, holder.ctl.fd, 0, 7, true);
    release(&holder, 7);
    ledger_reap(&fixture.ledger, 0, NULL, &(struct ctl_file){.fd = -1});
    assert_int_equal(fixture_totals().used, 4 * MIB);
    holder_leave(&holder);
}

_Noreturn static void churn(int ready)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    struct holder holder = holder_join();
    close(ready);
    for (uint32_t round = 0;; round++) {
        if (holder_take(&holder, 8 * MIB, 32 * MIB))
            ledger_refund(&fixture.ledger, 0, &holder.slot, &holder.slot, KIND_DATA, 8 * MIB);
        if (hold(&holder, 1 + round % 2, -1))
            release(&holder, 1 + round % 2);
        if (round % 16 == 0)
            ledger_reap(&fixture.ledger, 0, &holder.slot, &holder.ctl);
    }
}

static pid_t start_churning(void)
{
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    pid_t child = fork();
    assert_true(child >= 0);
    if (child == 0)
        churn(ends[1]);
    close(ends[1]);
    assert_int_equal(read(ends[0], &(char){0}, 1), 0);
    close(ends[0]);
    return child;
}

static int signal_and_wait(pid_t child, int number)
{
    int status = 0;
    kill(child, number);
    waitpid(child, &status, WUNTRACED);
    return status;
}

TEST(stops_and_kills_at_any_instruction_delay_nobody_and_leave_no_drift)
{
    struct holder keeper = holder_join();
    assert_true(holder_take(&keeper, MIB, NO_LIMIT));
    for (int round = 0; round < 300; round++) {
        pid_t children[] = {start_churning(), start_churning()};
        sleep_ns((int64_t)(random_u64() % 300) * MICROSECOND);
        assert_true(WIFSTOPPED(signal_and_wait(children[0], SIGSTOP)));
        /* This races with the other child, and would hang on a lock of the stopped one's. */
        assert_true(hold(&keeper, 1, -1));
        assert_int_equal(signal_and_wait(children[1], SIGKILL), SIGKILL);
        assert_int_equal(signal_and_wait(children[0], SIGKILL), SIGKILL);
        assert_int_equal(fixture_totals().used, 5 * MIB);
        release(&keeper, 1);
        struct totals totals = fixture_totals();
        assert_true(totals.used == MIB && totals.pending == 0);
    }
    holder_leave(&keeper);
}

static uint64_t peak_of(const struct ledger_interval *interval)
{
    uint64_t bytes;
    assert_true(ledger_interval_peak(interval, 0, &bytes));
    return bytes;
}

TEST(a_delayed_writer_does_not_bring_earlier_use_into_an_interval)
{
    struct holder late = holder_join(), other = holder_join();
    assert_true(holder_take(&late, MIB, NO_LIMIT) && holder_take(&other, 8 * MIB, NO_LIMIT));
    struct txn txn;
    assert_true(txn_begin(&txn, &fixture.ledger, 0));
    txn_set(&txn, slot_cell(late.slot.slot_index, KIND_DATA), 0);
    ledger_refund(&fixture.ledger, 0, &other.slot, &other.slot, KIND_DATA, 8 * MIB);
    struct ledger_interval interval;
    assert_true(ledger_interval_open(&fixture.ledger, &interval, &fixture.error));
    assert_false(txn_commit(&txn, late.slot.slot_index));
    assert_int_equal(peak_of(&interval), MIB);
    ledger_interval_close(&interval);
    holder_leave(&late);
    holder_leave(&other);
}

TEST(an_interval_has_every_spike_beside_a_busy_writer)
{
    struct holder holder = holder_join();
    assert_true(holder_take(&holder, MIB, NO_LIMIT));
    pid_t child = start_churning();
    for (uint64_t round = 0; round < 2000; round++) {
        struct ledger_interval interval;
        uint64_t spike = round % 3 * 64 * MIB;
        assert_true(ledger_interval_open(&fixture.ledger, &interval, &fixture.error));
        assert_true(holder_take(&holder, spike, NO_LIMIT));
        ledger_refund(&fixture.ledger, 0, &holder.slot, &holder.slot, KIND_DATA, spike);
        assert_in_range(peak_of(&interval), MIB + spike, 9 * MIB + spike);
        ledger_interval_close(&interval);
    }
    signal_and_wait(child, SIGKILL);
    holder_leave(&holder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_pending_charge_counts_against_the_limit_but_not_towards_the_peak),
        FIXTURE_TEST(a_slot_lives_by_its_liveness_lock_or_else_by_its_lock_on_the_ledger),
        FIXTURE_TEST(slots_run_out_with_a_message_and_are_reused_clean),
        FIXTURE_TEST(gpus_are_keyed_by_uuid_and_instance),
        FIXTURE_TEST(gpus_in_the_extension_are_counted_reaped_and_read_like_the_others),
        FIXTURE_TEST(a_watch_sees_charges_and_new_limits),
        FIXTURE_TEST(shared_memory_is_charged_once_while_any_lock_remains),
        FIXTURE_TEST(a_reaper_with_another_device_node_does_not_refund_shared_memory),
        FIXTURE_TEST(stops_and_kills_at_any_instruction_delay_nobody_and_leave_no_drift),
        FIXTURE_TEST(a_delayed_writer_does_not_bring_earlier_use_into_an_interval),
        FIXTURE_TEST(an_interval_has_every_spike_beside_a_busy_writer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
