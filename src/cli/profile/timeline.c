#include "cli/profile/profile.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/profile_format.h"
#include "quota/frameworks.h"
#include "util/array.h"
#include "util/clock.h"
#include "util/hash.h"
#include "util/hashtable.h"
#include "util/math.h"

#define NEVER INT64_MAX

/* The process in one slot of the ledger, from its first entry in the log. */
struct log_owner {
    struct hashtable_node node;
    uint32_t name;
    int64_t active_at, ended_at;
};

/* From its charge to its refund, or to the end of its process. */
struct log_allocation {
    struct hashtable_node node; /* in live_allocations */
    const struct profile_entry *charge;
    const struct log_owner *owner;
    int64_t start, end;
    uint32_t tag, library;
};

struct timeline_builder {
    struct timeline *timeline;
    struct profile_entry *entries;
    struct log_owner *owners;
    struct log_allocation *allocations;
    size_t entry_count, owner_count, allocation_count;
    struct hashtable owner_table, live_allocations;
    bool out_of_memory;
};

static uint32_t series_for(struct timeline_builder *builder, enum grouping grouping,
                           const struct series_name *name)
{
    struct series_names *series = &builder->timeline->series[grouping];
    for (size_t i = series->count; i-- > 0;)
        if (strcmp(series->items[i].text, name->text) == 0)
            return i;
    struct series_name *added = ARRAY_PUSH(series->items, series->count);
    builder->out_of_memory |= !added;
    if (!added)
        return 0;
    *added = *name;
    return series->count - 1;
}

/* A framework makes the context on the program's behalf, so the context is not put down to it. */
static struct series_name library_name(const struct profile_entry *charge)
{
    const struct framework *known = framework_of_file(charge->text);
    struct series_name name = {"CUDA driver"};
    if (charge->kind != KIND_CONTEXT)
        str_copy(name.text, sizeof name.text, known ? known->name : *charge->text ? charge->text : "unknown");
    else if (known && !known->makes_context)
        str_format(name.text, sizeof name.text, "CUDA driver, for %s", known->name);
    return name;
}

static uint64_t key_of(uint64_t slot_index, uint64_t generation, uint64_t block)
{
    return hash_bytes((uint64_t[]){slot_index, generation, block}, 3 * sizeof(uint64_t));
}

static struct log_owner *owner_of(struct timeline_builder *builder, const struct profile_entry *entry)
{
    uint64_t key = key_of(entry->slot_index, entry->generation, 0);
    struct log_owner *owner = hashtable_find(&builder->owner_table, key);
    if (owner)
        return owner;
    struct series_name name = {"unknown"};
    if (entry->type == ENTRY_PROCESS && entry->rank >= 0)
        str_format(name.text, sizeof name.text, "rank %d, PID %d: %s", entry->rank, entry->pid, entry->text);
    else if (entry->type == ENTRY_PROCESS)
        str_format(name.text, sizeof name.text, "PID %d: %s", entry->pid, entry->text);
    owner = &builder->owners[builder->owner_count++];
    *owner = (struct log_owner){.name = series_for(builder, BY_PROCESS, &name), .ended_at = NEVER};
    hashtable_insert(&builder->owner_table, &owner->node, key);
    return owner;
}

static void take_entry(struct timeline_builder *builder, struct profile_entry *entry)
{
    struct log_owner *owner = owner_of(builder, entry);
    owner->active_at = entry->at;
    uint64_t key = key_of(entry->slot_index, entry->generation, entry->block);
    struct log_allocation *allocation =
        entry->type == ENTRY_PROCESS ? NULL : hashtable_find(&builder->live_allocations, key);
    if (allocation) {
        allocation->end = entry->at;
        allocation->tag = entry->type == ENTRY_REFUND ? entry->tag : allocation->tag;
        hashtable_remove(&builder->live_allocations, &allocation->node);
    }
    if (entry->type != ENTRY_CHARGE && entry->type != ENTRY_IMPORT)
        return;
    struct series_name library = library_name(entry);
    allocation = &builder->allocations[builder->allocation_count++];
    *allocation = (struct log_allocation){.charge = entry,
                                          .owner = owner,
                                          .start = entry->at,
                                          .end = NEVER,
                                          .tag = entry->tag,
                                          .library = series_for(builder, BY_LIBRARY, &library)};
    hashtable_insert(&builder->live_allocations, &allocation->node, key);
}

