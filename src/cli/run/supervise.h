/* The process `run` while the command runs. It stands in for the command: it forwards signals, stops when the
 * command stops, and ends as the command ended. */
#pragma once
#include "cli/run/keeper.h"
#include "cli/run/unmetered_scan.h"

struct job_result {
    int wait_status;
    bool has_survivors; /* the command has left processes behind */
    bool has_lost_keeper;
    bool has_warnings; /* from the keeper */
};

/* Starts the keeper and the command. Every signal is blocked from here on. */
bool supervise_start(struct job *job, struct job_quota *quota, struct error *error);

/* Waits for the command, and runs the scan, if there is one, once a second. */
struct job_result supervise_wait(struct job *job, struct job_quota *quota, struct unmetered_scan *scan);

/* Reaps the observer, and the keeper unless it stays for survivors. */
void supervise_finish(struct job *job, bool has_survivors);

/* Dies of the command's signal if that is possible. Otherwise returns the exit code. */
int exit_like(int wait_status);
