/* Counting, seats, shares and the sweep, also among processes that are stopped and killed at random. */
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "ledger/format.h"
#include "scene.h"
#include "util/clock.h"
#include "util/hash.h"

TEST(a_promise_counts_against_the_limit_but_not_towards_the_peak)
{
    struct holder holder = holder_join();
    struct totals totals;
    assert_int_equal(ledger_try_charge(&scene.ledger, 0, &holder.slot, 6 * MIB, 8 * MIB, &totals),
                     CHARGE_GRANTED);
    assert_false(holder_take(&holder, 2 * MIB + 1, 8 * MIB));
    assert_false(holder_take(&holder, UINT64_MAX, 8 * MIB));
    ledger_commit(&scene.ledger, 0, &holder.slot, 6 * MIB, KIND_CONTEXT, 4 * MIB);
    assert_true(holder_take(&holder, MIB, 5 * MIB));
    ledger_refund(&scene.ledger, 0, &holder.slot, &holder.slot, KIND_CONTEXT, 4 * MIB);
    totals = scene_totals();
    assert_true(totals.used == MIB && totals.pending == 0 && totals.peak == 5 * MIB);
    ledger_reset_peak(&scene.ledger, 0, &holder.slot);
    assert_int_equal(scene_totals().peak, MIB);
    holder_leave(&holder);
}

TEST(a_member_lives_by_its_anchor_or_else_by_its_seat)
{
    struct holder anchored = holder_join(), seated = holder_join();
    assert_true(holder_take(&anchored, MIB, NO_LIMIT) && holder_take(&seated, 2 * MIB, NO_LIMIT));
    close(seated.ctl.fd);
    ledger_reap(&scene.ledger, 0, NULL, &(struct ctl_file){.fd = -1});
    struct totals totals;
    assert_true(ledger_totals(&scene.ledger, 0, &totals) && totals.used == 3 * MIB);
    ledger_leave(&anchored.slot);
    assert_int_equal(scene_totals().used, MIB);
    close(anchored.ctl.fd);
    assert_int_equal(scene_totals().used, 0);
    ledger_leave(&seated.slot);
}

TEST(seats_run_out_with_a_message_and_are_reused_clean)
{
    static struct ledger_slot slots[LEDGER_SLOTS];
    struct slot_params params = {0};
    struct holder last;
    FOR_EACH (slot, slots) {
        assert_true(ledger_join(&scene.ledger, &params, &scene.ctl, slot, &scene.error));
        assert_true(holder_take(&(struct holder){.slot = *slot}, MIB, NO_LIMIT));
    }
    assert_false(ledger_join(&scene.ledger, &params, &scene.ctl, &last.slot, &scene.error));
    assert_contains(scene.error.text, "all 1088 slots");
    ledger_leave(&slots[500]);
    last = holder_join();
    assert_true(last.slot.slot_index == slots[500].slot_index && holder_take(&last, 2 * MIB, NO_LIMIT));
    ledger_refund(&scene.ledger, 0, &slots[0], &slots[500], KIND_DATA, MIB); /* meant for the former member */
    assert_int_equal(scene_totals().used, (LEDGER_SLOTS + 1) * MIB);
    FOR_EACH (slot, slots)
        ledger_leave(slot);
    holder_leave(&last);
    assert_int_equal(scene_totals().used, 0);
}

TEST(gpus_are_keyed_by_uuid_and_instance)
{
    assert_int_equal(ledger_add_gpu(&scene.ledger, &(struct gpu_id){.index = 5}), 0);
    assert_int_equal(ledger_add_gpu(&scene.ledger, &(struct gpu_id){.instance = 1}), 1);
    for (int gpu = 2; gpu <= LEDGER_GPUS; gpu++)
        assert_int_equal(ledger_add_gpu(&scene.ledger, &(struct gpu_id){.uuid = {gpu}}),
                         gpu < LEDGER_GPUS ? gpu : -1);
}

TEST(gpus_in_the_extension_are_counted_reaped_and_read_like_the_others)
{
    struct holder live = holder_join(), dead = holder_join();
    struct stat status;
    for (int gpu = 1; gpu < LEDGER_GPUS; gpu++) {
        assert_int_equal(stat(scene.path, &status), 0);
        assert_int_equal(status.st_size, gpu <= BASE_GPUS ? LEDGER_FILE_SIZE : LEDGER_EXTENDED_SIZE);
        struct ledger_watch watch = ledger_watch_start(&scene.ledger, -1);
        assert_false(ledger_watch_has_changed(&watch));
        assert_int_equal(ledger_add_gpu(&scene.ledger, &(struct gpu_id){.uuid = {gpu}, .index = gpu}), gpu);
        assert_true(ledger_watch_has_changed(&watch) &&
                    ledger_prepare_rows(&scene.ledger, gpu, &scene.error));
        ledger_commit(&scene.ledger, gpu, &live.slot, 0, KIND_DATA, gpu * MIB);
        ledger_commit(&scene.ledger, gpu, &dead.slot, 0, KIND_DATA, MIB);
    }
    holder_leave(&dead);
    const struct gpu_snapshot *gpus = scene_look();
    assert_int_equal(scene.view.gpu_count, LEDGER_GPUS);
    for (int gpu = 1; gpu < LEDGER_GPUS; gpu++)
        assert_true(gpus[gpu].used == gpu * MIB && gpus[gpu].peak == (gpu + 1) * MIB);

    scene.ledger.file->slots[live.slot.slot_index].generation++; /* as release 0.1 takes a slot */
    assert_int_equal(scene_look()[BASE_GPUS].used, 0);

    assert_true(ledger_guard(&scene.ledger));
    assert_int_equal(truncate(scene.path, LEDGER_FILE_SIZE), 0);
    assert_false(ledger_guard(&scene.ledger));
    holder_leave(&live);
}

