#include "fixture.h"
#include "hami/read.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "ledger/ledger.h"

struct fixture fixture;

int fixture_set_up(void **state)
{
    (void)state;
    const char *root = getenv("TMPDIR");
    str_format(fixture.folder, sizeof fixture.folder, "%s/gpuquota-unit-XXXXXX", root ? root : "/tmp");
    assert_non_null(mkdtemp(fixture.folder));
    str_format(fixture.path, sizeof fixture.path, "%s/q.ledger", fixture.folder);
    str_format(fixture.device, sizeof fixture.device, "%s/device", fixture.folder);
    fixture.ctl = ctl_file_of(open(fixture.device, O_RDWR | O_CREAT, 0600));
    struct ledger_params params = {.limits = &(struct limits){.memory = GIB}, .parent = "", .mode = 0600};
    assert_true(ledger_open(&fixture.ledger, locate_ledger(fixture.path), &params, &fixture.error));
    assert_int_equal(ledger_add_gpu(&fixture.ledger, &(struct gpu_id){.size = 16 * GIB}), 0);
    assert_true(ledger_prepare_rows(&fixture.ledger, 0, &fixture.error));
    assert_true(ledger_prepare_shared_mem(&fixture.ledger, 0, &fixture.error));
    return 0;
}

int fixture_tear_down(void **state)
{
    (void)state;
    snapshot_free(&fixture.snapshot);
    ledger_close(&fixture.ledger);
    close(fixture.ctl.fd);
    unlink(fixture.path);
    unlink(fixture.device);
    return rmdir(fixture.folder);
}

struct holder holder_join(void)
{
    struct holder holder = {.ctl = ctl_file_of(open(fixture.device, O_RDWR))};
    struct slot_params params = {.liveness_lock = liveness_lock_take(&holder.ctl),
                                 .node = holder.ctl.node,
                                 .process = process_self(),
                                 .command = "holder\x1B"};
    assert_true(ledger_join(&fixture.ledger, &params, &holder.ctl, &holder.slot, &fixture.error));
    return holder;
}

void holder_leave(struct holder *holder)
{
    ledger_leave(&holder->slot);
    close(holder->ctl.fd);
}

bool holder_take(const struct holder *holder, uint64_t bytes, uint64_t limit)
{
    struct totals totals;
    if (ledger_try_charge(&fixture.ledger, 0, &holder->slot, bytes, limit, &totals) != CHARGE_GRANTED)
        return false;
    ledger_commit(&fixture.ledger, 0, &holder->slot, bytes, KIND_DATA, bytes);
    return true;
}

struct totals fixture_totals(void)
{
    static struct holdings holdings;
    struct totals totals;
    ledger_reap(&fixture.ledger, 0, NULL, &fixture.ctl);
    assert_true(ledger_totals(&fixture.ledger, 0, &totals));
    ledger_holdings(&fixture.ledger, 0, &holdings);
    uint64_t sum = 0;
    FOR_EACH (row, holdings.pages)
        sum += holdings_bytes(*row);
    assert_int_equal(sum, totals.used);
    return totals;
}

const struct gpu_snapshot *fixture_snapshot(void)
{
    snapshot_free(&fixture.snapshot);
    assert_true(snapshot_read(&fixture.snapshot, locate_ledger(fixture.path), &fixture.ctl, SNAPSHOT_FAILURES,
                              &fixture.error));
    return &fixture.snapshot.gpus[0];
}
