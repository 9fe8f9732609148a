/* What the stress programs share: random numbers, the oracle, and a workload of random requests to the
 * simulator. The programs run with the library preloaded, and GPUQUOTA_LEDGER and GPUQUOTA_MEMORY (in MiB)
 * set. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    STRESS_GPUS = 4,
    FIRST_DUP_GPU = 2, /* memory on the GPUs before it is shared by descriptor only */
    OFFERS = 16,
};

_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
uint32_t random_below(uint64_t *rng, uint32_t sides);
uint64_t rng_seed(uint64_t seed, uint64_t number);

#define OPERATIONS(X) \
    X(allocate) X(free) X(export) X(import) X(offer) X(duplicate) X(query) X(mistake) X(reset)
enum operation {
#define AS_CONSTANT(name) OP_##name,
    OPERATIONS(AS_CONSTANT)
#undef AS_CONSTANT
    OP_COUNT
};
extern const char *const op_names[OP_COUNT];

/* In memory that all processes share. */
struct shared_state {
    int socket_pair[2]; /* a socket for exported descriptors */
    _Atomic uint64_t offers[STRESS_GPUS][OFFERS];
    _Atomic uint64_t done[OP_COUNT], succeeded[OP_COUNT];
};

void shared_state_open(struct shared_state *shared_state);
void shared_state_drain(const struct shared_state *shared_state);

/* One for each process; its threads may act at once. A forked child starts another. */
void workload_start(struct shared_state *shared_state);
enum operation workload_choose(uint64_t *rng);
void workload_run(enum operation op, uint64_t *rng);
bool workload_allocate_once(uint32_t gpu, uint64_t bytes);
uint64_t workload_query_used(uint32_t gpu);

/* The simulated driver's own figures. */
uint64_t driver_used(uint32_t gpu);
uint64_t driver_peak(uint32_t gpu);

uint64_t expected_limit(void);

/* While nobody acts: the ledger, and what a new process is told, must both agree with the driver.
 * Returns the bytes in use on all GPUs. */
uint64_t check_counts(struct shared_state *shared_state, const char *when);

/* What `run` and its clean-up do to a ledger: 0 opens and closes it, 1 replaces it, 2 removes it. */
bool ledger_lifecycle_step(uint32_t how);
void hold_ledger(bool held);
