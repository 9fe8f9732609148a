/* The ledger as a file: what opens, what a reader sees, and that format 1 stays readable. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fixture.h"
#include "hami/read.h"
#include "ledger/format.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/filelock.h"
#include "util/hash.h"

static void assert_unusable(const char *cause)
{
    struct ledger other;
    assert_false(ledger_open(&other, locate_ledger(fixture.path), NULL, &fixture.error));
    assert_contains(fixture.error.text, cause);
    assert_false(
        snapshot_read(&fixture.snapshot, locate_ledger(fixture.path), &fixture.ctl, 0, &fixture.error));
    assert_contains(fixture.error.text, cause);
}

TEST(a_file_that_is_not_understood_is_refused_with_the_cause)
{
    struct ledger_layout *layout = &fixture.ledger.file->header.layout;
    layout->version++;
    assert_unusable("has format 2");
    layout->version--;
    layout->required_features = 4;
    assert_unusable("features 0x4");
    layout->required_features = 0;
    assert_int_equal(truncate(fixture.path, 8192), 0);
    assert_unusable("cut short");
    layout->magic[0] = 'x';
    assert_unusable("not a gpuquota ledger");
}

TEST(only_a_ledger_that_nobody_has_open_is_replaced_or_removed)
{
    struct ledger_params params = {.limits = &(struct limits){.memory = 2 * GIB}, .parent = "", .mode = 0600};
    assert_false(ledger_replace(locate_ledger(fixture.path), &params) ||
                 ledger_remove(locate_ledger(fixture.path), NULL, 0));
    ledger_close(&fixture.ledger);
    assert_true(ledger_replace(locate_ledger(fixture.path), &params));
    fixture_snapshot();
    assert_int_equal(fixture.snapshot.limits.memory, 2 * GIB);
    assert_true(ledger_remove(locate_ledger(fixture.path), NULL, 0));
}

TEST(reaping_is_rate_limited_only_in_a_large_quota)
{
    struct holder holders[40];
    _Atomic int64_t *next_reap_at = &fixture.ledger.file->gpus[0].next_reap_at;
    FOR_EACH (holder, holders) {
        *holder = holder_join();
        assert_true(holder_take(holder, MIB, NO_LIMIT));
    }
    int64_t before = clock_host_ns();
    fixture_totals();
    assert_true(*next_reap_at >= before + 100 * MILLISECOND);
    assert_true(!ledger_reap_is_due(&fixture.ledger, 0) || clock_host_ns() >= before + 100 * MILLISECOND);
    const int64_t stale_instants[] = {before, INT64_MAX};
    FOR_EACH (instant, stale_instants) {
        *next_reap_at = *instant;
        assert_true(ledger_reap_is_due(&fixture.ledger, 0) && *next_reap_at != *instant);
    }
    FOR_EACH (holder, holders)
        holder_leave(holder);
    assert_true(fixture_totals().used == 0 && *next_reap_at == 0);
}

TEST(a_snapshot_leaves_out_dead_slots_and_changes_nothing)
{
    struct holder live = holder_join(), dead = holder_join();
    assert_true(holder_take(&live, MIB, NO_LIMIT) && holder_take(&dead, 2 * MIB, NO_LIMIT));
    holder_leave(&dead);
    fixture.ledger.file->header.layout.features = 1; /* one that a reader may ignore */
    uint64_t head = fixture.ledger.file->gpus[0].head;
    const struct gpu_snapshot *gpu = fixture_snapshot();
    assert_true(gpu->limit == GIB && gpu->used == MIB && gpu->peak == 3 * MIB);
    assert_int_equal(gpu->process_count, 1); /* both slots are this process's */
    assert_true(gpu->processes[0].pid == getpid() && gpu->processes[0].used == MIB);
    assert_string_equal(gpu->processes[0].command, "holder?");
    assert_int_equal(fixture.ledger.file->gpus[0].head, head);
    holder_leave(&live);
}

TEST(the_newest_failures_are_kept_and_all_are_counted)
{
    struct holder holder = holder_join();
    assert_true(holder_take(&holder, MIB, NO_LIMIT));
    for (uint64_t requested = 1; requested <= 10; requested++)
        ledger_record_failure(&fixture.ledger,
                              &(struct failure_facts){.cause = CAUSE_QUOTA_FULL, .requested = requested},
                              NULL);
    assert_int_equal(fixture_snapshot()->refusals, 10);
    assert_int_equal(fixture.snapshot.failure_count, LEDGER_FAILURES);
    assert_int_equal(fixture.snapshot.failures[0].facts.requested, 10);
    assert_int_equal(holdings_bytes(fixture.snapshot.failures[0].holders[0].pages), MIB);
    holder_leave(&holder);
}

TEST(only_the_first_of_two_openers_was_alone)
{
    struct ledger second;
    assert_true(fixture.ledger.was_alone);
    assert_true(ledger_open(&second, (struct ledger_location){.path = fixture.path}, NULL, &fixture.error));
    assert_false(second.was_alone);
    ledger_close(&second);
}

