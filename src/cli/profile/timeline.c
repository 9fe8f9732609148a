#include "cli/profile/timeline.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ledger/profile_format.h"
#include "util/clock.h"
#include "util/hashtable.h"
#include "util/math.h"

#define NEVER INT64_MAX

/* One member of the quota, from its first entry on. */
struct tenant {
    struct hashtable_node node;
    uint32_t label;
    int64_t active_at, ended_at;
};

/* One block, from its charge to its end. */
struct span {
    struct hashtable_node node; /* in the table of open blocks */
    const struct profile_entry *charge;
    const struct tenant *tenant;
    int64_t start, end;
    uint32_t tag, library;
};

struct builder {
    struct timeline *timeline;
    struct profile_entry *entries;
    struct tenant *tenants;
    struct span *spans;
    size_t entry_count, tenant_count, span_count;
    struct hashtable tenant_table, open_blocks;
    bool lacks_memory;
};

static uint32_t label_for(struct builder *builder, enum grouping grouping, const struct label *label)
{
    struct labels *labels = &builder->timeline->labels[grouping];
    for (size_t i = labels->count; i-- > 0;)
        if (strcmp(labels->items[i].text, label->text) == 0)
            return i;
    struct label *more = realloc(labels->items, (labels->count + 1) * sizeof *more);
    builder->lacks_memory |= !more;
    if (!more)
        return 0;
    labels->items = more;
    more[labels->count] = *label;
    return labels->count++;
}

static struct label library_label(const struct profile_entry *charge)
{
    static const struct {
        const char *prefix, *name;
        bool is_framework; /* it makes the context, which is not its fault */
    } known[] = {
        {"libtorch", "PyTorch", true},
        {"libc10", "PyTorch", true},
        {"libtensorflow", "TensorFlow", true},
        {"xla_", "JAX", true},
        {"libjax", "JAX", true},
        {"libonnxruntime", "ONNX Runtime", true},
        {"libggml", "ggml", true},
        {"libnccl", "NCCL", false},
        {"libcublas", "cuBLAS", false},
        {"libcudnn", "cuDNN", false},
        {"libcufft", "cuFFT", false},
        {"libcusolver", "cuSOLVER", false},
        {"libcusparse", "cuSPARSE", false},
        {"libcurand", "cuRAND", false},
        {"libnvinfer", "TensorRT", false},
        {"libnvshmem", "NVSHMEM", false},
    };
    size_t i = 0;
    while (i < COUNT_OF(known) && !str_starts_with(charge->text, known[i].prefix))
        i++;
    bool is_known = i < COUNT_OF(known);
    struct label label;
    if (charge->kind != KIND_CONTEXT)
        str_copy(label.text, sizeof label.text,
                 is_known        ? known[i].name
                 : *charge->text ? charge->text
                                 : "unknown");
    else if (is_known && !known[i].is_framework)
        str_format(label.text, sizeof label.text, "CUDA driver, for %s", known[i].name);
    else
        str_copy(label.text, sizeof label.text, "CUDA driver");
    return label;
}

static uint64_t key_of(uint64_t slot_index, uint64_t generation, uint64_t block)
{
    return hash_bytes((uint64_t[]){slot_index, generation, block}, 3 * sizeof(uint64_t));
}

static struct tenant *tenant_of(struct builder *builder, const struct profile_entry *entry)
{
    uint64_t key = key_of(entry->slot_index, entry->generation, 0);
    struct tenant *tenant = hashtable_find(&builder->tenant_table, key);
    if (tenant)
        return tenant;
    struct label label = {"unknown"};
    if (entry->type == ENTRY_PROCESS && entry->rank >= 0)
        str_format(label.text, sizeof label.text, "rank %d, PID %d: %s", entry->rank, entry->pid,
                   entry->text);
    else if (entry->type == ENTRY_PROCESS)
        str_format(label.text, sizeof label.text, "PID %d: %s", entry->pid, entry->text);
    tenant = &builder->tenants[builder->tenant_count++];
    *tenant = (struct tenant){.label = label_for(builder, BY_PROCESS, &label), .ended_at = NEVER};
    hashtable_insert(&builder->tenant_table, &tenant->node, key);
    return tenant;
}

