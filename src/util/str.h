/* Small string helpers. None of them depends on the host's locale. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Returned by value so that it can stand in a printf call: size_text(bytes).text */
struct short_text {
    char text[48];
};

/* "518 MiB", "3.51 GiB": three digits, binary units. */
struct short_text size_text(uint64_t bytes);

/* Copies and always terminates; false if the text was cut. */
bool str_copy(char *to, size_t size, const char *from);
bool str_format(char *to, size_t size, const char *format, ...) __attribute__((format(printf, 3, 4)));
void str_append(char *to, size_t size, const char *format, ...) __attribute__((format(printf, 3, 4)));

/* "..." if the text fills its array, and so was most likely cut. A space at the cut may have been dropped. */
#define CUT_MARK(array) (strlen(array) + 2 >= sizeof(array) ? "..." : "")

/* The words, up to NULL, with spaces between them, and cut to fit. */
void str_join(char *to, size_t size, char *const *words);

/* A copy that is never freed, or NULL. Short ones avoid malloc, whose set-up would slow every process. */
char *str_keep(const char *text);

bool str_starts_with(const char *text, const char *prefix);
bool str_ends_with(const char *text, const char *suffix);
bool str_is_number(const char *text); /* one or more digits */

/* Strips white space and matching quotes from both ends, in place. */
char *str_trim(char *text);

/* Makes untrusted text safe for a terminal and for JSON: control characters, direction overrides and bytes
 * that are not UTF-8 become '?'. */
void str_sanitize(char *text);

/* Edit distance, for "did you mean". Looks at the first 63 bytes of each. */
unsigned str_distance(const char *a, const char *b);
