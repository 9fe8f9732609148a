/* What a quota allows: its limits and modes. Everywhere here, 0 means "not given". */
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "util/gpu_id.h"

#define NO_LIMIT UINT64_MAX

/* An amount is bytes, or this flag with millionths of what encloses the quota, or AMOUNT_UNLIMITED. */
#define AMOUNT_FRACTION (UINT64_C(1) << 62)
#define AMOUNT_UNLIMITED (UINT64_C(1) << 63)
#define AMOUNT_WHOLE UINT64_C(1000000)

/* A compute share is in hundredths of a percent. */
#define SHARE_WHOLE 10000

enum {
    TERMS_RULES = 32,
    TERMS_INDEXED_SHARES = 16,
};

/* Stored in ledgers. */
struct gpu_selector {
    uint8_t uuid[16];
    uint32_t digits; /* of the UUID that must match; 0 selects by index */
    int32_t index;
};

/* Stored in ledgers, as are the values below: add to the ends. */
enum choice {
    CHOICE_ON_ERROR,
    CHOICE_MANAGED,
    CHOICE_COMPUTE_POLICY,
    CHOICE_MODE,
    CHOICE_TIMING,  /* measure GPU time even without a share */
    CHOICE_PROFILE, /* log every change beside the ledger */
    CHOICE_ROOM = 16,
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
    CHOICE_OFF = 1,
    CHOICE_ON
};

struct memory_rule {
    struct gpu_selector gpu;
    uint64_t amount;
};

struct terms {
    uint64_t memory; /* the amount for every GPU that has no rule */
    uint64_t headroom;
    uint32_t compute;
    uint16_t compute_by_index[TERMS_INDEXED_SHARES]; /* exceptions to it, by NVML index */
    uint32_t choices[CHOICE_ROOM];
    uint32_t rule_count;
    struct memory_rule rules[TERMS_RULES];
};

enum terms_change {
    TERMS_FILL,    /* only what was never set, and nothing that could lift a limit already there */
    TERMS_REPLACE, /* all of it, unless these very terms were the last to replace it */
    TERMS_UPDATE,  /* what is given; an amount for every GPU also ends the rules for single ones */
};

struct ledger;

bool terms_limit_memory(const struct terms *terms);
bool terms_limit_anything(const struct terms *terms);
bool gpu_selector_matches(const struct gpu_selector *selector, const struct gpu_id *gpu);

/* False if the ledger has no room for another rule. */
bool ledger_change_terms(struct ledger *ledger, const struct terms *terms, enum terms_change change);
void ledger_read_terms(const struct ledger *ledger, struct terms *terms);

/* The compute share on this GPU; 0 if there is none. */
uint32_t ledger_compute_share(const struct ledger *ledger, const struct gpu_id *gpu);

/* The limit in bytes on this GPU, headroom included, or NO_LIMIT. Fractions are of the ceiling. */
uint64_t ledger_limit(const struct ledger *ledger, const struct gpu_id *gpu, uint64_t ceiling);
