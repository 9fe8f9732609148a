#include "config/parse.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "util/clock.h"
#include "util/math.h"

#define BYTES_MAX (16384 * GIB)
#define BILLION UINT64_C(1000000000)

enum {
    VALUE_MAX = 2048
};

struct number {
    uint64_t whole; /* saturates above BYTES_MAX */
    uint64_t billionths;
    char unit[16];
};

void replace_typography(char *text)
{
    static const struct {
        const char *fancy, *plain;
    } swaps[] = {{"\uFEFF", ""},  {"\u200B", ""},  {"\u00A0", " "}, {"\u202F", " "},  {"\u2009", " "},
                 {"\u2013", "-"}, {"\u2018", "'"}, {"\u2019", "'"}, {"\u201C", "\""}, {"\u201D", "\""}};
    char *to = text;
    while (*text) {
        size_t i = 0;
        while (i < COUNT_OF(swaps) && !str_starts_with(text, swaps[i].fancy))
            i++;
        if (i == COUNT_OF(swaps)) {
            *to++ = *text++;
            continue;
        }
        text += strlen(swaps[i].fancy);
        if (*swaps[i].plain)
            *to++ = *swaps[i].plain;
    }
    *to = '\0';
}

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static bool parse_number(const char *text, const char *example, struct number *number, struct error *error)
{
    char copy[128];
    *number = (struct number){0};
    if (!str_copy(copy, sizeof copy, text))
        return fail(error, "it is too long; write it like %s", example);
    replace_typography(copy);
    char *at = str_trim(copy);
    if (!*at)
        return fail(error, "it is empty; give a value such as %s, or leave the setting out", example);
    if (*at == '-')
        return fail(error, "it is negative; give a value such as %s, or leave the setting out", example);
    if (!is_digit(at[*at == '.']))
        return fail(error, "it is not a number; write it like %s", example);
    for (; is_digit(*at); at++)
        number->whole = min_u64(number->whole * 10 + (*at - '0'), BYTES_MAX * 2);
    if (*at == '.')
        for (uint64_t place = BILLION / 10; is_digit(*++at); place /= 10)
            number->billionths += place * (*at - '0');
    if (*at == ',')
        return fail(error,
                    "a comma is ambiguous; write decimals with a point (4.5) and thousands with nothing");
    at += strspn(at, " \t");
    str_copy(number->unit, sizeof number->unit, at);
    return true;
}

static uint64_t scaled(const struct number *number, uint64_t factor)
{
    return number->whole * factor + (uint64_t)((unsigned __int128)number->billionths * factor / BILLION);
}

/* Returns 0 for an unknown unit. */
static uint64_t unit_bytes(const char *unit)
{
    static const char letters[] = "kmgt";
    static const char *const endings[] = {"", "i", "b", "ib"};
    if (strcasecmp(unit, "b") == 0)
        return 1;
    for (unsigned power = 0; letters[power]; power++)
        for (size_t i = 0; (*unit | 0x20) == letters[power] && i < COUNT_OF(endings); i++)
            if (strcasecmp(unit + 1, endings[i]) == 0)
                return KIB << 10 * power;
    return 0;
}

static bool size_of(const struct number *number, uint64_t *bytes, struct error *error)
{
    if (!*number->unit)
        return fail(error, "it has no unit; add one, as in 4096M or 4G");
    uint64_t unit = unit_bytes(number->unit);
    if (!unit && strchr(number->unit, '='))
        return fail(error, "limits are separated by commas, as in 0=4G,1=8G");
    if (!unit)
        return fail(error, "\"%s\" is not a unit; use K, M, G or T, as in 4G", number->unit);
    if (number->whole > BYTES_MAX / unit || scaled(number, unit) > BYTES_MAX)
        return fail(error, "it is too large; the most is 16T");
    *bytes = scaled(number, unit);
    return true;
}

