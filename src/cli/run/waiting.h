/* What `run` and `resume` say while they wait for room, and what `run` says when it gives up. */
#pragma once
#include "node/records.h"
#include "nvidia/nvml.h"
#include "quota/queue.h"

/* A zeroed one has shown nothing. */
struct waiting_line {
    bool was_shown, is_on_screen;
    int64_t due;
};

/* Keeps one line current if the job has the terminal to itself. Otherwise it prints the line once. */
void waiting_line_show(struct waiting_line *line, struct queue *queue);
void waiting_line_show_wake(struct waiting_line *line, const char *name, uint64_t identity, int64_t waited);
void waiting_line_end(struct waiting_line *line);

/* Says who holds what on each GPU of the record, whose devices these are. The timeout is the one that has run
 * out, or 0. */
void report_no_room(const struct queue *queue, const struct nvml_gpu *const *devices, int64_t timeout);
