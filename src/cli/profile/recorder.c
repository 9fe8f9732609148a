#include "cli/profile/profile.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "ledger/profile_format.h"
#include "util/array.h"
#include "util/clock.h"

#define POLL_PERIOD (10 * MILLISECOND)

enum {
    PAUSE_FACTOR = 50 /* so that polling takes 2% of a core at most */
};

bool recorder_open(struct recorder *recorder, struct ledger *ledger, struct error *error)
{
    char path[LEDGER_PATH + sizeof PROFILE_SUFFIX];
    str_format(path, sizeof path, "%s" PROFILE_SUFFIX, ledger->path);
    bool is_in_use = ledger_option(ledger, OPTION_PROFILE) == OPTION_ON; /* by another run of this name */
    recorder->log = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | (is_in_use ? 0 : O_TRUNC), 0600);
    if (recorder->log < 0)
        return fail(error, "cannot create the profile's log %s: %s", path, strerror(errno));
    ledger_change_limits(ledger, &(struct limits){.options[OPTION_PROFILE] = OPTION_ON}, LIMITS_UPDATE);
    recorder->ledger = ledger;
    recorder->started_at = recorder->polled_at = clock_ns(CLOCK_MONOTONIC);
    return true;
}

/* An event is dated to the previous poll, so that a dead process's memory never overlaps its successor's. */
static void add_event(struct recorder *recorder, bool is_limit, uint32_t index, uint64_t value)
{
    struct recorded_event *event = ARRAY_PUSH(recorder->events, recorder->count);
    if (event)
        *event = (struct recorded_event){recorder->polled_at, is_limit, index, value};
}

static void poll_slot(struct recorder *recorder, struct liveness_check *check, uint32_t slot_index)
{
    uint64_t generation = ledger_slot_generation(recorder->ledger, slot_index),
             known = recorder->generations[slot_index];
    if (generation != known) {
        if (known && !recorder->has_ended[slot_index])
            add_event(recorder, false, slot_index, known);
        recorder->generations[slot_index] = generation;
        recorder->has_ended[slot_index] = false;
    }
    if (generation && !recorder->has_ended[slot_index] && !slot_is_alive(check, slot_index)) {
        add_event(recorder, false, slot_index, generation);
        recorder->has_ended[slot_index] = true;
    }
}

static void poll_ledger(struct recorder *recorder)
{
    const struct ledger *ledger = recorder->ledger;
    int64_t now = clock_ns(CLOCK_MONOTONIC);
    struct liveness_check check = liveness_check_start(ledger, control_file());
    for (uint32_t slot_index = 0; slot_index < ledger_slot_count(ledger); slot_index++)
        poll_slot(recorder, &check, slot_index);
    liveness_check_end(&check);
    for (int number = 0; number < ledger_gpu_count(ledger); number++) {
        struct gpu_id id;
        uint64_t limit = ledger_gpu_id(ledger, number, &id) ? ledger_gpu_limit(ledger, number) : 0;
        if (limit != recorder->limits[number])
            add_event(recorder, true, number, limit);
        recorder->limits[number] = limit;
    }
    recorder->polled_at = now;
}

static void *poll_until_stopped(void *context)
{
    struct recorder *recorder = context;
    while (!recorder->should_stop) {
        /* Testing many slots is slow, so the pause grows with it. */
        int64_t start = clock_ns(CLOCK_THREAD_CPUTIME_ID);
        poll_ledger(recorder);
        int64_t pause = PAUSE_FACTOR * (clock_ns(CLOCK_THREAD_CPUTIME_ID) - start);
        do
            sleep_ns(POLL_PERIOD);
        while ((pause -= POLL_PERIOD) > 0 && !recorder->should_stop);
    }
    return NULL;
}

void recorder_start(struct recorder *recorder)
{
    int status = pthread_create(&recorder->thread, NULL, poll_until_stopped, recorder);
    recorder->has_thread = !status;
    if (status)
        log_msg("warning: the profile will not show when processes end: cannot start a thread: %s",
                strerror(status));
}

void recorder_stop(struct recorder *recorder)
{
    recorder->should_stop = true;
    if (recorder->has_thread)
        pthread_join(recorder->thread, NULL);
    poll_ledger(recorder);
}