bool parse_size(const char *text, uint64_t *bytes, struct error *error)
{
    struct number number;
    if (!parse_number(text, "512M", &number, error))
        return false;
    *bytes = 0;
    return (!number.whole && !number.billionths && !*number.unit) || size_of(&number, bytes, error);
}

static bool parse_limit_value(const char *text, uint64_t *amount, struct error *error)
{
    struct number number;
    if (!parse_number(text, "4G or 25%", &number, error))
        return false;
    if (!number.whole && !number.billionths)
        return fail(
            error, "zero could mean no memory or no limit; give a size such as 4G, or leave the setting out");
    if (strcmp(number.unit, "%") == 0) {
        uint64_t fraction = scaled(&number, LIMIT_WHOLE / 100);
        if (fraction < LIMIT_WHOLE / 10000 || fraction > LIMIT_WHOLE)
            return fail(error, "a percentage of the memory must be from 0.01%% to 100%%");
        *amount = LIMIT_FRACTION | fraction;
        return true;
    }
    if (!size_of(&number, amount, error))
        return false;
    return *amount >= MIB ||
           fail(error, "it is less than 1 MiB, in which nothing runs; check the unit (4G, 512M)");
}

static bool parse_index(const char *text, size_t length, int32_t *index)
{
    *index = (int32_t)strtol(text, NULL, 10);
    return length > 0 && length <= 3 && strspn(text, "0123456789") >= length;
}

/* "GPU-2ef8", "GPU-2ef8/3" for its MIG instance 3, or an instance's own "MIG-77c1". */
static bool parse_uuid(const char *text, struct gpu_selector *selector)
{
    char uuid[64];
    bool is_mig = strncasecmp(text, "MIG-", 4) == 0;
    const char *slash = strchr(text, '/'), *dash = strchr(text, '-');
    bool has_prefix = is_mig || strncasecmp(text, "GPU-", 4) == 0;
    if (!has_prefix && (slash || (dash && dash - text != 8))) /* such as 0/1 or 0-1-2 */
        return false;
    if (slash &&
        !parse_index(slash + 1, is_mig ? strcspn(slash + 1, "/") : strlen(slash + 1), &selector->index))
        return false;
    selector->index = slash ? selector->index + 1 : is_mig ? SELECTOR_MIG_UUID : 0;
    text += is_mig ? 4 : 0;
    return str_format(uuid, sizeof uuid, "%.*s", (int)strcspn(text, "/"), text) &&
           (selector->digits = uuid_parse(uuid, selector->uuid));
}

/* For a range of indexes, the selector is the first. Otherwise last_index is the selector's own. */
static bool parse_selector(const char *text, struct gpu_selector *selector, int32_t *last_index,
                           struct error *error)
{
    size_t length = strcspn(text, "-");
    const char *last = text[length] ? text + length + 1 : text;
    *selector = (struct gpu_selector){0};
    if (parse_index(text, length, &selector->index) && parse_index(last, strlen(last), last_index))
        return selector->index <= *last_index || fail(error, "the range %s runs backwards", text);
    bool is_uuid = parse_uuid(text, selector);
    *last_index = selector->index;
    return is_uuid || fail(error,
                           "\"%s\" names no GPU; use an index, a range or the start of a UUID, as in 0=4G, "
                           "0-3=4G or GPU-2ef8=4G",
                           text);
}

static bool add_gpu_limit(struct limits *limits, const struct gpu_limit *limit, struct error *error)
{
    uint64_t earlier = limits_find_gpu(limits, &limit->gpu);
    if (earlier)
        return earlier == limit->amount ||
               fail(error, "GPU %s already has the limit %s; give it one", selector_text(&limit->gpu).text,
                    limit_value_text(earlier).text);
    if (limits->gpu_limit_count == GPU_LIMITS_MAX)
        return fail(error, "at most %d GPUs can have a limit of their own", GPU_LIMITS_MAX);
    limits->gpu_limits[limits->gpu_limit_count++] = *limit;
    return true;
}

