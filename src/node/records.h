/* The records of all users' quotas, and the processes that they stand for. */
#pragma once
#include "quota/record.h"

/* From the node directory that the settings name. */
void records_read_node_dir(struct record_list *list);
/* Reads this process's node directory, and fills in the PIDs that the kernel confirms. */
void records_read_with_pids(struct record_list *list);

/* The command after the "--" of the job's `run`, as far as /proc shows it to the reader; else "". */
void record_command(const struct record *record, char *text, size_t size);

/* See quota_label. */
struct quota_name record_label(const struct record *record);

/* Whether it has this name or label, and --user includes it. */
bool record_is_named(const struct record *record, const char *name);

/* "waiting", "suspended" or "running". */
const char *record_state_name(const struct record *record);

/* As snapshot_active_at. */
int64_t record_active_at(const struct record *record);

/* The first place that the suspended quota with this identity has in the queue, from 1; or NULL. */
const struct record *find_waking_record(const struct record_list *list, uint64_t identity, size_t *place);

/* What a waiter asks for: "10 GiB on GPU 0", "10 GiB on 2 of 8 GPUs" or "sole use of 1 of 8 GPUs". A
 * suspended one asks for "10 GiB on GPU 0 to wake". */
struct wish_text {
    char text[96];
};
struct wish_text record_wish(const struct record_header *header, const struct record_gpu *gpus);

/* "45s", "3m20s", "2h05m" or "3d04h". */
struct short_text duration_text(int64_t nanoseconds);
