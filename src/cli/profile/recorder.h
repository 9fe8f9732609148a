/* The part of `run --profile` that works while the command does. The library logs charges and refunds; the
 * recorder notes what nobody inside can: when a process is gone, and when a limit changes. */
#pragma once
#include <pthread.h>

#include "ledger/ledger.h"

struct sighting {
    int64_t at; /* on the monotonic clock */
    bool is_limit;
    uint32_t subject; /* the GPU's number, or the member that ended */
    uint64_t value;   /* the limit, or the member's generation */
};

struct recorder {
    struct ledger *ledger;
    int log; /* open for reading */
    int64_t started_at, looked_at;
    size_t count;
    struct sighting *sightings;

    pthread_t thread;
    bool has_thread;
    _Atomic bool should_stop;
    uint64_t limits[LEDGER_GPUS], generations[LEDGER_SLOTS];
    bool has_ended[LEDGER_SLOTS];
};

/* Before the command starts: makes the log, and turns logging on. */
bool recorder_open(struct recorder *recorder, struct ledger *ledger, struct error *error);

/* After it has started, so that the thread inherits the blocked signals. */
void recorder_start(struct recorder *recorder);
void recorder_stop(struct recorder *recorder);