static bool parse_memory_item(char *item, struct limits *limits, struct error *error)
{
    struct gpu_limit limit = {0};
    char *equals = strchr(item, '=');
    if (equals) {
        *equals = '\0';
        int32_t last_index;
        bool is_valid = parse_selector(str_trim(item), &limit.gpu, &last_index, error) &&
                        parse_limit_value(equals + 1, &limit.amount, error);
        for (; is_valid && limit.gpu.index <= last_index; limit.gpu.index++)
            is_valid = add_gpu_limit(limits, &limit, error);
        return is_valid;
    }
    if (strchr(item, ':'))
        return fail(error, "a GPU and its size are joined by =, not by a colon, as in 0=4G");
    if (!parse_limit_value(item, &limit.amount, error))
        return false;
    if (limits->memory && limits->memory != limit.amount)
        return fail(error, "the limit for every GPU is already %s; give one, or name the GPU as in 1=4G",
                    limit_value_text(limits->memory).text);
    limits->memory = limit.amount;
    return true;
}

/* Splits off the first item. A comma after a digit is part of a number, and parse_number reports it. */
static char *cut_item(char *list)
{
    for (char *comma = list; (comma = strchr(comma, ',')); comma++)
        if (comma == list || !is_digit(comma[-1])) {
            *comma = '\0';
            return comma + 1;
        }
    return NULL;
}

bool parse_memory(const char *text, struct limits *limits, struct error *error)
{
    char copy[VALUE_MAX];
    if (!str_copy(copy, sizeof copy, text))
        return fail(error, "it is longer than %d bytes", VALUE_MAX - 1);
    replace_typography(copy);
    for (char *item = str_trim(copy), *rest; item; item = rest) {
        rest = cut_item(item);
        if (!parse_memory_item(item, limits, error))
            return false;
    }
    return true;
}

bool parse_memory_or_none(const char *text, struct limits *limits, struct error *error)
{
    char copy[32];
    str_copy(copy, sizeof copy, text);
    replace_typography(copy);
    if (strcasecmp(str_trim(copy), "none") != 0)
        return parse_memory(text, limits, error);
    limits_copy_memory(limits, &(struct limits){.memory = LIMIT_NONE});
    return true;
}

bool parse_total(const char *text, uint64_t *total, struct error *error)
{
    struct limits amounts = {.memory = strcasecmp(text, "unlimited") == 0 ? LIMIT_NONE : 0};
    if (!*text || strpbrk(text, "=%"))
        return fail(error, "it must be one size for all GPUs together, such as 16G, or none");
    if (!amounts.memory && !parse_memory_or_none(text, &amounts, error))
        return false;
    *total = amounts.memory;
    return true;
}

static bool allow_gpu(struct allowed_gpus *allowed, const struct gpu_selector *gpu, struct error *error)
{
    for (uint32_t i = 0; i < allowed->count; i++)
        if (memcmp(&allowed->gpus[i], gpu, sizeof *gpu) == 0)
            return true;
    if (allowed->count == GPU_LIMITS_MAX)
        return fail(error, "at most %d GPUs can be listed", GPU_LIMITS_MAX);
    allowed->gpus[allowed->count++] = *gpu;
    return true;
}

bool parse_allowed_gpus(const char *text, struct allowed_gpus *allowed, struct error *error)
{
    char copy[VALUE_MAX], *rest;
    if (!str_copy(copy, sizeof copy, text))
        return fail(error, "it is longer than %d bytes", VALUE_MAX - 1);
    replace_typography(copy);
    char *list = str_trim(copy);
    *allowed = (struct allowed_gpus){.is_given = strcasecmp(list, "all") == 0 ? ALLOWED_GPUS_ALL : 1};
    if (allowed->is_given == ALLOWED_GPUS_ALL || strcasecmp(list, "none") == 0)
        return true;
    for (char *item = strtok_r(list, ", \t'\"", &rest); item; item = strtok_r(NULL, ", \t'\"", &rest)) {
        struct gpu_selector gpu;
        int32_t last_index;
        if (!parse_selector(item, &gpu, &last_index, error) || (gpu.digits && !strchr(item, '-')) ||
            (gpu.digits && gpu.index == SELECTOR_MIG_UUID))
            return fail(
                error,
                "\"%s\" names no GPU; list indexes, rising ranges or UUIDs, as in 0,2-3, GPU-2ef8 or, "
                "for a MIG instance, GPU-2ef8/1",
                item);
        for (; gpu.index <= last_index; gpu.index++)
            if (!allow_gpu(allowed, &gpu, error))
                return false;
    }
    return allowed->count || fail(error, "it is empty; list GPUs, as in 0,2-3, or write all or none");
}

