/* What `suspend` and `resume` share: the quotas that they act on, and a view of their members. */
#pragma once
#include "cli/reservations.h"
#include "node/scan.h"

/* The quota of this name; or without one, the active quotas of the --user, each after those inside it. */
bool find_targets(const char *name, struct quota_list *list, struct error *error);

/* An open target does not keep its quota active. */
struct target {
    char label[QUOTA_LABEL_MAX];
    struct ledger ledger;
    struct reservation_set reservations; /* opened by target_open_room */
    struct swap_room room;

    /* As of the last target_look. */
    uint32_t signals, desired;
    struct members members;
    int64_t changed_at; /* CLOCK_MONOTONIC; when the state of the quota or of a member last changed */
};

/* Fails for a quota that has ended or has yet to start. Close the target in any case. */
bool target_open(struct target *target, const struct quota_snapshot *quota, struct error *error);
bool target_open_room(struct target *target, struct error *error);
void target_close(struct target *target);

/* False once the quota has ended. */
bool target_look(struct target *target);

/* Sleeps until a state changes, but only for a moment. */
void target_wait(const struct target *target);

/* Returns the word that it has stored. */
uint32_t change_desired(struct ledger *ledger, enum desired_state state);

/* Finds a stopped member whose state is in this range, and says so. */
bool find_stopped_member(const struct ledger *ledger, enum member_state first, enum member_state last,
                         struct error *reason);

/* Those that are suspended or being restored, on all GPUs. */
uint64_t bytes_on_host(const struct members *members);

/* Of the members in this range of states. */
unsigned count_members(const struct members *members, enum member_state first, enum member_state last);
