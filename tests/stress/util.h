/* What the stress programs share: dice, the oracle, and a tenant that does random things on the simulator.
 * The programs run with the library preloaded, and GPUQUOTA_LEDGER and GPUQUOTA_MEMORY (in MiB) set. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    STRESS_GPUS = 4,
    FIRST_DUP_GPU = 2, /* memory on the GPUs before it is shared by descriptor only */
    OFFERS = 16,
};

_Noreturn void give_up(const char *format, ...) __attribute__((format(printf, 1, 2)));
uint32_t roll(uint64_t *dice, uint32_t sides);
uint64_t new_dice(uint64_t seed, uint64_t number);

#define ACTS(X) X(allocate) X(free) X(export) X(import) X(offer) X(duplicate) X(query) X(mistake) X(reset)
enum act {
#define AS_CONSTANT(name) ACT_##name,
    ACTS(AS_CONSTANT)
#undef AS_CONSTANT
    ACT_COUNT
};
extern const char *const act_names[ACT_COUNT];

/* In memory that all processes share. */
struct commons {
    int post[2]; /* a socket for exported descriptors */
    _Atomic uint64_t offers[STRESS_GPUS][OFFERS];
    _Atomic uint64_t done[ACT_COUNT], succeeded[ACT_COUNT];
};

void commons_open(struct commons *commons);
void commons_empty_post(const struct commons *commons);

/* One for each process; its threads may act at once. A forked child starts another. */
void tenant_start(struct commons *commons);
enum act tenant_choose(uint64_t *dice);
void tenant_act(enum act act, uint64_t *dice);
bool tenant_take_a_little(uint32_t gpu);
uint64_t tenant_sees_used(uint32_t gpu);

/* The simulated driver's own figures. */
uint64_t driver_used(uint32_t gpu);
uint64_t driver_peak(uint32_t gpu);

uint64_t expected_limit(void);

/* While nobody acts: the ledger, and what a new process is told, must both agree with the driver.
 * Returns the bytes in use on all GPUs. */
uint64_t check_counts(struct commons *commons, const char *when);

/* What `run` and its clean-up do to a ledger: 0 opens and closes it, 1 replaces it, 2 removes it. */
bool meddle_with_ledger(uint32_t how);
void hold_ledger(bool held);
