/* The whole machine at one moment: its cards, its quotas, and the processes that no quota counts. */
#pragma once
#include "node/scan.h"
#include "nvidia/nvml.h"

enum {
    OVERVIEW_CARDS = 2 * INVENTORY_MOST
};

/* A process as the driver lists it. */
struct gpu_process {
    int32_t pid;
    uint64_t bytes; /* UINT64_MAX if the driver does not say */
    /* The rest is filled in for unmetered ones. */
    uint32_t user;
    bool is_certain; /* else it may be in a quota that the caller cannot read */
    char command[96];
};

struct card_state {
    struct card card;
    bool is_listed;  /* by the driver; else a ledger names it, and only its id is known */
    int utilization; /* percent, or -1 */
    /* The limits of the active quotas that use it, less those inside another limit. */
    uint64_t committed;
    size_t unmetered_count;
    struct gpu_process *unmetered;
};

struct overview {
    struct findings findings;
    struct error driver_trouble; /* why no card is listed, or "" */
    size_t card_count;
    struct card_state cards[OVERVIEW_CARDS];
};

void overview_read(struct overview *overview, const struct places *places);
void overview_free(struct overview *overview);

const struct card_state *overview_card(const struct overview *overview, const struct gpu_id *id);

/* UINT64_MAX if unknown. */
uint64_t card_used(const struct card_state *card);
uint64_t card_unmetered_bytes(const struct card_state *card);

/* If the limits add up to more than the card, says so. */
bool card_is_overcommitted(const struct card_state *card, struct error *message);

/* Compute and graphics processes, each once. The caller frees the list. */
size_t card_processes(const struct card *card, struct gpu_process **processes);
