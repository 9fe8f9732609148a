/* gpuquota cdi: a Container Device Interface spec whose "devices" are limits. */
#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "cli/cli.h"
#include "cli/oci/oci.h"
#include "cli/output/file.h"
#include "cli/output/json.h"
#include "cli/run/preflight.h"
#include "config/parse.h"
#include "util/file.h"
#include "util/math.h"

#define KIND "gpuquota.local/limit"
/* The first version whose names may start with a digit, and the last that podman 4.3 reads. */
#define CDI_VERSION "0.5.0"

enum {
    PRESETS_MAX = 256,
    HOOK_SECONDS = 60
};

struct preset {
    char name[32];
    char setting[64]; /* a line of the container's config file */
};

struct spec {
    char program[PATH_MAX], library[PATH_MAX];
    size_t count;
    struct preset presets[PRESETS_MAX];
};

static bool add_preset(struct spec *spec, const struct preset *preset, struct error *error)
{
    for (size_t i = 0; i < spec->count; i++)
        if (strcmp(spec->presets[i].name, preset->name) == 0)
            return true;
    if (spec->count == PRESETS_MAX)
        return fail(error, "a spec holds at most %d presets", PRESETS_MAX);
    spec->presets[spec->count++] = *preset;
    return true;
}

static struct preset percent_preset(const char *prefix, const char *setting, struct short_text percent)
{
    struct preset preset;
    str_format(preset.name, sizeof preset.name, "%s%.*s", prefix, (int)strcspn(percent.text, "%"),
               percent.text);
    str_format(preset.setting, sizeof preset.setting, "%s=%s", setting, percent.text);
    return preset;
}

static bool add_memory(struct spec *spec, const char *text, struct error *error)
{
    struct limits limits = {0};
    struct preset preset;
    if (!parse_memory(text, &limits, error))
        return fail(error, "--memory \"%.100s\": %s", text, error->text);
    if (limits.gpu_limit_count)
        return fail(error,
                    "--memory \"%.100s\": a preset is for every GPU of its container; leave out GPU=", text);
    if (limits.memory & LIMIT_FRACTION) {
        preset = percent_preset("mem", "GPUQUOTA_MEMORY", limit_value_text(limits.memory));
    } else {
        uint64_t mebibytes = round_up(limits.memory, MIB) / MIB;
        bool is_whole_gib = mebibytes % 1024 == 0;
        str_format(preset.name, sizeof preset.name, "%" PRIu64 "%c",
                   is_whole_gib ? mebibytes / 1024 : mebibytes, is_whole_gib ? 'g' : 'm');
        str_format(preset.setting, sizeof preset.setting, "GPUQUOTA_MEMORY=%s", preset.name);
    }
    return add_preset(spec, &preset, error);
}

static bool add_compute(struct spec *spec, const char *text, struct error *error)
{
    uint32_t share;
    if (!parse_share(text, &share, error))
        return fail(error, "--compute \"%.100s\": %s", text, error->text);
    struct preset preset = percent_preset("sm", "GPUQUOTA_COMPUTE", share_text(share));
    return add_preset(spec, &preset, error);
}

static bool add_usual_presets(struct spec *spec, struct error *error)
{
    static const char *const sizes[] = {"1g",  "2g",  "3g",  "4g",  "6g",  "8g",  "10g", "12g", "16g",
                                        "20g", "24g", "32g", "40g", "48g", "64g", "25%", "50%", "75%"};
    static const char *const shares[] = {"10", "20", "25", "30", "40", "50", "60", "70", "75", "80", "90"};
    static const struct preset modes[] = {{"burst", "GPUQUOTA_COMPUTE_POLICY=burst"},
                                          {"warn", "GPUQUOTA_MODE=warn"},
                                          {"measure", "# no limit"}};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(sizes); i++)
        ok = add_memory(spec, sizes[i], error);
    for (size_t i = 0; ok && i < COUNT_OF(shares); i++)
        ok = add_compute(spec, shares[i], error);
    for (size_t i = 0; ok && i < COUNT_OF(modes); i++)
        ok = add_preset(spec, &modes[i], error);
    return ok;
}