TEST(a_path_is_claimed_only_if_the_test_for_other_ledgers_works)
{
    struct ctl_file broken = {open(fixture.device, O_PATH), fixture.ctl.node};
    assert_false(ledger_claim_path(&fixture.ledger, &broken, &fixture.error));
    assert_contains(fixture.error.text, "Bad file descriptor");
    close(broken.fd);
    for (int time = 0; time < 2; time++)
        assert_true(ledger_claim_path(&fixture.ledger, &fixture.ctl, &fixture.error));
    fixture.ledger.file->header.id ^= 1;
    assert_false(ledger_claim_path(&fixture.ledger, &fixture.ctl, &fixture.error));
    assert_contains(fixture.error.text, "deleted while in use");
}

TEST(a_failure_that_an_overtaken_writer_has_mixed_is_dropped)
{
    struct holder holders[] = {holder_join(), holder_join()};
    struct ledger_failure *entry = &fixture.ledger.file->failures[1];
    struct failure_holder overtaken = {0};
    for (uint32_t i = 0; i <= LEDGER_FAILURES; i++) {
        ledger_record_failure(
            &fixture.ledger,
            &(struct failure_facts){.cause = CAUSE_QUOTA_FULL, .slot_index = i > 0, .requested = i}, NULL);
        if (i == 0)
            overtaken = entry->holders[0];
    }
    entry->holders[0] = overtaken; /* the first writer's last store arrives late */
    fixture_snapshot();
    assert_int_equal(fixture.snapshot.failure_count, LEDGER_FAILURES - 1);
    for (size_t i = 0; i < fixture.snapshot.failure_count; i++)
        assert_int_equal(fixture.snapshot.failures[i].holders[0].slot_index,
                         fixture.snapshot.failures[i].facts.slot_index);
    FOR_EACH (holder, holders)
        holder_leave(holder);
}

TEST(instants_of_another_boot_are_forgotten_and_those_of_this_one_kept)
{
    struct ledger second;
    uint64_t this_boot = fixture.ledger.file->header.boot_id;
    assert_int_not_equal(this_boot, 0);
    const uint64_t boots[] = {this_boot, 0, this_boot + 1};
    FOR_EACH (boot, boots) {
        fixture.ledger.file->header.boot_id = *boot;
        fixture.ledger.file->gpus[0].paid_until = INT64_MAX;
        assert_true(ledger_open(&second, locate_ledger(fixture.path), NULL, &fixture.error));
        assert_int_equal(second.file->gpus[0].paid_until, INT64_MAX); /* it is in use */
        ledger_close(&second);
        ledger_close(&fixture.ledger);
        assert_true(ledger_open(&fixture.ledger, locate_ledger(fixture.path), NULL, &fixture.error));
        assert_int_equal(fixture.ledger.file->gpus[0].paid_until, *boot == this_boot ? INT64_MAX : 0);
        assert_int_equal(fixture.ledger.file->header.boot_id, this_boot);
    }
}

TEST(an_error_has_the_true_cause_and_errno)
{
    struct ledger other;
    struct ledger_params params = {.limits = &(struct limits){0}, .parent = "", .mode = 0600};
    char path[LEDGER_PATH];
    str_format(path, sizeof path, "%s/absent/q.ledger", fixture.folder);
    assert_true(!ledger_open(&other, locate_ledger(path), &params, &fixture.error) && errno == ENOENT);
    assert_contains(fixture.error.text, "its directory is missing");

    struct rlimit before;
    struct error extending;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4 * MIB, before.rlim_max});
    str_format(path, sizeof path, "%s/new.ledger", fixture.folder);
    int cause = ledger_open(&other, locate_ledger(path), &params, &fixture.error) ? 0 : errno, gpu = 0;
    while (ledger_prepare_rows(&fixture.ledger,
                               ledger_add_gpu(&fixture.ledger, &(struct gpu_id){.uuid = {gpu}}), &extending))
        gpu++;
    setrlimit(RLIMIT_FSIZE, &before);
    assert_int_equal(cause, EFBIG);
    assert_contains(fixture.error.text, "ulimit -f");
    assert_int_equal(gpu, BASE_GPUS);
    assert_contains(extending.text, "ulimit -f");
}

TEST(no_descriptor_of_ours_takes_the_place_of_a_closed_standard_one)
{
    int saved[3];
    for (int fd = 0; fd < 3; fd++) {
        saved[fd] = fcntl(fd, F_DUPFD, 3);
        close(fd);
    }
    int opened = file_open(fixture.path, O_RDWR, 0), missing = file_open("/absent", O_RDONLY, 0),
        cause = errno;
    int still_closed = 0;
    for (int fd = 0; fd < 3; fd++) {
        still_closed += fcntl(fd, F_GETFD) < 0;
        dup2(saved[fd], fd);
        close(saved[fd]);
    }
    assert_true(opened > 2 && still_closed == 3 && missing < 0 && cause == ENOENT);
    close(opened);
}

