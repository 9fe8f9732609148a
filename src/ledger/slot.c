#include "ledger/slot.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ledger/txn.h"
#include "util/clock.h"
#include "util/file.h"
#include "util/math.h"

#define MEMBER_ANCHORS (UINT64_C(1) << 61) /* the range from here to twice this; shares have the next */
#define PATH_CLAIMS (UINT64_C(1) << 60)    /* the range below theirs */

enum {
    NOT_OPENED = -2
};

struct witness witness_of(int fd)
{
    return (struct witness){fd, file_identity(fd)};
}

uint64_t anchor_place(const struct witness *witness)
{
    uint64_t anchor = MEMBER_ANCHORS + random_u64() % MEMBER_ANCHORS;
    return witness->node && file_lock_byte(witness->fd, F_RDLCK, anchor) ? anchor : 0;
}

void anchor_lift(int fd, uint64_t anchor)
{
    if (anchor)
        file_lock_byte(fd, F_UNLCK, anchor);
}

bool ledger_claim_path(const struct ledger *ledger, const struct witness *witness, struct error *error)
{
    uint64_t name[] = {path_identity("/proc/self/ns/mnt"), path_identity("/"),
                       hash_bytes(ledger->path, strlen(ledger->path))};
    uint64_t first =
        PATH_CLAIMS + hash_bytes(name, sizeof name) % PATH_CLAIMS / LEDGER_LINEAGES * LEDGER_LINEAGES;
    uint64_t own = ledger->file->header.id % LEDGER_LINEAGES, above = LEDGER_LINEAGES - 1 - own;
    if (!name[0] || !witness->node)
        return true;
    /* A lock that is there is found at once, but each that is not costs a walk past all the crowd's. */
    bool is_taken = !file_range_is_locked(witness->fd, first + own, 1) &&
                    ((own && file_range_is_locked(witness->fd, first, own)) ||
                     (above && file_range_is_locked(witness->fd, first + own + 1, above)));
    if (is_taken)
        return fail(error, "the ledger %s was deleted while in use, and its processes still run; stop them",
                    ledger->path);
    file_lock_byte(witness->fd, F_RDLCK, first + own);
    return true;
}

static bool witness_sees(const struct witness *witness, const struct ledger_member *member)
{
    return witness->node && member->anchor && member->node == witness->node;
}

struct survey survey_start(const struct ledger *ledger, const struct witness *witness)
{
    return (struct survey){.ledger = ledger, .witness = witness, .fd = NOT_OPENED};
}

static bool seat_is_locked(struct survey *survey, uint32_t member)
{
    if (survey->fd == NOT_OPENED)
        survey->fd = ledger_reopen(survey->ledger);
    return survey->fd < 0 || file_range_is_locked(survey->fd, LOCK_FIRST_MEMBER + member, 1);
}

bool survey_finds_alive(struct survey *survey, uint32_t member)
{
    const struct ledger_member *entry = &survey->ledger->file->members[member];
    bool locked = witness_sees(survey->witness, entry)
                      ? file_range_is_locked(survey->witness->fd, entry->anchor, 1)
                      : seat_is_locked(survey, member);
    /* The kernel drops a dying process's locks first; the driver then needs a while to free its memory. */
    return locked || process_is_exiting(&entry->process);
}

void survey_end(struct survey *survey)
{
    if (survey->fd >= 0)
        close(survey->fd);
}

bool ledger_member_holds(const struct ledger *ledger, int gpu, uint32_t member)
{
    uint32_t any = 0;
    for (int kind = 0; kind < KIND_COUNT; kind++)
        any |= (uint32_t)ledger->file->rows[gpu][member].cells[kind];
    return any != 0;
}