static void take_entry(struct builder *builder, struct profile_entry *entry)
{
    entry->text[sizeof entry->text - 1] = '\0';
    str_sanitize(entry->text);
    struct tenant *tenant = tenant_of(builder, entry);
    tenant->active_at = entry->at;
    uint64_t key = key_of(entry->slot_index, entry->generation, entry->block);
    struct span *span = entry->type == ENTRY_PROCESS ? NULL : hashtable_find(&builder->open_blocks, key);
    if (span) {
        span->end = entry->at;
        span->tag = entry->type == ENTRY_REFUND ? entry->tag : span->tag;
        hashtable_remove(&builder->open_blocks, &span->node);
    }
    if (entry->type != ENTRY_CHARGE && entry->type != ENTRY_IMPORT)
        return;
    struct label library = library_label(entry);
    span = &builder->spans[builder->span_count++];
    *span = (struct span){.charge = entry,
                          .tenant = tenant,
                          .start = entry->at,
                          .end = NEVER,
                          .tag = entry->tag,
                          .library = label_for(builder, BY_LIBRARY, &library)};
    hashtable_insert(&builder->open_blocks, &span->node, key);
}

static void end_with_their_processes(struct builder *builder)
{
    const struct recorder *recorder = builder->timeline->recorder;
    for (size_t i = 0; i < recorder->count; i++) {
        const struct sighting *sighting = &recorder->sightings[i];
        struct tenant *tenant =
            sighting->is_limit
                ? NULL
                : hashtable_find(&builder->tenant_table, key_of(sighting->subject, sighting->value, 0));
        if (tenant)
            tenant->ended_at =
                sighting->at > tenant->active_at ? sighting->at : tenant->active_at + MICROSECOND;
    }
    for (struct span *span = builder->spans; span < builder->spans + builder->span_count; span++)
        if (span->end == NEVER)
            span->end = span->tenant->ended_at;
}

/* A block gets its tag after it was logged. If its refund never told the tag, its size and owner must. */
static void tag_the_exported(struct builder *builder, const struct span *import)
{
    struct span *match = NULL;
    for (struct span *span = builder->spans; span < import; span++) {
        if (span->tag == import->tag)
            return;
        if (!span->tag && span->charge->slot_index == import->charge->exporter &&
            span->charge->gpu == import->charge->gpu && span->charge->bytes == import->charge->bytes &&
            span->end > import->start && (!match || span->end >= match->end))
            match = span;
    }
    if (match)
        match->tag = import->tag;
}

static int by_tag_and_start(const void *left, const void *right)
{
    const struct span *a = left, *b = right;
    if (a->tag != b->tag)
        return a->tag < b->tag ? -1 : 1;
    return (a->start > b->start) - (a->start < b->start);
}

/* Shared memory passes from one holder to the next, so that it is in the plot once. */
static void count_shares_once(struct builder *builder)
{
    struct span *spans = builder->spans;
    for (size_t i = 0; i < builder->span_count; i++)
        if (spans[i].charge->type == ENTRY_IMPORT && spans[i].tag)
            tag_the_exported(builder, &spans[i]);
    qsort(spans, builder->span_count, sizeof *spans, by_tag_and_start);
    int64_t covered_until = 0;
    for (size_t i = 0; i < builder->span_count; i++) {
        if (!spans[i].tag || i == 0 || spans[i].tag != spans[i - 1].tag)
            covered_until = 0;
        if (spans[i].start < covered_until)
            spans[i].start = covered_until;
        if (spans[i].end > covered_until)
            covered_until = spans[i].end;
    }
}