static bool check_selectors(const struct limits *limits, struct error *error)
{
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        if (limits->gpu_limits[i].gpu.digits && limits->gpu_limits[i].gpu.index == SELECTOR_MIG_UUID)
            return fail(
                error,
                "only gpuquota run and set can look up %s; here, name the instance by its GPU's UUID and "
                "its GPU instance ID, as in GPU-2ef8/1=4G",
                selector_text(&limits->gpu_limits[i].gpu).text);
    return true;
}

bool check_no_mig_uuid(const struct limits *limits, struct error *error)
{
    struct limits reserved = reserve_as_limits(&limits->reserve);
    return check_selectors(limits, error) && check_selectors(&reserved, error);
}

/* Returns 0 for an unknown unit. */
static int64_t unit_nanoseconds(const char *unit, size_t length)
{
    static const struct {
        const char *names;
        int64_t nanoseconds;
    } units[] = {{" ms msec ", MILLISECOND},
                 {"  s sec second seconds ", SECOND},
                 {" m min minute minutes ", 60 * SECOND},
                 {" h hr hour hours ", 3600 * SECOND},
                 {" d day days ", 86400 * SECOND},
                 {" w week weeks ", 7 * (86400 * SECOND)}};
    char word[24];
    str_format(word, sizeof word, " %.*s ", (int)length, unit);
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (strstr(units[i].names, word))
            return units[i].nanoseconds;
    return 0;
}

bool parse_duration(const char *text, int64_t *nanoseconds, struct error *error)
{
    const int64_t max = 3650 * (86400 * SECOND);
    char copy[128];
    if (!str_copy(copy, sizeof copy, text))
        return fail(error, "it is too long; write it like 90s, 10m or 1h30m");
    replace_typography(copy);
    const char *start = str_trim(copy), *at = start;
    *nanoseconds = 0;
    do {
        struct number number;
        bool is_first = at == start;
        if (!parse_number(at, "90s, 10m or 1h30m", &number, error))
            return false;
        at += strspn(at, "0123456789");
        at += *at == '.' ? 1 + strspn(at + 1, "0123456789") : 0;
        at += strspn(at, " \t");
        size_t length = strcspn(at, "0123456789 \t");
        int64_t unit = unit_nanoseconds(at, length);
        if (!unit)
            return fail(error, "\"%.*s\" is not a unit; use s, m, h or d, as in 1h30m", (int)length, at);
        if (!length && (*at || !is_first))
            return fail(error, "each of its numbers needs a unit, as in 1h30m");
        if (number.whole > (uint64_t)(max / unit) || (*nanoseconds += (int64_t)scaled(&number, unit)) > max)
            return fail(error, "it is too long; the most is 10 years");
        at += length + strspn(at + length, " \t");
    } while (*at);
    return true;
}