void ledger_clear_member(struct ledger *ledger, int gpu, uint32_t writer, uint32_t member,
                         uint64_t generation)
{
    struct count count;
    while (count_begin(&count, ledger, gpu) && ledger->file->members[member].generation == generation) {
        for (int kind = 0; kind < KIND_COUNT && count.changes < 2; kind++)
            if (count_get(&count, member_cell(member, kind)))
                count_set(&count, member_cell(member, kind), 0);
        if (count.changes == 0)
            return;
        count_commit(&count, writer);
    }
}

/* A process can exec or die while its memory lives on through a descriptor that it handed over. */
static bool is_still_anchored(const struct ledger_member *entry, const struct witness *witness)
{
    return (witness_sees(witness, entry) && file_range_is_locked(witness->fd, entry->anchor, 1)) ||
           (entry->anchor && process_is_exiting(&entry->process));
}

/* Seats are taken in turn, so that an ended process's figures stay for as long as possible. */
static bool lock_a_seat(struct ledger *ledger, int fd, const struct witness *witness, uint32_t *member)
{
    uint32_t first = atomic_fetch_add(&ledger->file->header.next_member, 1);
    for (uint32_t step = 0; step < LEDGER_MEMBERS; step++) {
        *member = (first % LEDGER_MEMBERS + step) % LEDGER_MEMBERS;
        if (!file_lock_byte(fd, F_WRLCK, LOCK_FIRST_MEMBER + *member))
            continue;
        if (!is_still_anchored(&ledger->file->members[*member], witness)) {
            atomic_fetch_add(&ledger->file->header.next_member, step);
            return true;
        }
        file_lock_byte(fd, F_UNLCK, LOCK_FIRST_MEMBER + *member);
    }
    return false;
}

static void take_over(struct ledger *ledger, const struct applicant *applicant, struct seat *seat)
{
    struct ledger_member *entry = &ledger->file->members[seat->member];
    atomic_raise(&ledger->file->header.member_count, seat->member + 1);
    /* The anchor first: whoever sees the new generation must not judge it by the old anchor. */
    entry->anchor = applicant->anchor;
    entry->node = applicant->node;
    seat->generation = atomic_fetch_add(&entry->generation, 1) + 1;

    for (int gpu = 0; gpu < LEDGER_GPUS; gpu++) {
        if (!ledger->file->gpus[gpu].has_rows)
            continue;
        ledger_clear_member(ledger, gpu, seat->member, seat->member, seat->generation);
        struct ledger_row *row = &ledger->file->rows[gpu][seat->member];
        row->exported = row->peak = row->refusals = 0;
        row->gpu_ns = row->wait_ns = 0;
    }
    entry->process = applicant->process;
    entry->rank = applicant->rank;
    entry->local_rank = applicant->local_rank;
    entry->joined_at = clock_ns(CLOCK_REALTIME);
    entry->frameworks = entry->engines = 0;
    memcpy(entry->command, applicant->command, sizeof entry->command);
}

bool ledger_join(struct ledger *ledger, const struct applicant *applicant, const struct witness *witness,
                 struct seat *seat, struct error *error)
{
    *seat = (struct seat){0};
    int fd = ledger_reopen(ledger);
    if (fd < 0)
        return fail(error, "cannot join the ledger %s: %s", ledger->path, ledger_errno_text());
    if (lock_a_seat(ledger, fd, witness, &seat->member)) {
        void *pin = mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);
        if (pin != MAP_FAILED)
            seat->pin = pin;
        else
            fail(error, "cannot map the ledger %s: %s", ledger->path, strerror(errno));
    } else {
        fail(error, "all %d seats of the ledger %s are taken; a quota serves no more processes at once",
             LEDGER_MEMBERS, ledger->path);
    }
    if (!seat->pin) {
        close(fd);
        return false;
    }
    seat->kept_fd = file_keep_locks(fd, seat->pin);
    take_over(ledger, applicant, seat);
    return true;
}

void ledger_leave(struct seat *seat)
{
    if (seat->pin) {
        file_drop_locks(seat->kept_fd, seat->pin);
        munmap(seat->pin, 1);
    }
    seat->pin = NULL;
}