TEST(a_watch_sees_charges_and_new_limits)
{
    struct holder holder = holder_join();
    struct ledger_watch counted = ledger_watch_start(&scene.ledger, 0),
                        absent = ledger_watch_start(&scene.ledger, -1);
    assert_false(ledger_watch_has_changed(&counted));
    assert_true(holder_take(&holder, MIB, NO_LIMIT));
    assert_true(ledger_watch_has_changed(&counted) && !ledger_watch_has_changed(&absent));
    counted = ledger_watch_start(&scene.ledger, 0);
    assert_true(ledger_change_limits(&scene.ledger, &(struct limits){.memory = MIB}, LIMITS_UPDATE));
    assert_true(ledger_watch_has_changed(&counted) && ledger_watch_has_changed(&absent));
    holder_leave(&holder);
}

static bool hold(const struct holder *holder, uint32_t tag, int from_kind)
{
    struct shared_mem_claim claim = {tag, 4 * MIB, from_kind};
    return shared_mem_hold(&scene.ledger, 0, &holder->slot, &holder->ctl, &claim);
}

static void release(const struct holder *holder, uint32_t tag)
{
    shared_mem_release(&scene.ledger, 0, &holder->slot, &holder->slot, &holder->ctl,
                       &(struct shared_mem_claim){tag, 4 * MIB, -1});
}

TEST(a_share_is_charged_once_while_any_anchor_remains)
{
    struct holder exporter = holder_join(), importer = holder_join();
    assert_true(holder_take(&exporter, 4 * MIB, NO_LIMIT) && hold(&exporter, 7, KIND_DATA));
    int exported = open(scene.device, O_RDWR);
    shared_mem_lock_export(&scene.ledger, exported, 0, 7, true);
    assert_true(hold(&importer, 7, -1));
    assert_int_equal(shared_mem_find_gpu(&scene.ledger, 7), 0);
    holder_leave(&exporter);
    assert_int_equal(scene_totals().used, 4 * MIB);
    release(&importer, 7);
    assert_int_equal(scene_totals().used, 4 * MIB);
    close(exported);
    assert_true(scene_totals().used == 0 && scene_totals().peak == 4 * MIB);
    assert_int_equal(shared_mem_find_gpu(&scene.ledger, 7), -1);
    holder_leave(&importer);
}

TEST(a_reader_with_another_device_node_does_not_end_a_share)
{
    struct holder holder = holder_join();
    assert_true(hold(&holder, 7, -1));
    shared_mem_lock_export(&scene.ledger, holder.ctl.fd, 0, 7, true);
    release(&holder, 7);
    ledger_reap(&scene.ledger, 0, NULL, &(struct ctl_file){.fd = -1});
    assert_int_equal(scene_totals().used, 4 * MIB);
    holder_leave(&holder);
}

_Noreturn static void churn(int ready)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    struct holder holder = holder_join();
    close(ready);
    for (uint32_t round = 0;; round++) {
        if (holder_take(&holder, 8 * MIB, 32 * MIB))
            ledger_refund(&scene.ledger, 0, &holder.slot, &holder.slot, KIND_DATA, 8 * MIB);
        if (hold(&holder, 1 + round % 2, -1))
            release(&holder, 1 + round % 2);
        if (round % 16 == 0)
            ledger_reap(&scene.ledger, 0, &holder.slot, &holder.ctl);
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
        assert_int_equal(scene_totals().used, 5 * MIB);
        release(&keeper, 1);
        struct totals totals = scene_totals();
        assert_true(totals.used == MIB && totals.pending == 0);
    }
    holder_leave(&keeper);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCENE_TEST(a_promise_counts_against_the_limit_but_not_towards_the_peak),
        SCENE_TEST(a_member_lives_by_its_anchor_or_else_by_its_seat),
        SCENE_TEST(seats_run_out_with_a_message_and_are_reused_clean),
        SCENE_TEST(gpus_are_keyed_by_uuid_and_instance),
        SCENE_TEST(gpus_in_the_extension_are_counted_reaped_and_read_like_the_others),
        SCENE_TEST(a_watch_sees_charges_and_new_limits),
        SCENE_TEST(a_share_is_charged_once_while_any_anchor_remains),
        SCENE_TEST(a_reader_with_another_device_node_does_not_end_a_share),
        SCENE_TEST(stops_and_kills_at_any_instruction_delay_nobody_and_leave_no_drift),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
