/* Errors and messages. A function that can fail returns false and leaves one sentence in a struct error. Only
 * the CLI exits. */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct error {
    char text[768];
};

/* Sets the sentence and returns false. The arguments may point into the old sentence. */
bool fail(struct error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* strerror in the C locale. In any other, a translation may dlopen a character set converter. */
const char *errno_text(int number);

/* Writes "gpuquota: ..." to stderr as one line in one write, sanitised. Keeps errno. */
void log_msg(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Declares the file that is descriptor 2 now to be stderr. From the first call on, messages are dropped while
 * descriptor 2 is some other file, unless that is a terminal or stdout. `previous` is the file_identity that
 * it replaced, or 0. That file stays accepted, because a vfork child shares this record with its parent. */
void log_accept_stderr(uint64_t previous);

/* Warns the first time that this line is reached, by whichever thread. A forked child does not repeat it. */
#define WARN_ONCE(...)                              \
    do {                                            \
        static atomic_flag has_warned;              \
        if (!atomic_flag_test_and_set(&has_warned)) \
            log_msg("warning: " __VA_ARGS__);       \
    } while (0)