static void take_mark(struct timeline_builder *builder, const struct profile_entry *entry)
{
    struct timeline *timeline = builder->timeline;
    int64_t at = entry->at - timeline->recorder->started_at;
    if (at < 0 || at > timeline->length)
        return;
    struct mark *mark = ARRAY_PUSH(timeline->marks, timeline->mark_count);
    builder->out_of_memory |= !mark;
    if (!mark)
        return;
    *mark = (struct mark){.at = at, .pid = entry->pid, .rank = entry->rank};
    str_copy(mark->label, sizeof mark->label, entry->text);
}

static int by_time(const void *left, const void *right)
{
    const struct mark *a = left, *b = right;
    return (a->at > b->at) - (a->at < b->at);
}

static void end_with_their_processes(struct timeline_builder *builder)
{
    const struct recorder *recorder = builder->timeline->recorder;
    for (size_t i = 0; i < recorder->count; i++) {
        const struct recorded_event *event = &recorder->events[i];
        struct log_owner *owner =
            event->is_limit ? NULL
                            : hashtable_find(&builder->owner_table, key_of(event->index, event->value, 0));
        if (owner)
            owner->ended_at = event->at > owner->active_at ? event->at : owner->active_at + MICROSECOND;
    }
    for (struct log_allocation *allocation = builder->allocations;
         allocation < builder->allocations + builder->allocation_count; allocation++)
        if (allocation->end == NEVER)
            allocation->end = allocation->owner->ended_at;
}

/* An allocation is tagged when it is exported, which is after it was logged. If no refund gave its tag, it is
 * matched with the import by size and owner. */
static void tag_exported_allocation(struct timeline_builder *builder, const struct log_allocation *import)
{
    struct log_allocation *match = NULL;
    for (struct log_allocation *allocation = builder->allocations; allocation < import; allocation++) {
        if (allocation->tag == import->tag)
            return;
        if (!allocation->tag && allocation->charge->slot_index == import->charge->exporter &&
            allocation->charge->gpu == import->charge->gpu &&
            allocation->charge->bytes == import->charge->bytes && allocation->end > import->start &&
            (!match || allocation->end >= match->end))
            match = allocation;
    }
    if (match)
        match->tag = import->tag;
}

static int by_tag_and_start(const void *left, const void *right)
{
    const struct log_allocation *a = left, *b = right;
    if (a->tag != b->tag)
        return a->tag < b->tag ? -1 : 1;
    return (a->start > b->start) - (a->start < b->start);
}

/* Shared memory is put down to one holder at a time, so that it is counted once. */
static void count_shared_once(struct timeline_builder *builder)
{
    struct log_allocation *allocations = builder->allocations;
    for (size_t i = 0; i < builder->allocation_count; i++)
        if (allocations[i].charge->type == ENTRY_IMPORT && allocations[i].tag)
            tag_exported_allocation(builder, &allocations[i]);
    qsort(allocations, builder->allocation_count, sizeof *allocations, by_tag_and_start);
    int64_t covered_until = 0;
    for (size_t i = 0; i < builder->allocation_count; i++) {
        if (!allocations[i].tag || i == 0 || allocations[i].tag != allocations[i - 1].tag)
            covered_until = 0;
        if (allocations[i].start < covered_until)
            allocations[i].start = covered_until;
        if (allocations[i].end > covered_until)
            covered_until = allocations[i].end;
    }
}

