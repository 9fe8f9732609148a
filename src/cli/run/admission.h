/* Before `run` starts its command: picks the GPUs, waits for room, and takes the reservation. */
#pragma once
#include "cli/options.h"
#include "cli/run/claim.h"

struct admission {
    uint32_t gpus; /* 0 for every visible one */
    bool waits;
    int64_t timeout; /* nanoseconds; 0 for none */
};

/* --gpus, --wait and --wait-timeout. The target is a struct admission. */
extern const struct option_group admission_options;

struct admission_result {
    enum {
        ADMITTED,
        ADMISSION_FAILED, /* the error says why */
        ADMISSION_NO_ROOM,
        ADMISSION_TIMED_OUT,
        ADMISSION_INTERRUPTED,
    } how;
    int signal;
};

/* Does nothing for a quota that reserves nothing and wants no placement. Otherwise it also sets
 * CUDA_VISIBLE_DEVICES for the command. It has printed the reason for NO_ROOM and TIMED_OUT. */
struct admission_result admit_job(const struct admission *admission, struct job_claim *claim,
                                  char *const *command, struct error *error);
