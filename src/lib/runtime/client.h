/* An account is one driver client's seat at every level of the chain. Like the rest of this folder's private
 * headers, it needs the session lock. */
#pragma once
#include "ledger/ledger.h"
#include "lib/runtime/state.h"

/* A GPU as this process knows it. Never freed. */
struct gpu {
    struct gpu *next;
    struct gpu_id id;
    int numbers[LEVELS_MAX]; /* in each ledger; -1 if that had no room */
    int64_t swept_at, sweep_cost;
    bool has_been_used;
};

struct account {
    struct account *next;
    unsigned references;
    unsigned fork_count; /* of the process that made it */
    int fd;
    uint64_t liveness_lock, node;
    uint32_t engines;
    bool is_seated;
    struct ledger_slot slots[LEVELS_MAX];
    uint64_t last_failures[LEVELS_MAX];
};

/* To be called before the ledgers are touched: now and then it looks for one that has been cut short. */
void guard_ledgers(void);

struct gpu *gpu_register(const struct gpu_id *id);

/* Each level's limit, and the tightest. */
uint64_t gpu_limits(const struct gpu *gpu, uint64_t level_limits[LEVELS_MAX]);

enum urgency {
    REAP_NOW,
    REAP_IF_CHEAP, /* a quota of many processes is swept only now and then */
    REAP_IF_DUE,
};
void gpu_reap(struct gpu *gpu, int fd, enum urgency urgency);
int64_t gpu_next_sweep(const struct gpu *gpu);

struct account *account_open(int fd);
void account_release(struct account *account, int fd);

/* False for one that came through any kind of fork: its seats are the parent's to write with. */
bool account_is_ours(const struct account *account);

/* True once the control file that it was opened on has been closed everywhere. */
bool account_is_orphaned(const struct account *account, const struct ctl_file *ctl);

/* Takes the seats, and the space for counting on this GPU. */
bool account_prepare(struct account *account, const struct gpu *gpu, int fd, struct error *error);
void account_add_engine(struct account *account, uint32_t engine);

/* A reference to an account that may write on the holder's behalf, or NULL. */
struct account *account_writer(struct account *holder, const struct gpu *gpu, int fd);

void accounts_after_fork(void);
