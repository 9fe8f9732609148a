#include "util/str.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

struct short_text size_text(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    unsigned unit = 0;
    while (unit + 1 < COUNT_OF(units) && bytes >> (10 * (unit + 1)))
        unit++;
    uint64_t hundredths = (uint64_t)((double)bytes / (double)(UINT64_C(1) << (10 * unit)) * 100 + 0.5);
    if (hundredths >= 1000) {
        uint64_t step = hundredths >= 10000 ? 100 : 10;
        hundredths = (hundredths + step / 2) / step * step;
    }
    char digits[32];
    int end = snprintf(digits, sizeof digits, "%" PRIu64 ".%02" PRIu64, hundredths / 100, hundredths % 100);
    while (digits[end - 1] == '0')
        end--;
    if (digits[end - 1] == '.')
        end--;
    struct short_text result;
    str_format(result.text, sizeof result.text, "%.*s %s", end, digits, units[unit]);
    return result;
}

bool str_copy(char *to, size_t size, const char *from)
{
    size_t length = strnlen(from, size - 1);
    memmove(to, from, length);
    bool whole = from[length] == '\0';
    to[length] = '\0';
    return whole;
}

bool str_format(char *to, size_t size, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(to, size, format, arguments);
    va_end(arguments);
    return length >= 0 && (size_t)length < size;
}

void str_append(char *to, size_t size, const char *format, ...)
{
    size_t length = strlen(to);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(to + length, size - length, format, arguments);
    va_end(arguments);
}

char *str_keep(const char *text)
{
    static char room[512];
    static _Atomic size_t used;
    size_t size = strlen(text) + 1, start = atomic_fetch_add(&used, size);
    return start + size <= sizeof room ? memcpy(room + start, text, size) : strdup(text);
}

void str_join(char *to, size_t size, char *const *words)
{
    *to = '\0';
    for (size_t length = 0; *words && length + 1 < size; words++, length += strlen(to + length))
        str_format(to + length, size - length, "%s%s", length ? " " : "", *words);
}

bool str_starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool str_is_number(const char *text)
{
    return *text && !text[strspn(text, "0123456789")];
}

bool str_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

char *str_trim(char *text)
{
    static const char spaces[] = " \t\r\n";
    char *end = text + strlen(text);
    for (;;) {
        while (text < end && strchr(spaces, *text))
            text++;
        while (text < end && strchr(spaces, end[-1]))
            end--;
        if (end - text < 2 || (*text != '"' && *text != '\'') || end[-1] != *text)
            break;
        text++;
        end--;
    }
    *end = '\0';
    return text;
}

/* The length of the printable character at this place, or 0. */
static size_t printable_length(const unsigned char *text)
{
    if (*text < 0x80)
        return *text >= 0x20 && *text != 0x7F;
    size_t length = *text >= 0xF8 ? 0 : *text >= 0xF0 ? 4 : *text >= 0xE0 ? 3 : *text >= 0xC0 ? 2 : 0;
    uint32_t code = *text & (0x7F >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3F);
    }
    static const uint32_t lowest[] = {0, 0, 0xA0, 0x800, 0x10000};
    bool valid = code >= lowest[length] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
    bool reorders = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
    return valid && !reorders ? length : 0;
}

void str_sanitize(char *text)
{
    while (*text) {
        size_t length = printable_length((const unsigned char *)text);
        if (length == 0)
            *text++ = '?';
        text += length;
    }
}

unsigned str_distance(const char *a, const char *b)
{
    unsigned row[64];
    size_t a_length = strnlen(a, COUNT_OF(row) - 1), b_length = strnlen(b, COUNT_OF(row) - 1);
    for (size_t j = 0; j <= b_length; j++)
        row[j] = j;
    for (size_t i = 1; i <= a_length; i++) {
        unsigned diagonal = row[0];
        row[0] = i;
        for (size_t j = 1; j <= b_length; j++) {
            unsigned replace = diagonal + (a[i - 1] != b[j - 1]);
            unsigned insert = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = replace < insert ? replace : insert;
        }
    }
    return row[b_length];
}