static int by_time_releases_first(const void *left, const void *right)
{
    const struct step *a = left, *b = right;
    if (a->at != b->at)
        return a->at < b->at ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static void make_steps(const struct builder *builder)
{
    struct timeline *timeline = builder->timeline;
    int64_t origin = timeline->recorder->started_at;
    for (const struct span *span = builder->spans; span < builder->spans + builder->span_count; span++) {
        int64_t start = span->start > origin ? span->start - origin : 0, end = span->end - origin;
        if (start >= end || start > timeline->length)
            continue;
        struct step step = {
            start, (int64_t)span->charge->bytes, span->charge->gpu, {span->library, span->tenant->label}};
        timeline->steps[timeline->step_count++] = step;
        step.at = end;
        step.bytes = -step.bytes;
        if (end <= timeline->length)
            timeline->steps[timeline->step_count++] = step;
    }
    qsort(timeline->steps, timeline->step_count, sizeof *timeline->steps, by_time_releases_first);
}

static void forget(void *node, void *table)
{
    hashtable_remove(table, node);
}

static void release_table(struct hashtable *table)
{
    hashtable_visit(table, forget, table);
    hashtable_release(table);
}

static bool is_sound(const struct profile_entry *entry)
{
    return entry->type >= ENTRY_PROCESS && entry->type <= ENTRY_REFUND && entry->at > 0 &&
           entry->at < NEVER / 2 && entry->bytes / LEDGER_PAGE <= UINT32_MAX;
}

static void build(struct builder *builder)
{
    struct timeline *timeline = builder->timeline;
    for (struct profile_entry *entry = builder->entries; entry < builder->entries + builder->entry_count;
         entry++) {
        if (!is_sound(entry))
            continue;
        take_entry(builder, entry);
        if (timeline->is_cut && entry->at > timeline->recorder->started_at)
            timeline->length = entry->at - timeline->recorder->started_at;
    }
    end_with_their_processes(builder);
    release_table(&builder->open_blocks);
    release_table(&builder->tenant_table);
    count_shares_once(builder);
    make_steps(builder);
}

bool timeline_build(struct timeline *timeline, const struct recorder *recorder,
                    const struct quota_snapshot *quota, struct error *error)
{
    int64_t length = clock_ns(CLOCK_MONOTONIC) - recorder->started_at;
    *timeline = (struct timeline){.quota = quota,
                                  .recorder = recorder,
                                  .length = length,
                                  .wall_start = clock_ns(CLOCK_REALTIME) - length};
    struct stat status;
    if (fstat(recorder->log, &status) != 0)
        return fail(error, "cannot read the profile's log: %s", strerror(errno));
    size_t count = min_u64(status.st_size / sizeof(struct profile_entry), PROFILE_ENTRIES_MAX);
    timeline->is_cut = count == PROFILE_ENTRIES_MAX;
    timeline->steps = calloc(2 * count + 1, sizeof *timeline->steps);
    struct builder builder = {.timeline = timeline,
                              .entries = calloc(count + 1, sizeof *builder.entries),
                              .tenants = calloc(count + 1, sizeof *builder.tenants),
                              .spans = calloc(count + 1, sizeof *builder.spans)};
    builder.lacks_memory = !timeline->steps || !builder.entries || !builder.tenants || !builder.spans;
    ssize_t got =
        builder.lacks_memory ? 0 : pread(recorder->log, builder.entries, count * sizeof *builder.entries, 0);
    if (got > 0) {
        builder.entry_count = got / sizeof *builder.entries;
        build(&builder);
    }
    bool done = got >= 0 && !builder.lacks_memory;
    if (!done)
        fail(error, "cannot read the profile's log: %s", strerror(got < 0 ? errno : ENOMEM));
    free(builder.entries);
    free(builder.tenants);
    free(builder.spans);
    return done;
}

void timeline_free(struct timeline *timeline)
{
    free(timeline->steps);
    for (int grouping = 0; grouping < GROUPINGS; grouping++)
        free(timeline->labels[grouping].items);
}
