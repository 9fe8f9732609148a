/* The table of GPUs, and the single-flight lookup into it. */
#include <limits.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ledger/internal.h"
#include "util/clock.h"
#include "util/hash.h"

#define LOOKUP_TIMEOUT (40 * MILLISECOND)

enum {
    FUTEX_OP_WAIT,
    FUTEX_OP_WAKE
};

/* An entry's lookup_answer is value << 32 | key << SEQUENCE_BITS | the low bits of the sequence. */
enum {
    SEQUENCE_BITS = 27,
    SEQUENCE_MASK = (1 << SEQUENCE_BITS) - 1
};

static uint64_t key_of(const struct gpu_id *id)
{
    return hash_bytes(id, offsetof(struct gpu_id, index));
}

int ledger_gpu_count(const struct ledger *ledger)
{
    int count = 0, capacity = ledger_is_extended(ledger) ? LEDGER_GPUS : BASE_GPUS;
    while (count < capacity && gpu_entry(ledger, count)->key)
        count++;
    return count;
}

int ledger_find_gpu(const struct ledger *ledger, const struct gpu_id *id)
{
    uint64_t key = key_of(id);
    for (int gpu = 0, count = ledger_gpu_count(ledger); gpu < count; gpu++)
        if (gpu_entry(ledger, gpu)->key == key && gpu_entry(ledger, gpu)->has_id)
            return gpu;
    return -1;
}

static bool extend(struct ledger *ledger)
{
    struct ledger_file *file = ledger->file;
    if (!ledger_allocate(ledger, (char *)(file + 1) - 1, 1) ||
        !ledger_allocate(ledger, file->extension.gpus, sizeof file->extension.gpus))
        return false;
    file->header.extension = EXTENSION_MAGIC;
    return true;
}

int ledger_add_gpu(struct ledger *ledger, const struct gpu_id *id)
{
    uint64_t key = key_of(id);
    for (int gpu = 0; gpu < LEDGER_GPUS; gpu++) {
        if (gpu == BASE_GPUS && !ledger_is_extended(ledger) && !extend(ledger))
            return -1;
        struct ledger_gpu *entry = gpu_entry(ledger, gpu);
        uint64_t seen = 0;
        if (!atomic_compare_exchange_strong(&entry->key, &seen, key) && seen != key)
            continue;
        /* The process that set the key may have died here, so every caller completes the entry. */
        if (!entry->has_id) {
            entry->id = *id;
            entry->has_id = 1;
        }
        int32_t stored = entry->id.index;
        if (stored != id->index && id->index >= 0 &&
            (stored < 0 ||
             (!ledger_has_limit_for_index(ledger, stored) && ledger_has_limit_for_index(ledger, id->index))))
            entry->id.index = id->index;
        return gpu;
    }
    return -1;
}

bool ledger_gpu_id(const struct ledger *ledger, int gpu, struct gpu_id *id)
{
    bool has_id = gpu_entry(ledger, gpu)->has_id;
    *id = gpu_entry(ledger, gpu)->id;
    return has_id;
}

static bool prepare(struct ledger *ledger, _Atomic uint32_t *done, void *section, size_t size,
                    struct error *error)
{
    if (*done)
        return true;
    if (!ledger_allocate(ledger, section, size))
        return fail(error, "cannot extend the ledger %s: %s", ledger->path, ledger_errno_text());
    *done = 1;
    return true;
}

bool ledger_prepare_rows(struct ledger *ledger, int gpu, struct error *error)
{
    if (gpu < 0 && ledger_gpu_count(ledger) == LEDGER_GPUS)
        return fail(error, "the ledger %s has no room for more than %d GPUs", ledger->path, LEDGER_GPUS);
    if (gpu < 0)
        return fail(error, "cannot extend the ledger %s: %s", ledger->path, ledger_errno_text());
    return prepare(ledger, &gpu_entry(ledger, gpu)->has_rows, gpu_rows(ledger, gpu),
                   LEDGER_SLOTS * sizeof(struct ledger_row), error);
}

bool ledger_prepare_shared_mem(struct ledger *ledger, int gpu, struct error *error)
{
    return prepare(ledger, &gpu_entry(ledger, gpu)->has_shared_mem, gpu_shared_mem(ledger, gpu),
                   LEDGER_SHARED_MEM_MAX * sizeof(struct shared_mem), error);
}

bool ledger_gpu_is_counted(const struct ledger *ledger, int gpu)
{
    return gpu_entry(ledger, gpu)->has_rows;
}

void ledger_note_parent_limit(struct ledger *ledger, int gpu, uint64_t bytes)
{
    /* A needless store would take the cache line from every other process. */
    if (gpu_entry(ledger, gpu)->parent_limit != bytes)
        gpu_entry(ledger, gpu)->parent_limit = bytes;
}

uint64_t ledger_gpu_limit(const struct ledger *ledger, int gpu)
{
    const struct ledger_gpu *entry = gpu_entry(ledger, gpu);
    uint64_t parent_limit = entry->parent_limit;
    return ledger_limit(ledger, &entry->id, parent_limit ? parent_limit : entry->id.size);
}

uint64_t ledger_gpu_version(const struct ledger *ledger, int gpu)
{
    return gpu_entry(ledger, gpu)->head >> 16;
}

