/* gpuquota pod, for the node plugin (deploy/nri): a container's config file, from its pod's annotations. */
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"
#include "config/parse.h"

enum source {
    ANNOTATION,
    DEFAULT,
    MAXIMUM,
    SOURCES
};

enum key {
    MEMORY,
    RESERVE,
    COMPUTE,
    PRIORITY,
    IDLE_SUSPEND,
    KEYS
};

static const char *const source_names[] = {"the annotation gpuquota.local/", "the namespace's default ",
                                           "the namespace's maximum "};
static const char *const key_names[] = {"memory", "reserve", "compute", "priority", "idle-suspend"};

struct value {
    char text[64];  /* "" if none was given */
    uint64_t level; /* more allows more; a percentage of memory has LIMIT_FRACTION */
};

struct pod {
    struct value values[SOURCES][KEYS];
};

static uint64_t level_of(enum key key, const struct limits *limits)
{
    return key == MEMORY         ? limits->memory
           : key == RESERVE      ? limits->reserve.amount & ~LIMIT_NONE
           : key == COMPUTE      ? limits->compute
           : key == IDLE_SUSPEND ? limits->idle_suspend
                                 : priority_or_normal(limits->options[OPTION_PRIORITY]);
}

static bool parse_value(struct value *value, enum key key, const char *origin, const char *text,
                        struct error *error)
{
    struct settings settings = {0};
    char copy[sizeof value->text];
    if (!str_copy(copy, sizeof copy, text))
        return fail(error, "%s is longer than %zu bytes", origin, sizeof copy - 1);
    text = str_trim(copy);
    if (strpbrk(text, "=\r\n"))
        return fail(error, "%s \"%s\": give one value, which is for each of the pod's GPUs", origin, text);
    if (!setting_apply(setting_of_key(key_names[key], error), origin, text, &settings, error))
        return false;
    value->level = level_of(key, &settings.limits);
    /* In a config file, the priority `none` would allow any. */
    return str_copy(value->text, sizeof value->text, key == PRIORITY ? priority_word(value->level) : text);
}

static bool parse_assignment(struct pod *pod, enum source source, const char *assignment, struct error *error)
{
    char origin[128];
    int length = (int)strcspn(assignment, "=");
    str_format(origin, sizeof origin, "%s%.*s", source_names[source], length, assignment);
    for (enum key key = 0; key < KEYS; key++)
        if (strcmp(origin + strlen(source_names[source]), key_names[key]) == 0)
            return parse_value(&pod->values[source][key], key, origin,
                               assignment[length] ? assignment + length + 1 : "", error);
    return fail(error, "%s is not supported; there are memory, reserve, compute, priority and idle-suspend",
                origin);
}

static bool check_maximum(const struct pod *pod, enum source source, enum key key, struct error *error)
{
    const struct value *value = &pod->values[source][key],
                       *maximum = &pod->values[MAXIMUM][key == RESERVE ? MEMORY : key];
    if (!*maximum->text || !value->level)
        return true;
    if ((value->level ^ maximum->level) & LIMIT_FRACTION)
        return fail(error, "%s%s \"%s\" cannot be compared with the namespace's maximum of %s; give a %s",
                    source_names[source], key_names[key], value->text, maximum->text,
                    maximum->level & LIMIT_FRACTION ? "percentage" : "size");
    return value->level <= maximum->level ||
           fail(error, "%s%s \"%s\" is above the namespace's maximum of %s", source_names[source],
                key_names[key], value->text, maximum->text);
}

static const struct value *asked_for(const struct pod *pod, enum key key)
{
    return &pod->values[*pod->values[ANNOTATION][key].text ? ANNOTATION : DEFAULT][key];
}

/* NULL for no setting. A maximum is also the last default, except for the priority `high`, and for memory
 * where a reservation sets the limit. */
static const char *choose(const struct pod *pod, enum key key)
{
    const struct value *value = asked_for(pod, key), *maximum = &pod->values[MAXIMUM][key];
    bool is_exception = (key == PRIORITY && maximum->level == PRIORITY_HIGH) ||
                        (key == MEMORY && asked_for(pod, RESERVE)->level);
    return *value->text ? value->text : *maximum->text && !is_exception ? maximum->text : NULL;
}

static bool check_pod(const struct pod *pod, struct error *error)
{
    struct settings settings = {0};
    if (*pod->values[MAXIMUM][RESERVE].text)
        return fail(error, "a reservation has no maximum of its own; the maximum of memory bounds it");
    for (enum key key = 0; key < KEYS; key++) {
        const char *text = choose(pod, key);
        if (!check_maximum(pod, ANNOTATION, key, error) || !check_maximum(pod, DEFAULT, key, error) ||
            (text && !setting_apply(setting_of_key(key_names[key], error), "", text, &settings, error)))
            return false;
    }
    return settings_complete_reserve(&settings, error);
}

static void print_config(const struct pod *pod)
{
    for (enum key key = 0; key < KEYS; key++)
        if (choose(pod, key))
            printf("%s = %s\n", key_names[key], choose(pod, key));
    printf("lock = mode, headroom, on_error, managed, compute_policy\n");
}

static bool apply_option(int key, const char *value, void *pod)
{
    struct error error;
    bool is_valid = parse_assignment(pod, (enum source)(key - KEY_FIRST), value, &error);
    if (!is_valid)
        log_msg("%s", error.text);
    return is_valid;
}

static const struct option_group pod_options = {
    (const struct argp_option[]){
        {"annotation", KEY_FIRST + ANNOTATION, "NAME=VALUE", .doc = "one of the pod's, such as memory=4G"},
        {"default", KEY_FIRST + DEFAULT, "NAME=VALUE", .doc = "what a pod without that annotation gets"},
        {"max", KEY_FIRST + MAXIMUM, "NAME=VALUE", .doc = "the most that a pod may have"},
        {0},
    },
    apply_option};

static int pod_main(const struct command *command, int argc, char **argv)
{
    struct pod pod = {0};
    struct error error;
    if (!parse_options(command, argc, argv, &pod))
        return EXIT_USAGE;
    if (!check_pod(&pod, &error)) {
        log_msg("%s", error.text);
        return EXIT_USAGE;
    }
    print_config(&pod);
    return 0;
}

const struct command pod_command = {
    .name = "pod",
    .summary = "For the Kubernetes plugin: check a pod's annotations, and print its containers' config file.",
    .groups = {{&pod_options, 0}},
    .is_unlisted = true,
    .main = pod_main,
};
