/* gpuquota bake: the defaults inside a library file. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"
#include "cli/output/file.h"
#include "cli/output/json.h"
#include "config/embedded_defaults.h"

enum {
    LIBRARY_SIZE_MAX = 64 << 20
};

struct library {
    char path[PATH_MAX]; /* with links followed */
    struct stat status;
    char *bytes;
    char *text;       /* within the bytes */
    char version[32]; /* "" if the library is too old to say */
};

static bool read_library(const char *path, struct library *library, struct error *error)
{
    if (!realpath(path, library->path) || stat(library->path, &library->status) != 0)
        return fail(error, "cannot read %s: %s", path, strerror(errno));
    size_t size = (size_t)library->status.st_size;
    if (!S_ISREG(library->status.st_mode) || size > LIBRARY_SIZE_MAX)
        return fail(error, "%s is not gpuquota's library: it is no file of at most 64 MiB", path);
    FILE *file = fopen(library->path, "re");
    bool is_read =
        file && (library->bytes = malloc(size + 1)) && fread(library->bytes, 1, size, file) == size;
    if (!is_read)
        fail(error, "cannot read %s: %s", path, strerror(errno));
    if (file)
        fclose(file);
    if (!is_read)
        return false;
    char *note = memmem(library->bytes, size, &defaults_note.header, sizeof defaults_note.header);
    if (!note || note + sizeof defaults_note > library->bytes + size)
        return fail(error, "%s is not gpuquota's library: it has no place for defaults", path);
    const char *mark = memmem(library->bytes, size, VERSION_MARK, strlen(VERSION_MARK));
    library->bytes[size] = '\0';
    str_copy(library->version, sizeof library->version, mark ? mark + strlen(VERSION_MARK) : "");
    str_sanitize(library->version);
    library->text = note + offsetof(struct defaults_note, text);
    library->text[DEFAULTS_TEXT_MAX - 1] = '\0';
    return true;
}

/* Replaces the file by rename, so that programs which have the old one loaded are not disturbed. */
static bool write_library(const struct library *library, struct error *error)
{
    return replace_file(library->path, library->bytes, (size_t)library->status.st_size) ||
           fail(error, "cannot write %s: %s", library->path, strerror(errno));
}

static bool compose(char *const *words, char text[DEFAULTS_TEXT_MAX], struct error *error)
{
    struct settings settings;
    for (size_t length = 0; *words; words++, length = strlen(text)) {
        if (strpbrk(*words, "\r\n") || !strchr(*words, '='))
            return fail(error, "\"%.100s\" is not a setting; write NAME=value, as in GPUQUOTA_MODE=warn",
                        *words);
        if (!str_format(text + length, DEFAULTS_TEXT_MAX - length, "%s\n", *words))
            return fail(error, "the settings are longer than the %d bytes that fit", DEFAULTS_TEXT_MAX - 1);
    }
    return settings_from_defaults_text("the settings", text, &settings, error);
}

static void show(const struct library *library, bool as_json)
{
    struct json json = {.out = stdout};
    if (as_json) {
        json_begin(&json, NULL, '{');
        json_text(&json, "library", library->path);
        json_text(&json, "version", library->version);
        json_begin(&json, "defaults", '[');
    } else if (!*library->text) {
        printf("# no defaults are baked in\n");
    }
    char *rest;
    for (char *line = strtok_r(library->text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        str_sanitize(line);
        if (as_json)
            json_text(&json, NULL, line);
        else
            puts(line);
    }
    if (as_json) {
        json_end(&json, ']');
        json_end(&json, '}');
    }
}

struct bake_arguments {
    bool clears, as_json;
};

static bool apply_option(int key, const char *value, void *target)
{
    (void)key, (void)value;
    return ((struct bake_arguments *)target)->clears = true;
}

static const struct option_group bake_options = {(const struct argp_option[]){
                                                     {"clear", KEY_FIRST, .doc = "remove all defaults"},
                                                     {0},
                                                 },
                                                 apply_option};

static int bake_main(const struct command *command, int argc, char **argv)
{
    struct bake_arguments arguments = {0};
    char **operands = parse_options(command, argc, argv, &arguments);
    if (!operands)
        return EXIT_USAGE;
    bool has_settings = operands[0] && operands[1];
    if (!operands[0] || (arguments.clears && has_settings)) {
        usage_error(command, "%s", has_settings ? "--clear takes no settings" : "no library was given");
        return EXIT_USAGE;
    }
    static struct library library;
    struct error error;
    char text[DEFAULTS_TEXT_MAX] = "";
    if (!compose(operands + 1, text, &error)) {
        log_msg("%s", error.text);
        return EXIT_USAGE;
    }
    bool is_done = read_library(operands[0], &library, &error);
    if (is_done && (arguments.clears || has_settings)) {
        memcpy(library.text, text, sizeof text);
        is_done = write_library(&library, &error);
    }
    if (is_done)
        show(&library, arguments.as_json);
    else
        log_msg("%s", error.text);
    return is_done ? 0 : EXIT_TROUBLE;
}

const struct command bake_command = {
    .name = "bake",
    .summary = "Write defaults into a copy of the library, or show the ones it has.",
    .operands = OPERANDS_FILE,
    .usage = "LIBRARY [NAME=value...]",
    .notes = "Each NAME=value is a default, such as GPUQUOTA_MODE=warn or GPUQUOTA_HEADROOM=600M. Together "
             "they replace the library's earlier defaults. Use this for a pod that is given only the library "
             "file. Environment variables and /etc/gpuquota.conf take precedence.",
    .groups = {{&bake_options, 0}, {&json_option, offsetof(struct bake_arguments, as_json)}},
    .main = bake_main,
};