static int by_time_releases_first(const void *left, const void *right)
{
    const struct step *a = left, *b = right;
    if (a->at != b->at)
        return a->at < b->at ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static void make_steps(const struct timeline_builder *builder)
{
    struct timeline *timeline = builder->timeline;
    int64_t origin = timeline->recorder->started_at;
    for (const struct log_allocation *allocation = builder->allocations;
         allocation < builder->allocations + builder->allocation_count; allocation++) {
        int64_t start = allocation->start > origin ? allocation->start - origin : 0,
                end = allocation->end - origin;
        if (start >= end || start > timeline->length)
            continue;
        struct step step = {start,
                            (int64_t)allocation->charge->bytes,
                            allocation->charge->gpu,
                            {allocation->library, allocation->owner->name}};
        timeline->steps[timeline->step_count++] = step;
        step.at = end;
        step.bytes = -step.bytes;
        if (end <= timeline->length)
            timeline->steps[timeline->step_count++] = step;
    }
    qsort(timeline->steps, timeline->step_count, sizeof *timeline->steps, by_time_releases_first);
}

static bool is_valid(const struct profile_entry *entry)
{
    return entry->type >= ENTRY_PROCESS && entry->type <= ENTRY_MARK && entry->at > 0 &&
           entry->at < NEVER / 2 && entry->bytes / LEDGER_PAGE <= UINT32_MAX;
}

static void build(struct timeline_builder *builder)
{
    struct timeline *timeline = builder->timeline;
    int64_t last = 0;
    for (struct profile_entry *entry = builder->entries; entry < builder->entries + builder->entry_count;
         entry++) {
        if (!is_valid(entry))
            continue;
        entry->text[sizeof entry->text - 1] = '\0';
        str_sanitize(entry->text);
        if (entry->type == ENTRY_MARK)
            take_mark(builder, entry);
        else
            take_entry(builder, entry);
        last = max_i64(last, entry->at - timeline->recorder->started_at);
    }
    if (timeline->is_truncated && last)
        timeline->length = last;
    if (timeline->marks)
        qsort(timeline->marks, timeline->mark_count, sizeof *timeline->marks, by_time);
    end_with_their_processes(builder);
    hashtable_release(&builder->live_allocations);
    hashtable_release(&builder->owner_table);
    count_shared_once(builder);
    make_steps(builder);
}

bool timeline_build(struct timeline *timeline, const struct recorder *recorder,
                    const struct quota_list *ancestors, bool has_failed, struct error *error)
{
    int64_t length = clock_ns(CLOCK_MONOTONIC) - recorder->started_at;
    *timeline = (struct timeline){.ancestors = ancestors,
                                  .quota = ancestors->items,
                                  .has_failed = has_failed,
                                  .recorder = recorder,
                                  .length = length,
                                  .wall_start = clock_ns(CLOCK_REALTIME) - length};
    struct stat status;
    if (fstat(recorder->log, &status) != 0)
        return fail(error, "cannot read the profile's log: %s", strerror(errno));
    size_t count = min_u64(status.st_size / sizeof(struct profile_entry), PROFILE_ENTRIES_MAX);
    timeline->is_truncated = count == PROFILE_ENTRIES_MAX;
    timeline->steps = calloc(2 * count + 1, sizeof *timeline->steps);
    struct timeline_builder builder = {.timeline = timeline,
                                       .entries = calloc(count + 1, sizeof *builder.entries),
                                       .owners = calloc(count + 1, sizeof *builder.owners),
                                       .allocations = calloc(count + 1, sizeof *builder.allocations)};
    builder.out_of_memory = !timeline->steps || !builder.entries || !builder.owners || !builder.allocations;
    ssize_t got =
        builder.out_of_memory ? 0 : pread(recorder->log, builder.entries, count * sizeof *builder.entries, 0);
    if (got > 0) {
        builder.entry_count = got / sizeof *builder.entries;
        build(&builder);
    }
    bool done = got >= 0 && !builder.out_of_memory;
    if (!done)
        fail(error, "cannot read the profile's log: %s", strerror(got < 0 ? errno : ENOMEM));
    free(builder.entries);
    free(builder.owners);
    free(builder.allocations);
    return done;
}

void timeline_free(struct timeline *timeline)
{
    free(timeline->steps);
    free(timeline->marks);
    for (int grouping = 0; grouping < GROUPINGS; grouping++)
        free(timeline->series[grouping].items);
}
