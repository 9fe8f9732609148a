/* How trouble travels: a function that can fail returns false and leaves one sentence in a struct error.
 * Only the CLI exits. */
#pragma once
#include <stdbool.h>

struct error {
    char text[768];
};

/* Sets the sentence and returns false. The arguments may point into the old sentence. */
bool fail(struct error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* strerror in the C locale. In any other, a translation may dlopen a character set converter. */
const char *errno_text(int number);

/* Writes "gpuquota: ..." to stderr as one line in one write, with control characters defused. Keeps errno. */
void log_msg(const char *format, ...) __attribute__((format(printf, 1, 2)));
