#include "cli/output/user_limits.h"

#include <ctype.h>
#include <string.h>

#include "cli/output/quota_json.h"
#include "cli/output/text.h"
#include "config/parse.h"
#include "node/proc.h"
#include "util/math.h"

#define UNSET "-"

enum column {
    USER,
    MEMORY,
    TOTAL,
    GPUS,
    COMPUTE,
    RESERVE, /* from here on, a column is left out if nobody has a value in it */
    MAX_RESERVE,
    MAX_PRIORITY,
    IDLE_SUSPEND,
    HEADROOM,
    MODES,
    SECTIONS,
    COLUMNS
};

struct line {
    char cells[COLUMNS][768];
};

static const struct line heading = {{"USER", "PER GPU", "TOTAL", "GPUS", "COMPUTE", "RESERVE", "MAX RESERVE",
                                     "MAX PRIORITY", "IDLE SUSPEND", "HEADROOM", "MODES", "FROM"}};

#define SET(line, column, ...) str_format((line)->cells[column], sizeof(line)->cells[column], __VA_ARGS__)

static void set_amounts(struct line *line, enum column column, const struct limits *amounts)
{
    FILE *cell = fmemopen(line->cells[column], sizeof line->cells[column] - 1, "w");
    if (cell) {
        print_amounts(cell, amounts);
        fclose(cell);
    }
}

/* Those that are not at their default. */
static void set_modes(struct line *line, const struct limits *limits)
{
    char *cell = line->cells[MODES];
    for (const struct setting *setting = setting_table; setting < setting_table + setting_count; setting++) {
        if (!setting->words[1] || limits->options[setting->option] != 2)
            continue;
        str_append(cell, sizeof line->cells[MODES], "%s%s=%s", *cell ? " " : "",
                   setting->name + strlen(SETTING_PREFIX), setting->words[1]);
    }
    for (; *cell; cell++)
        *cell = (char)tolower(*cell);
}

static void set_limits(struct line *line, const struct limits *limits)
{
    struct limits reserved = reserve_as_limits(&limits->reserve);
    set_amounts(line, MEMORY, limits);
    set_amounts(line, RESERVE, &reserved);
    SET(line, TOTAL, "%s", limits->total ? size_text(limits->total).text : "");
    SET(line, GPUS, "%s", allowed_gpus_text(&limits->allowed).text);
    SET(line, COMPUTE, "%s", limits->compute ? share_text(limits->compute).text : "");
    SET(line, IDLE_SUSPEND, "%s", limits->idle_suspend ? exact_duration_text(limits->idle_suspend).text : "");
    SET(line, HEADROOM, "%s",
        limits->headroom && limits_have_any(limits) ? size_text(limits->headroom).text : "");
    if (limits_have_any(limits))
        set_modes(line, limits);
}

static void set_user(struct line *line, const struct user_config *row)
{
    const struct settings *settings = &row->settings;
    uid_t uid = row->reader.user.uid;
    SET(line, USER, "%s", uid == NO_USER ? "(any other)" : user_text(uid).text);
    if (!row->is_valid) {
        for (int column = MEMORY; column <= COMPUTE; column++)
            SET(line, column, "?");
        SET(line, SECTIONS, "a mistake in the file concerns this user");
        return;
    }
    set_limits(line, &settings->user);
    SET(line, MAX_RESERVE, "%s", settings->max_reserve ? limit_value_text(settings->max_reserve).text : "");
    SET(line, MAX_PRIORITY, "%s", settings->max_priority ? priority_word(settings->max_priority) : "");
    SET(line, SECTIONS, "%s", row->reader.sections);
    str_sanitize(line->cells[SECTIONS]);
}

/* The users are followed by the machine's quota, if there is one. False past the last line. */
static bool line_at(const struct user_config *rows, size_t count, size_t index, struct line *line)
{
    const struct user_config *last = &rows[count - 1];
    *line = (struct line){0};
    if (index < count) {
        set_user(line, &rows[index]);
        return true;
    }
    if (index > count || !last->is_valid || !limits_have_any(&last->settings.limits))
        return false;
    SET(line, USER, "(all together)");
    set_limits(line, &last->settings.limits);
    SET(line, SECTIONS, "the top of the file");
    return true;
}

static void print_line(const struct line *line, const size_t widths[COLUMNS])
{
    int padding = 0;
    for (int column = 0; column < COLUMNS; column++) {
        if (!widths[column])
            continue;
        const char *text = *line->cells[column] ? line->cells[column] : UNSET;
        printf("%*s%s", padding, "", text);
        padding = (int)(widths[column] - strlen(text)) + 2;
    }
    printf("\n");
}

void print_user_limits(const struct user_config *rows, size_t count)
{
    struct line line;
    size_t widths[COLUMNS] = {0};
    for (size_t i = 0; line_at(rows, count, i, &line); i++)
        for (int column = 0; column < COLUMNS; column++)
            if (column < RESERVE || *line.cells[column])
                widths[column] = max_u64(widths[column],
                                         max_u64(strlen(line.cells[column]), strlen(heading.cells[column])));
    print_line(&heading, widths);
    for (size_t i = 0; line_at(rows, count, i, &line); i++)
        print_line(&line, widths);
}

static void json_quota_limits(struct json *json, const char *key, const struct limits *limits)
{
    struct limits reserved = reserve_as_limits(&limits->reserve);
    if (!limits_have_any(limits)) {
        json_text(json, key, NULL);
        return;
    }
    json_begin(json, key, '{');
    json_limits(json, limits);
    json_amounts(json, "reservations", &reserved);
    json_text(json, "on_error", option_word(OPTION_ON_ERROR, limits->options[OPTION_ON_ERROR]));
    json_text(json, "timing", option_word(OPTION_TIMING, limits->options[OPTION_TIMING]));
    json_end(json, '}');
}

static void json_user(struct json *json, const struct user_config *row)
{
    static const struct settings unknown;
    const struct settings *settings = row->is_valid ? &row->settings : &unknown;
    uid_t uid = row->reader.user.uid;
    char sections[sizeof row->reader.sections], *rest;
    json_begin(json, NULL, '{');
    json_text(json, "user", uid == NO_USER ? NULL : user_text(uid).text);
    json_index(json, "uid", uid == NO_USER ? -1 : (int64_t)uid);
    json_text(json, "error", row->is_valid ? NULL : row->error.text);
    json_begin(json, "sections", '[');
    str_copy(sections, sizeof sections, row->reader.sections);
    for (char *name = strtok_r(sections, "[]", &rest); name; name = strtok_r(NULL, "[]", &rest))
        if (*name != ',')
            json_text(json, NULL, name);
    json_end(json, ']');
    json_quota_limits(json, "limits", &settings->user);
    json_amounts(json, "max_reserve", &(struct limits){.memory = settings->max_reserve});
    json_text(json, "max_priority", settings->max_priority ? priority_word(settings->max_priority) : NULL);
    json_end(json, '}');
}

void print_user_limits_json(const struct user_config *rows, size_t count)
{
    struct json json = {.out = stdout};
    const struct user_config *last = &rows[count - 1];
    json_begin(&json, NULL, '{');
    json_begin(&json, "users", '[');
    for (size_t i = 0; i < count; i++)
        json_user(&json, &rows[i]);
    json_end(&json, ']');
    json_quota_limits(&json, "machine", last->is_valid ? &last->settings.limits : &(struct limits){0});
    json_end(&json, '}');
}
