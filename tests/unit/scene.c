#include "scene.h"
#include "hami/read.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "ledger/ledger.h"

struct scene scene;

int scene_set_up(void **state)
{
    (void)state;
    const char *root = getenv("TMPDIR");
    str_format(scene.folder, sizeof scene.folder, "%s/gpuquota-unit-XXXXXX", root ? root : "/tmp");
    assert_non_null(mkdtemp(scene.folder));
    str_format(scene.path, sizeof scene.path, "%s/q.ledger", scene.folder);
    str_format(scene.device, sizeof scene.device, "%s/device", scene.folder);
    scene.ctl = ctl_file_of(open(scene.device, O_RDWR | O_CREAT, 0600));
    struct ledger_params plan = {.limits = &(struct limits){.memory = GIB}, .parent = "", .mode = 0600};
    assert_true(ledger_open(&scene.ledger, locate_ledger(scene.path), &plan, &scene.error));
    assert_int_equal(ledger_add_gpu(&scene.ledger, &(struct gpu_id){.size = 16 * GIB}), 0);
    assert_true(ledger_prepare_rows(&scene.ledger, 0, &scene.error));
    assert_true(ledger_prepare_shared_mem(&scene.ledger, 0, &scene.error));
    return 0;
}

int scene_tear_down(void **state)
{
    (void)state;
    snapshot_free(&scene.view);
    ledger_close(&scene.ledger);
    close(scene.ctl.fd);
    unlink(scene.path);
    unlink(scene.device);
    return rmdir(scene.folder);
}

struct holder holder_join(void)
{
    struct holder holder = {.ctl = ctl_file_of(open(scene.device, O_RDWR))};
    struct slot_params params = {.liveness_lock = liveness_lock_take(&holder.ctl),
                                 .node = holder.ctl.node,
                                 .process = process_self(),
                                 .command = "holder\x1B"};
    assert_true(ledger_join(&scene.ledger, &params, &holder.ctl, &holder.slot, &scene.error));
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
    if (ledger_try_charge(&scene.ledger, 0, &holder->slot, bytes, limit, &totals) != CHARGE_GRANTED)
        return false;
    ledger_commit(&scene.ledger, 0, &holder->slot, bytes, KIND_DATA, bytes);
    return true;
}

struct totals scene_totals(void)
{
    static struct holdings holdings;
    struct totals totals;
    ledger_reap(&scene.ledger, 0, NULL, &scene.ctl);
    assert_true(ledger_totals(&scene.ledger, 0, &totals));
    ledger_holdings(&scene.ledger, 0, &holdings);
    uint64_t sum = 0;
    FOR_EACH (row, holdings.pages)
        sum += holdings_bytes(*row);
    assert_int_equal(sum, totals.used);
    return totals;
}

const struct gpu_snapshot *scene_look(void)
{
    snapshot_free(&scene.view);
    assert_true(
        snapshot_read(&scene.view, locate_ledger(scene.path), &scene.ctl, SNAPSHOT_FAILURES, &scene.error));
    return &scene.view.gpus[0];
}
