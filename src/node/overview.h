/* The whole machine at one moment: its GPUs, its quotas, and the processes that no quota counts. */
#pragma once
#include "node/records.h"
#include "node/scan.h"
#include "nvidia/nvml.h"

enum {
    OVERVIEW_GPUS_MAX = 2 * NVML_GPUS_MAX,
    OVERCOMMIT_TEXT_MAX = 200,
};

/* A process that the driver lists and no quota counts. */
struct unmetered_process {
    int32_t pid;
    uint64_t bytes; /* UINT64_MAX if the driver does not say */
    uint32_t user;
    bool is_certain; /* else it may be in a quota that the caller cannot read */
    char command[96];
    const struct record *record; /* for one of gpu_state.others: of its quota */
};

/* Sums over all users, with nested reservations counted once. */
struct card_reservations {
    uint64_t reserved, held;
    size_t waiting; /* jobs that have yet to start, and that this GPU would suit */
};

struct gpu_state {
    struct nvml_gpu device;
    bool is_listed;  /* by the driver; else a ledger names it, and only its id is known */
    int utilization; /* percent, or -1 */
    /* The limits of the active quotas that use it, less those that are suspended or inside another limit. */
    uint64_t committed;
    struct card_reservations reservations;
    bool hides_processes; /* NVML does not list them, so unmetered ones are unknown */
    size_t unmetered_count;
    struct unmetered_process *unmetered;
    /* The processes of quotas that are known only from their records. They follow the unmetered ones. */
    size_t other_count;
};

struct overview {
    struct scan scan;
    struct record_list records;
    struct error driver_error; /* why no GPU is listed, or "" */
    size_t gpu_count;
    struct gpu_state gpus[OVERVIEW_GPUS_MAX];
};

void overview_read(struct overview *overview, const struct search_dirs *dirs);
void overview_free(struct overview *overview);

const struct gpu_state *overview_gpu(const struct overview *overview, const struct gpu_id *id);

/* Whether the record is the first of a running quota whose ledger the caller cannot read. */
bool overview_has_only_record(const struct overview *overview, const struct record *record);

/* The same for the quota's first record that lists the GPU. */
const struct record_gpu *overview_record_gpu(const struct overview *overview, const struct record *record,
                                             const struct gpu_id *id);

/* UINT64_MAX if unknown. */
uint64_t gpu_state_used(const struct gpu_state *card);
uint64_t gpu_state_unmetered_bytes(const struct gpu_state *card);

/* Whether the limits on the GPU add up to more than its size. If so, the message says by how much. */
bool gpu_state_is_overcommitted(const struct gpu_state *gpu, char message[OVERCOMMIT_TEXT_MAX]);