/* Lines of "offset bytes", in hex, for all that is not zero. */
static int unpack_format_1(void)
{
    ledger_close(&fixture.ledger);
    int fd = open(fixture.path, O_RDWR | O_TRUNC);
    assert_int_equal(ftruncate(fd, 13139968), 0);
    static char text[65536];
    assert_true(file_read(FORMAT_1_FIXTURE, text, sizeof text) > 0);
    for (char *at = text; *at; at++)
        for (off_t offset = strtol(at, &at, 16); *at != '\n'; at += 2) {
            at += *at == ' ';
            uint8_t byte = strtol((char[]){at[0], at[1], '\0'}, NULL, 16);
            assert_int_equal(pwrite(fd, &byte, 1, offset++), 1);
        }
    assert_true(file_lock_byte(fd, F_WRLCK, 1)); /* its first slot is alive, and its second is dead */
    return fd;
}

TEST(a_ledger_of_format_1_stays_readable)
{
    int fd = unpack_format_1();
    const struct gpu_snapshot *gpu = fixture_snapshot();
    assert_true(fixture.snapshot.limits.memory == 4 * GIB &&
                fixture.snapshot.limits.gpu_limits[0].amount == 3 * GIB);
    assert_true(gpu->id.index == 1 && gpu->limit == 3 * GIB && gpu->refusals == 2);
    assert_true(gpu->bytes[KIND_CONTEXT] == 518 * MIB && gpu->bytes[KIND_DATA] == 256 * MIB);
    assert_true(gpu->bytes[KIND_MANAGED] == 32 * MIB && gpu->bytes[KIND_SHARED] == 64 * MIB);
    assert_true(gpu->used == 870 * MIB && gpu->peak == 1388 * MIB);
    assert_int_equal(gpu->process_count, 2);
    assert_true(gpu->processes[0].alive && gpu->processes[0].rank == 3 && !gpu->processes[1].alive);
    assert_contains(gpu->processes[0].command, "python3");
    assert_int_equal(fixture.snapshot.failure_count, 2);
    assert_true(fixture.snapshot.failures[0].facts.requested == 2 * GIB &&
                fixture.snapshot.failures[0].facts.holder_count == 2);

    assert_true(ledger_open(&fixture.ledger, locate_ledger(fixture.path), NULL, &fixture.error));
    assert_int_equal(ledger_add_gpu(&fixture.ledger, &gpu->id), gpu->number);
    close(fd);
}

TEST(a_reader_survives_any_damage)
{
    int fd = unpack_format_1(), readable = 0;
    static const struct {
        size_t start, size;
    } parts[] = {{sizeof(struct ledger_layout), 256},        {offsetof(struct ledger_file, gpus), 512},
                 {offsetof(struct ledger_file, slots), 384}, {offsetof(struct ledger_file, failures[1]), 384},
                 {offsetof(struct ledger_file, rows), 256},  {offsetof(struct ledger_file, shared_mem), 64}};
    FOR_EACH (part, parts)
        for (off_t at = (off_t)part->start; at < (off_t)(part->start + part->size); at += 4) {
            uint32_t whole, damage = at % 8 ? UINT32_MAX : (uint32_t)hash_bytes(&at, sizeof at);
            assert_true(pread(fd, &whole, 4, at) == 4 && pwrite(fd, &damage, 4, at) == 4);
            bool was_read = snapshot_read(&fixture.snapshot, locate_ledger(fixture.path), &fixture.ctl,
                                          SNAPSHOT_FAILURES, &fixture.error);
            if (!was_read)
                assert_contains(fixture.error.text, "damaged");
            readable += was_read;
            snapshot_free(&fixture.snapshot);
            assert_int_equal(pwrite(fd, &whole, 4, at), 4);
        }
    assert_true(readable > 0);
    close(fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_file_that_is_not_understood_is_refused_with_the_cause),
        FIXTURE_TEST(only_a_ledger_that_nobody_has_open_is_replaced_or_removed),
        FIXTURE_TEST(reaping_is_rate_limited_only_in_a_large_quota),
        FIXTURE_TEST(a_snapshot_leaves_out_dead_slots_and_changes_nothing),
        FIXTURE_TEST(the_newest_failures_are_kept_and_all_are_counted),
        FIXTURE_TEST(only_the_first_of_two_openers_was_alone),
        FIXTURE_TEST(a_path_is_claimed_only_if_the_test_for_other_ledgers_works),
        FIXTURE_TEST(a_failure_that_an_overtaken_writer_has_mixed_is_dropped),
        FIXTURE_TEST(instants_of_another_boot_are_forgotten_and_those_of_this_one_kept),
        FIXTURE_TEST(an_error_has_the_true_cause_and_errno),
        FIXTURE_TEST(no_descriptor_of_ours_takes_the_place_of_a_closed_standard_one),
        FIXTURE_TEST(a_ledger_of_format_1_stays_readable),
        FIXTURE_TEST(a_reader_survives_any_damage),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