struct short_text exact_duration_text(uint64_t nanoseconds)
{
    static const struct {
        uint64_t seconds;
        char letter;
    } units[] = {{86400, 'd'}, {3600, 'h'}, {60, 'm'}};
    if (!nanoseconds || nanoseconds & LIMIT_NONE)
        return (struct short_text){"none"};
    struct short_text result = {""};
    uint64_t seconds = nanoseconds / SECOND, fraction = nanoseconds % SECOND;
    for (size_t i = 0; i < COUNT_OF(units); seconds %= units[i++].seconds)
        if (seconds >= units[i].seconds)
            str_append(result.text, sizeof result.text, "%u%c", (unsigned)(seconds / units[i].seconds),
                       units[i].letter);
    int digits = 9;
    for (; fraction && fraction % 10 == 0; digits--)
        fraction /= 10;
    if (fraction)
        str_append(result.text, sizeof result.text, "%u.%0*us", (unsigned)seconds, digits,
                   (unsigned)fraction);
    else if (seconds)
        str_append(result.text, sizeof result.text, "%us", (unsigned)seconds);
    return result;
}

bool parse_share(const char *text, uint32_t *share, struct error *error)
{
    struct number number;
    if (!parse_number(text, "25 or 25%", &number, error))
        return false;
    if (*number.unit && strcmp(number.unit, "%") != 0)
        return fail(error, "it is not a number; write it like 25 or 25%%");
    uint64_t hundredths = scaled(&number, SHARE_WHOLE / 100);
    if (hundredths < SHARE_WHOLE / 100 || hundredths > SHARE_WHOLE)
        return fail(error, "a share is a percentage from 1 to 100; for a quarter, write 25");
    *share = (uint32_t)hundredths;
    return true;
}

bool parse_path(const char *text, char path[LEDGER_PATH], struct error *error)
{
    char copy[LEDGER_PATH];
    if (!str_copy(copy, sizeof copy, text))
        return fail(error, "it is longer than %d bytes", LEDGER_PATH - 1);
    const char *trimmed = str_trim(copy);
    if (!*trimmed)
        return fail(error, "it is empty; give a path, or leave the setting out");
    if (*trimmed != '/')
        return fail(error, "it must start with /, so that it means the same to every process");
    return str_copy(path, LEDGER_PATH, trimmed);
}

struct short_text share_text(uint32_t share)
{
    struct short_text result;
    str_format(result.text, sizeof result.text, share % 100 ? "%u.%02u%%" : "%u%%", share / 100, share % 100);
    return result;
}

struct short_text limit_value_text(uint64_t amount)
{
    if (!amount || amount & LIMIT_NONE)
        return (struct short_text){"none"};
    if (amount & LIMIT_FRACTION)
        return share_text(min_u64(amount & ~LIMIT_FRACTION, LIMIT_WHOLE) / (LIMIT_WHOLE / SHARE_WHOLE));
    return size_text(amount);
}

struct short_text selector_text(const struct gpu_selector *selector)
{
    struct short_text result = uuid_text(selector->uuid, selector->digits);
    if (!selector->digits)
        str_format(result.text, sizeof result.text, "%d", selector->index);
    else if (selector->index == SELECTOR_MIG_UUID)
        memcpy(result.text, "MIG", 3);
    else if (selector->index)
        str_append(result.text, sizeof result.text, "/%u", (uint32_t)selector->index - 1);
    return result;
}

static bool follows(const struct gpu_selector *next, const struct gpu_selector *gpu)
{
    return !next->digits && !gpu->digits && next->index == (int64_t)gpu->index + 1;
}

struct gpu_list_text allowed_gpus_text(const struct allowed_gpus *allowed)
{
    struct gpu_list_text list = {""};
    const struct gpu_selector *first = allowed->gpus, *end = first + allowed->count;
    if (!allowed->count)
        str_copy(list.text, sizeof list.text, allowed->is_given ? "none" : "all");
    for (const struct gpu_selector *gpu = first; gpu < end; gpu++) {
        bool continues_range = gpu > first && follows(gpu, gpu - 1);
        if (continues_range && gpu + 1 < end && follows(gpu + 1, gpu))
            continue;
        struct gpu_selector shortened = *gpu;
        shortened.digits = min_u64(gpu->digits, 8);
        str_append(list.text, sizeof list.text, "%s%s",
                   continues_range ? "-"
                   : gpu > first   ? ","
                                   : "",
                   selector_text(&shortened).text);
    }
    return list;
}
