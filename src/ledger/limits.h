/* What a quota allows: its limits and modes. Everywhere here, 0 means "not given". */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/gpu_id.h"

#define NO_LIMIT UINT64_MAX

/* An amount is bytes, or this flag with millionths of what encloses the quota, or LIMIT_NONE. */
#define LIMIT_FRACTION (UINT64_C(1) << 62)
#define LIMIT_NONE (UINT64_C(1) << 63)
#define LIMIT_WHOLE UINT64_C(1000000)

/* A compute share is in hundredths of a percent. */
#define SHARE_WHOLE 10000

enum {
    GPU_LIMITS_MAX = 32,
    INDEXED_SHARES_MAX = 16,
};

/* Stored in ledgers. */
struct gpu_selector {
    uint8_t uuid[16];
    uint32_t digits; /* of the UUID that must match; 0 selects by index */
    int32_t index;   /* with a UUID: a gpu_id's instance, or 0 for the GPU and each of its instances */
};

/* The index of a selector whose UUID is a MIG instance's own. It matches nothing until it is resolved. */
#define SELECTOR_MIG_UUID (-1)

/* Stored in ledgers, as are the values below: add new ones at the end. */
enum quota_option {
    OPTION_ON_ERROR,
    OPTION_MANAGED,
    OPTION_COMPUTE_POLICY,
    OPTION_MODE,
    OPTION_TIMING,  /* measure GPU time even without a share */
    OPTION_PROFILE, /* log every change beside the ledger */
    OPTION_PRIORITY,
    OPTIONS_MAX = 16,
};
enum {
    ON_ERROR_FAIL = 1,
    ON_ERROR_ALLOW
};
enum {
    MANAGED_CHARGE = 1,
    MANAGED_IGNORE
};
enum {
    POLICY_CAP = 1,
    POLICY_BURST
};
enum {
    MODE_ENFORCE = 1,
    MODE_WARN
};
enum {
    OPTION_OFF = 1,
    OPTION_ON
};

enum priority {
    PRIORITY_LOW = 1,
    PRIORITY_NORMAL,
    PRIORITY_HIGH,
    PRIORITY_NONE, /* takes a priority off, and then reads as 0 */
};

struct gpu_limit {
    struct gpu_selector gpu;
    uint64_t amount;
};

/* The memory to reserve, in the same form as the limits. LIMIT_NONE takes a reservation off. */
struct reserve {
    uint64_t amount;
    uint64_t max; /* the config file's cap, as an amount */
    uint32_t gpu_count, padding;
    struct gpu_limit gpus[GPU_LIMITS_MAX];
};

/* The GPUs that a quota may use. If they are given, every other one is closed to it. */
struct allowed_gpus {
    uint32_t is_given, count;
    struct gpu_selector gpus[GPU_LIMITS_MAX];
};

struct limits {
    uint64_t memory; /* the amount for every GPU that has no limit of its own */
    uint64_t headroom;
    uint32_t compute;
    uint16_t compute_by_index[INDEXED_SHARES_MAX]; /* exceptions to it, by NVML index */
    uint32_t options[OPTIONS_MAX];
    uint32_t gpu_limit_count;
    struct gpu_limit gpu_limits[GPU_LIMITS_MAX];
    struct reserve reserve; /* the fields from here on are newer than release 0.1 */
    uint64_t total;         /* bytes on all GPUs together, or LIMIT_NONE */
    struct allowed_gpus allowed;
    uint64_t idle_suspend; /* nanoseconds, or LIMIT_NONE */
};

enum limits_change {
    LIMITS_FILL,    /* only what was never set, and nothing that could lift a limit already there */
    LIMITS_REPLACE, /* all of it, unless the last replacement gave the same limits */
    LIMITS_FORCE,   /* all of it, undoing any update since */
    LIMITS_UPDATE,  /* what is given; an amount for every GPU also clears those for single ones */
};

/* ---- Limits as values (limits.c) ---- */

bool limits_have_memory(const struct limits *limits);
bool limits_restrict_memory(const struct limits *limits); /* by those, a total or the allowed GPUs */
bool limits_have_any(const struct limits *limits);
void limits_copy_memory(struct limits *to, const struct limits *from);
void limits_copy_compute(struct limits *to, const struct limits *from);
bool gpu_selector_matches(const struct gpu_selector *selector, const struct gpu_id *gpu);
bool gpu_is_allowed(const struct allowed_gpus *allowed, const struct gpu_id *gpu);

