#include "scene.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "ledger/reap.h"

struct scene scene;

int scene_set_up(void **state)
{
    (void)state;
    const char *root = getenv("TMPDIR");
    text_format(scene.folder, sizeof scene.folder, "%s/gpuquota-unit-XXXXXX", root ? root : "/tmp");
    assert_non_null(mkdtemp(scene.folder));
    text_format(scene.path, sizeof scene.path, "%s/q.ledger", scene.folder);
    text_format(scene.device, sizeof scene.device, "%s/device", scene.folder);
    scene.witness = witness_of(open(scene.device, O_RDWR | O_CREAT, 0600));
    struct ledger_plan plan = {.terms = &(struct terms){.memory = GIB}, .parent = "", .mode = 0600};
    assert_true(ledger_open(&scene.ledger, scene.path, &plan, &scene.error));
    assert_int_equal(ledger_add_gpu(&scene.ledger, &(struct gpu_id){.size = 16 * GIB}), 0);
    assert_true(ledger_prepare_rows(&scene.ledger, 0, &scene.error));
    assert_true(ledger_prepare_shares(&scene.ledger, 0, &scene.error));
    return 0;
}

int scene_tear_down(void **state)
{
    (void)state;
    view_free(&scene.view);
    ledger_close(&scene.ledger);
    close(scene.witness.fd);
    unlink(scene.path);
    unlink(scene.device);
    return rmdir(scene.folder);
}

struct holder holder_join(void)
{
    struct holder holder = {.witness = witness_of(open(scene.device, O_RDWR))};
    struct applicant applicant = {.anchor = anchor_place(&holder.witness),
                                  .node = holder.witness.node,
                                  .process = process_self(),
                                  .command = "holder\x1B"};
    assert_true(ledger_join(&scene.ledger, &applicant, &holder.witness, &holder.seat, &scene.error));
    return holder;
}

void holder_leave(struct holder *holder)
{
    ledger_leave(&holder->seat);
    close(holder->witness.fd);
}

bool holder_take(const struct holder *holder, uint64_t bytes, uint64_t limit)
{
    struct totals totals;
    if (ledger_promise(&scene.ledger, 0, &holder->seat, bytes, limit, &totals) != VERDICT_GRANTED)
        return false;
    ledger_settle(&scene.ledger, 0, &holder->seat, bytes, KIND_DATA, bytes);
    return true;
}

struct totals scene_totals(void)
{
    static struct holdings holdings;
    struct totals totals;
    ledger_sweep(&scene.ledger, 0, NULL, &scene.witness);
    assert_true(ledger_totals(&scene.ledger, 0, &totals));
    ledger_holdings(&scene.ledger, 0, &holdings);
    uint64_t sum = 0;
    FOR_EACH (row, holdings.pages)
        sum += holdings_bytes(*row);
    assert_int_equal(sum, totals.used);
    return totals;
}

const struct gpu_view *scene_look(void)
{
    view_free(&scene.view);
    assert_true(view_read(&scene.view, scene.path, &scene.witness, VIEW_FAILURES, &scene.error));
    return &scene.view.gpus[0];
}
