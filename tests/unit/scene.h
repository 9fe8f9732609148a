/* A fresh ledger with one GPU in a folder of its own, and a plain file that stands for the control device. */
#pragma once
#include "ledger/ledger.h"
#include "ledger/snapshot.h"
#include "unit.h"

extern struct scene {
    char folder[256], path[300], device[300];
    struct ledger ledger;
    struct ctl_file ctl;
    struct quota_snapshot view;
    struct error error;
} scene;

int scene_set_up(void **state);
int scene_tear_down(void **state);
#define SCENE_TEST(name) cmocka_unit_test_setup_teardown(name, scene_set_up, scene_tear_down)

/* A member, with a description of the device of its own. */
struct holder {
    struct ledger_slot slot;
    struct ctl_file ctl;
};

struct holder holder_join(void);
void holder_leave(struct holder *holder);

/* Promises and settles data on the first GPU. */
bool holder_take(const struct holder *holder, uint64_t bytes, uint64_t limit);

/* After a sweep, and a check that the total is the sum of the cells. */
struct totals scene_totals(void);

/* Reads the view anew, and returns its first GPU. */
const struct gpu_snapshot *scene_look(void);
