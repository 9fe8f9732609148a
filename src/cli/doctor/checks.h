/* Doctor's checks. They run in a child process, since a driver in trouble may never answer, and send what
 * they find through a pipe. */
#pragma once
#include "ledger/ledger.h"
#include "util/error.h"

enum outcome {
    OUTCOME_OK,
    OUTCOME_WARNING,
    OUTCOME_FAILED,
    OUTCOME_STARTED, /* no finding: the text says what is being waited for */
};

struct finding {
    char check[16];
    enum outcome outcome;
    struct error message;
};

/* A temporary folder, which outlives the child so that it can be removed whatever becomes of that. */
struct scratch {
    char path[LEDGER_PATH]; /* "" if none could be made */
    struct error trouble;
};

void run_checks(int pipe, const struct scratch *scratch);

/* False for a failure. */
bool report_finding(const char *check, enum outcome outcome, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