/* The amount that was given for exactly this selector, and the one that applies to a GPU; 0 if none. */
uint64_t limits_find_gpu(const struct limits *limits, const struct gpu_selector *selector);
uint64_t limits_value_on(const struct limits *limits, const struct gpu_id *gpu);

/* A process has the lowest priority that any of its quotas gives, or normal if none gives one. The first
 * function returns the lower of two stored values, or 0 if neither gives a priority. */
uint32_t priority_lower(uint32_t one, uint32_t other);
enum priority priority_or_normal(uint32_t stored);
int priority_number(uint32_t stored); /* -1 for low, 0 for normal, 1 for high */

/* Whether a reservation is given at all, be it `none`. */
bool limits_give_reserve(const struct limits *limits);

/* A reservation as memory limits and back, so that one set of functions parses and matches both. */
struct limits reserve_as_limits(const struct reserve *reserve);
void reserve_from_limits(struct reserve *reserve, const struct limits *limits);

/* An amount in bytes; a fraction is of `whole`. 0 for LIMIT_NONE. */
uint64_t amount_bytes(uint64_t amount, uint64_t whole);

/* Whether `inner` certainly allows nothing that `outer` does not: on any GPU, or by its modes or headroom. */
bool limits_are_within(const struct limits *inner, const struct limits *outer);

/* ---- The limits in a ledger (stored_limits.c) ---- */

struct ledger;

/* False if the ledger has no room for another limit for a single GPU. */
bool ledger_change_limits(struct ledger *ledger, const struct limits *limits, enum limits_change change);
void ledger_read_limits(const struct ledger *ledger, struct limits *limits);

/* Whether these were the limits of the last replacement. Any difference is then due to an update. */
bool ledger_was_given(const struct ledger *ledger, const struct limits *limits);

/* A limit by index stays with the GPU that had the index: where a process numbers a GPU differently from the
 * ledger, the tighter of the two limits applies. A new start of the container makes the ledger forget its
 * indexes; note it only while no other process has the ledger open. */
void ledger_note_container_start(struct ledger *ledger, uint64_t start_id);
bool ledger_has_limit_for_index(const struct ledger *ledger, int32_t index);

uint32_t ledger_option(const struct ledger *ledger, enum quota_option option);

/* The idle time after which the quota is suspended, in nanoseconds; 0 if it never is. */
int64_t ledger_idle_suspend(const struct ledger *ledger);

/* The compute share on this GPU; 0 if there is none. */
uint32_t ledger_compute_share(const struct ledger *ledger, const struct gpu_id *gpu);

/* The limit in bytes on this GPU, headroom included, or NO_LIMIT. A fraction is of the parent's limit. It is
 * never above the total. */
uint64_t ledger_limit(const struct ledger *ledger, const struct gpu_id *gpu, uint64_t parent_limit);

/* The limit on all GPUs together, headroom included, or NO_LIMIT. quota/total.h says what counts. */
uint64_t ledger_total_limit(const struct ledger *ledger);

/* The bytes that the quota wants reserved on this GPU, or 0. Never more than its limit or the config file's
 * cap. ledger_wants_reserve is a cheap test for any GPU. */
uint64_t ledger_reserve(const struct ledger *ledger, const struct gpu_id *gpu, uint64_t parent_limit);
bool ledger_wants_reserve(const struct ledger *ledger);

/* The config file's cap in bytes, if the quota asks for a size above it on this GPU; else 0. */
uint64_t ledger_reserve_cap(const struct ledger *ledger, const struct gpu_id *gpu);

/* Placement assigns GPUs to a quota, once. Every other GPU is then closed to it: its limit there is 0.
 * So is a GPU that its limits do not allow. */
bool ledger_assign_gpus(struct ledger *ledger, const struct gpu_id *gpus, size_t count);
bool ledger_is_placed(const struct ledger *ledger);
bool ledger_gpu_is_closed(const struct ledger *ledger, const struct gpu_id *gpu);