static bool fits_in_json(const char *path, struct error *error)
{
    char sanitized[PATH_MAX];
    str_copy(sanitized, sizeof sanitized, path);
    str_sanitize(sanitized);
    return strcmp(sanitized, path) == 0 ||
           fail(error, "a spec cannot name %s; install gpuquota under a path of plain text", path);
}

static bool find_files(struct spec *spec, struct error *error)
{
    if (!find_library(spec->library, error) || !library_loads(spec->library, error))
        return false;
    if (!realpath("/proc/self/exe", spec->program))
        return fail(error, "cannot find this program through /proc/self/exe: %s", strerror(errno));
    return fits_in_json(spec->program, error) && fits_in_json(spec->library, error);
}

static void print_words(struct json *json, const char *key, const char *const *words)
{
    json_begin(json, key, '[');
    for (; *words; words++)
        json_text(json, NULL, *words);
    json_end(json, ']');
}

static void print_hook(struct json *json, const struct spec *spec, const char *stage, const char *flag,
                       const char *value)
{
    json_begin(json, "hooks", '[');
    json_begin(json, NULL, '{');
    json_text(json, "hookName", stage);
    json_text(json, "path", spec->program);
    print_words(json, "args", (const char *[]){"gpuquota", "cdi", flag, value, NULL});
    json_count(json, "timeout", HOOK_SECONDS);
    json_end(json, '}');
    json_end(json, ']');
}

static void print_mount(struct json *json, const char *on_host, const char *inside)
{
    json_begin(json, NULL, '{');
    json_text(json, "hostPath", on_host);
    json_text(json, "containerPath", inside);
    print_words(json, "options", (const char *[]){"ro", "nosuid", "nodev", "bind", NULL});
    json_end(json, '}');
}

static void print_spec(FILE *out, const struct spec *spec)
{
    struct json json = {.out = out};
    json_begin(&json, NULL, '{');
    json_text(&json, "cdiVersion", CDI_VERSION);
    json_text(&json, "kind", KIND);
    json_begin(&json, "containerEdits", '{');
    json_begin(&json, "mounts", '[');
    print_mount(&json, spec->library, CONTAINER_LIBRARY);
    print_mount(&json, spec->program, CONTAINER_PROGRAM);
    json_end(&json, ']');
    print_hook(&json, spec, "poststop", "--on-stop", NULL);
    json_end(&json, '}');
    json_begin(&json, "devices", '[');
    for (const struct preset *preset = spec->presets; preset < spec->presets + spec->count; preset++) {
        json_begin(&json, NULL, '{');
        json_text(&json, "name", preset->name);
        json_begin(&json, "containerEdits", '{');
        print_hook(&json, spec, "createRuntime", "--on-create", preset->setting);
        json_end(&json, '}');
        json_end(&json, '}');
    }
    json_end(&json, ']');
    json_end(&json, '}');
}

static bool is_our_spec(const char *start)
{
    return strstr(start, "\"" KIND "\"") != NULL;
}

static bool save_spec(const char *path, const struct spec *spec, struct error *error)
{
    char text[PATH_MAX];
    if (!str_ends_with(path, ".json"))
        return fail(error, "engines would not read %.200s; give a name that ends in .json", path);
    if (file_read(path, text, sizeof text) > 0 && strstr(text, "\"cdiVersion\"") && !is_our_spec(text))
        return fail(error, "%s will not be replaced, because it is the CDI spec of other devices", path);
    umask(022);
    if (str_copy(text, sizeof text, path))
        mkdir(dirname(text), 0755); /* few machines come with /etc/cdi */
    struct output_file output = {.path = path, .is_ours = is_our_spec};
    if (!output_prepare(&output, NULL, error) || !output_begin(&output, error))
        return false;
    print_spec(output.stream, spec);
    return output_commit(&output, error);
}

