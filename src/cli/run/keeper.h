/* The keeper: one process for each job, which holds the quota's ledger open for as long as any process of the
 * job lives. It is the command's parent and a subreaper, so no descendant can escape its notice, and it has a
 * session of its own and none of the caller's descriptors, so it outlives `run` without delaying anyone. */
#pragma once
#include "cli/run/job.h"
#include "cli/run/setup.h"

/* What the keeper sends to `run`. Any message of another size is a line for stderr. */
struct keeper_event {
    enum {
        EVENT_STARTED, /* the value is the command's PID, or minus errno */
        EVENT_STOPPED, /* the value is the signal */
        EVENT_ENDED,   /* the value is the wait status */
    } kind;
    int value;
    int has_survivors; /* with EVENT_ENDED: the job has other processes, so the keeper stays */
};

/* Starts a keeper that starts the command. Both functions set job->keeper, and set errno on failure. */
bool keeper_start(struct job_quota *quota, struct job *job);

/* Starts a keeper for a job whose processes all end with this one, such as PID 1. */
bool keeper_follow(struct job_quota *quota, struct job *job, pid_t pid);

/* Stores the wait status in the ledger. The command's parent calls it. */
void record_command_end(struct job_quota *quota, int wait_status, bool has_survivors);
