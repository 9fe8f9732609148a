/* The checks of `gpuquota doctor`. They run in a child process, since a hung driver may never return, and
 * send their results through a pipe. */
#pragma once
#include "ledger/ledger.h"
#include "nvidia/nvml.h"

enum check_status {
    CHECK_OK,
    CHECK_WARNING,
    CHECK_FAILED,
    CHECK_STARTED,  /* not a result: the message names what is being waited for */
    CHECK_FINISHED, /* not a result: every check has run */
};

struct check_result {
    char check[16];
    enum check_status status;
    char message[sizeof(struct error)];
};

/* A temporary directory. The parent owns it, so that it is removed even if the child hangs or crashes. */
struct scratch {
    char path[LEDGER_PATH]; /* "" if none could be made */
    struct error error;
};

void doctor_run_checks(int pipe, const struct scratch *scratch);

/* Returns false for CHECK_FAILED. */
bool report_check(const char *check, enum check_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Whether the config file is right for every user, and its limits reach every process (system_config.c). */
void check_system_config(void);

/* Whether each user's limits in that file would refuse anything on these GPUs. */
void check_users_in_config(const struct nvml_gpu_list *gpus);

/* Tests with real allocations, in a temporary quota in this directory (selftest.c). */
void selftest_run(const char *library, const char *directory);
