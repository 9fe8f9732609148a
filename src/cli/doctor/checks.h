/* Doctor's checks. They run in a child process, since a driver in trouble may never answer, and send what
 * they find through a pipe. */
#pragma once
#include "ledger/ledger.h"
#include "util/error.h"

enum check_status {
    CHECK_OK,
    CHECK_WARNING,
    CHECK_FAILED,
    CHECK_STARTED, /* no finding: the text says what is being waited for */
};

struct check_result {
    char check[16];
    enum check_status status;
    struct error message;
};

/* A temporary folder, which outlives the child so that it can be removed whatever becomes of that. */
struct scratch {
    char path[LEDGER_PATH]; /* "" if none could be made */
    struct error error;
};

void doctor_run_checks(int pipe, const struct scratch *scratch);

/* False for a failure. */
bool report_check(const char *check, enum check_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