static bool write_spec(const char *const *outputs, struct spec *spec, struct error *error)
{
    if (!find_files(spec, error))
        return false;
    if (!*outputs)
        print_spec(stdout, spec);
    for (; *outputs; outputs++)
        if (!save_spec(*outputs, spec, error))
            return false;
#if __GLIBC_MINOR__ > 17
    log_msg(
        "warning: this build is for glibc 2.%d, and an image with an older one may not start; the build that "
        "make package makes suits them all",
        __GLIBC_MINOR__);
#endif
    return true;
}

static int exit_status(bool succeeded, const struct error *error)
{
    if (!succeeded)
        log_msg("%s", error->text);
    return succeeded ? 0 : EXIT_TROUBLE;
}

enum {
    KEY_MEMORY = KEY_FIRST,
    KEY_COMPUTE,
    KEY_OUTPUT,
    KEY_ON_CREATE,
    KEY_ON_STOP,
    KEY_ID,
    KEY_NODE_DIR
};

struct cdi_arguments {
    struct spec spec;
    size_t output_count;
    const char *outputs[OUTPUTS_MAX + 1], *on_create, *id, *node_dir;
    bool on_stop;
};

static bool apply_option(int key, const char *value, void *target)
{
    struct cdi_arguments *arguments = target;
    struct error error;
    if (key == KEY_OUTPUT && arguments->output_count == OUTPUTS_MAX) {
        log_msg("--output can name %d files", OUTPUTS_MAX);
        return false;
    }
    if (key == KEY_OUTPUT)
        arguments->outputs[arguments->output_count++] = value;
    else if (key == KEY_ON_CREATE)
        arguments->on_create = value;
    else if (key == KEY_ON_STOP)
        arguments->on_stop = true;
    else if (key == KEY_ID)
        arguments->id = value;
    else if (key == KEY_NODE_DIR)
        arguments->node_dir = value;
    else if (!(key == KEY_MEMORY ? add_memory : add_compute)(&arguments->spec, value, &error)) {
        log_msg("%s", error.text);
        return false;
    }
    return true;
}

static const struct option_group cdi_options = {
    (const struct argp_option[]){
        {"memory", KEY_MEMORY, "SIZE",
         .doc = "add a memory preset: 5G is named 5g, 1.5G 1536m, and 10% mem10"},
        {"compute", KEY_COMPUTE, "PERCENT", .doc = "add a compute preset: 15 is named sm15"},
        {"output", KEY_OUTPUT, "FILE", .doc = "write to this file, such as /etc/cdi/gpuquota.json"},
        {"on-create", KEY_ON_CREATE, "SETTING",
         .doc = "for the container runtime: create the quota, and add this setting to it"},
        {"on-stop", KEY_ON_STOP, .doc = "for the container runtime: mark the quota as ended"},
        {"id", KEY_ID, "ID",
         .doc = "with those two: name the quota's directory, in place of the container's ID"},
        {"node-dir", KEY_NODE_DIR, "DIR", .doc = "with --on-stop: delete the ended jobs' records there"},
        {0},
    },
    apply_option};

static int cdi_main(const struct command *command, int argc, char **argv)
{
    static struct cdi_arguments arguments;
    struct error error;
    if (!add_usual_presets(&arguments.spec, &error))
        return exit_status(false, &error);
    if (!parse_options(command, argc, argv, &arguments))
        return EXIT_USAGE;
    if (arguments.on_create)
        return exit_status(oci_hook_create(arguments.id, arguments.on_create, &error), &error);
    if (arguments.on_stop)
        return exit_status(oci_hook_stop(arguments.id, arguments.node_dir, &error), &error);
    return exit_status(write_spec(arguments.outputs, &arguments.spec, &error), &error);
}

const struct command cdi_command = {
    .name = "cdi",
    .summary = "Write a CDI spec, with which podman and Docker can limit any image.",
    .notes = "The built-in presets are 1g to 64g, mem25, mem50, mem75, sm10 to sm90, burst, warn and "
             "measure. They can be combined:\n\n"
             "  podman run --device nvidia.com/gpu=0 --device " KIND "=4g \\\n"
             "    --device " KIND "=sm30 IMAGE",
    .groups = {{&cdi_options, 0}},
    .main = cdi_main,
};
