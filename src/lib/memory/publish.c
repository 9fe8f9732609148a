/* Shows colleagues a quota that has no keeper to publish its record. Each process publishes one for each GPU
 * when it first asks for memory there, and never writes it again. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "lib/memory/allocation.h"
#include "quota/record.h"
#include "util/filelock.h"
#include "util/hash.h"

#pragma weak on_exit /* musl lacks it */

/* One process in so many deletes the records that killed ones have left. */
enum {
    CLEANING_ODDS = 8
};

struct published_file {
    pid_t pid;
    char path[NODE_PATH];
};

static void remove_file(int status, void *context)
{
    (void)status;
    const struct published_file *file = context;
    if (file->pid == getpid())
        unlink(file->path);
}

/* A mapping keeps the lock, so the program sees no descriptor of ours. */
static void keep_until_exit(const struct own_record *record)
{
    void *mapping = mmap(NULL, 1, PROT_NONE, MAP_SHARED, record->fd, 0);
    if (mapping == MAP_FAILED)
        return;
    madvise(mapping, 1, MADV_DONTFORK);
    file_keep_locks(record->fd, mapping);
    struct published_file *file = on_exit ? malloc(sizeof *file) : NULL;
    if (!file)
        return;
    file->pid = getpid();
    node_file_path(record->directory, record->header.id, RECORD_SUFFIX, file->path);
    on_exit(remove_file, file);
}

/* `run` refuses such a job. */
static void warn_if_capped(const struct ledger *ledger, const struct gpu_id *id)
{
    uint64_t cap = ledger_reserve_cap(ledger, id);
    if (cap)
        WARN_ONCE("the quota %s reserves only %s on %s, which is the most that the config file allows",
                  quota_label(ledger->path).text, size_text(cap).text, gpu_label(id).text);
}

void publish_use_of_gpu(const struct hierarchy *hierarchy, const struct gpu_id *id)
{
    char linked[LEDGER_PATH];
    if (hierarchy->is_implicit || quota_of_loaded_library(linked))
        return;
    warn_if_capped(hierarchy->levels, id);
    struct own_record *record = malloc(sizeof *record);
    if (!record)
        return;
    const struct ledger *ledger = hierarchy->levels;
    uint64_t limits[LEVELS_MAX];
    struct error ignored;
    int entry = ledger_find_gpu(ledger, id);
    record_init(record, runtime_node_dir(), ledger);
    record->header.flags = RECORD_OF_PROCESS;
    record->header.started_at = clock_ns(CLOCK_REALTIME);
    record->header.priority = priority_number(hierarchy_priority(hierarchy));
    record->header.gpu_count = 1;
    record->gpus[0] = (struct record_gpu){*id, hierarchy_limits(hierarchy, id, limits),
                                          .reserved = entry < 0 ? 0 : ledger_reserved(ledger, entry)};
    if (random_u64() % CLEANING_ODDS == 0)
        node_dir_walk(record->directory, RECORD_SUFFIX, NULL, NULL);
    if (record_publish(record, &ignored))
        keep_until_exit(record);
    free(record);
}
