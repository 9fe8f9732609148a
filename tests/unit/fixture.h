/* A fresh ledger with one GPU in a folder of its own, and a plain file that stands for the control device. */
#pragma once
#include "ledger/ledger.h"
#include "ledger/snapshot.h"
#include "unit.h"

extern struct fixture {
    char folder[256], path[300], device[300];
    struct ledger ledger;
    struct ctl_file ctl;
    struct quota_snapshot snapshot;
    struct error error;
} fixture;

int fixture_set_up(void **state);
int fixture_tear_down(void **state);
#define FIXTURE_TEST(name) cmocka_unit_test_setup_teardown(name, fixture_set_up, fixture_tear_down)

/* A slot, with a description of the device of its own. */
struct holder {
    struct ledger_slot slot;
    struct ctl_file ctl;
};

struct holder holder_join(void);
void holder_leave(struct holder *holder);

/* Charges and commits data on the first GPU. */
bool holder_take(const struct holder *holder, uint64_t bytes, uint64_t limit);

/* After reaping, and a check that the total is the sum of the cells. */
struct totals fixture_totals(void);

/* Takes a new snapshot, and returns its first GPU. */
const struct gpu_snapshot *fixture_snapshot(void);
