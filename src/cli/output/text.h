/* The parts of a quota that several commands print as text. */
#pragma once
#include <stdio.h>

#include "ledger/snapshot.h"
#include "node/records.h"

/* Only the memory limits, such as "4 GiB 1=8 GiB"; nothing if there are none. */
void print_amounts(FILE *out, const struct limits *limits);

/* Such as "memory 4 GiB, compute 30% (cap)", without a line break. */
void print_limits(FILE *out, const struct limits *limits);

/* Such as "20 GiB reserved, 12 GiB of it held", without a line break. */
void print_reservation(FILE *out, const struct gpu_snapshot *gpu);

/* A line for each `run` of the quota that is in the queue. */
void print_wait(FILE *out, const struct quota_snapshot *quota, const struct record_list *records);

/* For a quota that has_uncounted: what became of the memory. The reason is to follow. */
const char *uncounted_summary(const struct quota_snapshot *quota);

/* Prints that as a line of warning, if it applies. */
void print_uncounted(FILE *out, const struct quota_snapshot *quota);

/* A table always has the PID first and the command last. */
enum {
    COLUMN_RANK = 1,
    COLUMN_USE = 2,     /* in total and by kind */
    COLUMN_HISTORY = 4, /* peak, refusals and GPU time */
};

struct process_table {
    FILE *out;
    int indent;
    unsigned columns;
    bool has_heading;
};

/* "..." if the ledger has only the start of the command, and otherwise "". */
const char *command_cut_mark(const struct process_snapshot *process);

/* Prints the heading before the first row. The remark follows the command. */
void print_process(struct process_table *table, const struct process_snapshot *process, const char *remark);

/* In parentheses if it is a PID of a namespace that the reader cannot see into; "-" for no process. */
struct short_text pid_text(const struct process_snapshot *process);

/* From COLUMNS, or else from the terminal on stdout; 0 if there is neither. */
int screen_columns(void);

/* "exit code 1" or "signal 9". */
struct short_text wait_status_text(int wait_status);

/* "-" for a negative number. */
struct short_text number_text(int number);