struct ledger_watch ledger_watch_start(const struct ledger *ledger, int gpu)
{
    /* Every release counts a change of limits in the first entry, but not every one in the extension. */
    const _Atomic uint64_t *changes =
        &gpu_entry(ledger, gpu >= 0 && gpu < BASE_GPUS ? gpu : 0)->limit_changes;
    struct ledger_watch watch = {{changes, changes}, {*changes, *changes}, ledger->original != NULL};
    int count = gpu < 0 ? ledger_gpu_count(ledger) : 0;
    if (gpu >= 0) {
        watch.words[1] = &gpu_entry(ledger, gpu)->head;
        watch.values[1] = *watch.words[1];
    } else if (count < LEDGER_GPUS) {
        bool must_extend = count == BASE_GPUS && !ledger_is_extended(ledger);
        watch.words[1] = must_extend ? &ledger->file->header.extension : &gpu_entry(ledger, count)->key;
        watch.values[1] = 0;
    }
    for (int i = 0; ledger->original && i < 2; i++)
        watch.words[i] = original_of(ledger, watch.words[i]);
    return watch;
}

/* A key's sequence rises as each lookup begins and as it ends, so it is odd while one is under way. */
uint32_t ledger_lookup_sequence(const struct ledger *ledger, uint32_t key)
{
    return ledger->file->header.lookup_sequences[key % LEDGER_LOOKUP_KEYS];
}

static int find_answer(const struct ledger *ledger, uint32_t key, uint32_t sequence, uint32_t *value)
{
    uint32_t steps_since = ledger_lookup_sequence(ledger, key) - sequence;
    for (int gpu = 0, count = ledger_gpu_count(ledger); gpu < count; gpu++) {
        uint64_t answer = gpu_entry(ledger, gpu)->lookup_answer;
        uint32_t later_by = ((uint32_t)answer - sequence) & SEQUENCE_MASK;
        if (answer && (uint32_t)answer >> SEQUENCE_BITS == key && later_by && later_by <= steps_since) {
            *value = answer >> 32;
            return gpu;
        }
    }
    return -1;
}

/* A slow lookup may belong to a process that has stopped or died. After the timeout, one waiter begins
 * another, and the rest wait afresh. */
int ledger_lookup_wait(struct ledger *ledger, uint32_t key, uint32_t sequence, struct ledger_lookup *lookup,
                       uint32_t *value)
{
    *lookup = (struct ledger_lookup){.key = key};
    if (key >= LEDGER_LOOKUP_KEYS)
        return -1;
    _Atomic uint32_t *word = &ledger->file->header.lookup_sequences[key];
    int64_t deadline = 0;
    for (uint32_t awaited = 0;;) {
        uint32_t seen = *word, next = (seen + 1) | 1;
        int gpu = find_answer(ledger, key, sequence, value);
        if (gpu >= 0)
            return gpu;
        int64_t now = clock_ns(CLOCK_MONOTONIC);
        if (seen != awaited)
            deadline = now + LOOKUP_TIMEOUT;
        awaited = seen;
        if (seen % 2 && now < deadline) {
            syscall(SYS_futex, word, FUTEX_OP_WAIT, seen, &(struct timespec){.tv_nsec = deadline - now}, NULL,
                    0);
        } else if (atomic_compare_exchange_strong(word, &seen, next)) {
            lookup->sequence = next;
            return -1;
        }
    }
}

void ledger_lookup_finish(struct ledger *ledger, const struct ledger_lookup *lookup, const struct gpu_id *id,
                          uint32_t value)
{
    uint32_t sequence = lookup->sequence;
    if (!sequence)
        return;
    int gpu = id ? ledger_find_gpu(ledger, id) : -1;
    /* An old entry may have another size, from before ECC was switched on or off. */
    if (gpu >= 0 && gpu_entry(ledger, gpu)->id.size == id->size)
        gpu_entry(ledger, gpu)->lookup_answer =
            (uint64_t)value << 32 | lookup->key << SEQUENCE_BITS | (sequence & SEQUENCE_MASK);
    _Atomic uint32_t *word = &ledger->file->header.lookup_sequences[lookup->key];
    atomic_compare_exchange_strong(word, &sequence, sequence + 1);
    syscall(SYS_futex, word, FUTEX_OP_WAKE, INT_MAX, NULL, NULL, 0);
}

void ledger_note_reservation(struct ledger *ledger, int gpu, uint64_t reserved, uint64_t held)
{
    ledger->file->header.schedule.pages[gpu].reserved = reserved / LEDGER_PAGE;
    ledger->file->header.schedule.pages[gpu].held = held / LEDGER_PAGE;
}

uint64_t ledger_reserved(const struct ledger *ledger, int gpu)
{
    return ledger->file->header.schedule.pages[gpu].reserved * LEDGER_PAGE;
}

uint64_t ledger_held(const struct ledger *ledger, int gpu)
{
    return ledger->file->header.schedule.pages[gpu].held * LEDGER_PAGE;
}

void ledger_note_inner_reservation(struct ledger *ledger)
{
    ledger->file->header.schedule.has_inner_reservations = 1;
}

bool ledger_has_inner_reservations(const struct ledger *ledger)
{
    return ledger->file->header.schedule.has_inner_reservations;
}
