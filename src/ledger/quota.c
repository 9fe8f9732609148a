/* What the header records about the quota as a whole, apart from its limits. */
#include <string.h>

#include "ledger/format.h"
#include "util/clock.h"

uint64_t ledger_id(const struct ledger *ledger)
{
    return ledger->file->header.id;
}

void ledger_parent(const struct ledger *ledger, char path[LEDGER_PATH])
{
    str_copy(path, LEDGER_PATH, ledger->file->header.parent);
}

static void store_command(struct ledger_run *run, char *const *command)
{
    char text[sizeof run->command] = "";
    str_join(text, sizeof text, command);
    memcpy(run->command, text, sizeof text);
}

void ledger_note_run_waiting(struct ledger *ledger, char *const *command)
{
    if (ledger->file->header.run.started_at)
        return;
    store_command(&ledger->file->header.run, command);
    ledger->file->header.schedule.state = STATE_WAITING;
}

void ledger_note_run_start(struct ledger *ledger, char *const *command)
{
    struct ledger_run *run = &ledger->file->header.run;
    store_command(run, command);
    ledger->file->header.schedule.state = 0;
    run->ended_at = 0;
    run->wait_status = 0;
    run->started_at = clock_ns(CLOCK_REALTIME);
}

/* Several runs may share the quota. One's success must not hide that another failed while it ran. */
void ledger_note_run_end(struct ledger *ledger, int wait_status)
{
    struct ledger_run *run = &ledger->file->header.run;
    if (wait_status != 0)
        run->wait_status = wait_status;
    run->ended_at = clock_ns(CLOCK_REALTIME);
}

void ledger_note_uncounted(struct ledger *ledger, const char *reason, bool was_refused)
{
    struct ledger_header *header = &ledger->file->header;
    str_copy(header->uncounted_reason, sizeof header->uncounted_reason, reason);
    header->uncounted_was_refused = was_refused;
    header->uncounted_at = clock_ns(CLOCK_REALTIME);
    header->has_uncounted = 1;
}

bool ledger_has_uncounted(const struct ledger *ledger)
{
    return ledger->file->header.has_uncounted;
}

bool ledger_note_oversized_limit(struct ledger *ledger, uint64_t bytes)
{
    return atomic_exchange(&ledger->file->header.oversized_limit, bytes) != bytes;
}

struct collectives *ledger_collectives(const struct ledger *ledger)
{
    return ledger->is_multi_user ? NULL : &ledger->file->header.collectives;
}
