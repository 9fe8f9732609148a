/* The processes that records stand for. */
#include <stdlib.h>

#include "quota/record.h"

enum {
    ANCESTORS_MAX = 256
};

/* A record can name any process, and is believed only about its owner's. */
static int32_t verified(const struct record *record, const struct process_id *id, int32_t pid)
{
    struct task_state task;
    return read_task(pid, &task) && task.start_ticks == id->start_ticks && task.state != 'Z' &&
                   process_user(pid) == record->owner
               ? pid
               : 0;
}

void records_find_pids(struct record_list *list)
{
    const struct process_id **ids = calloc(2 * list->count + 1, sizeof(void *));
    int32_t *pids = calloc(2 * list->count + 1, sizeof *pids);
    for (size_t i = 0; ids && i < list->count; i++) {
        const struct record_header *header = &list->items[i].header;
        ids[2 * i] = &header->process;
        ids[2 * i + 1] = header->keeper.pid ? &header->keeper : &header->process;
    }
    if (ids && pids)
        process_translate(ids, pids, 2 * list->count);
    for (size_t i = 0; ids && pids && i < list->count; i++) {
        struct record *record = &list->items[i];
        record->pid = verified(record, ids[2 * i], pids[2 * i]);
        record->keeper_pid =
            record->header.keeper.pid ? verified(record, ids[2 * i + 1], pids[2 * i + 1]) : 0;
    }
    free(ids);
    free(pids);
}

const struct record *record_of_process(const struct record_list *list, int32_t pid)
{
    struct task_state task;
    for (int depth = 0; depth < ANCESTORS_MAX && read_task(pid, &task); depth++, pid = task.parent)
        for (const struct record *record = list->items; record < list->items + list->count; record++)
            if (!(record->header.flags & RECORD_IS_WAKING) &&
                (pid == record->keeper_pid ||
                 (pid == record->pid && (depth == 0 || !(record->header.flags & RECORD_OF_PROCESS)))))
                return record;
    return NULL;
}
