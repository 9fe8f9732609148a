/* The config file's limits hold only if every process loads the library. That takes /etc/ld.so.preload, and
 * files that every user can read: the dynamic linker skips the others. */
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/doctor/checks.h"
#include "config/embedded_defaults.h"
#include "config/file_check.h"
#include "config/parse.h"
#include "node/quotas.h"
#include "util/file.h"
#include "util/hash.h"

#define CHECK "config"
#define PRELOAD_PATH "/etc/ld.so.preload"
#define NOT_IN_FORCE "the limits in " CONFIG_PATH " are not in force"

enum {
    PRELOAD_BYTES_MAX = 65536
};

static struct uid_list users; /* whom a heading concerns */

static void report_problem(const char *problem, void *unused)
{
    (void)unused;
    report_check(CHECK, CHECK_FAILED, "%s", problem);
}

/* Checks an absolute path and each directory on the way to it. */
static bool check_modes(const char *path)
{
    for (size_t length = 1; length <= strlen(path); length++) {
        char part[PATH_MAX];
        struct stat status;
        if (length > 1 && path[length] && path[length] != '/')
            continue;
        str_format(part, sizeof part, "%.*s", (int)length, path);
        if (stat(part, &status) != 0)
            return report_check(CHECK, CHECK_FAILED, "cannot look at %s: %s", part, strerror(errno));
        mode_t needed = S_ISDIR(status.st_mode) ? S_IXGRP | S_IXOTH : S_IRGRP | S_IROTH;
        /* Root's group holds no ordinary user. */
        if (needed & ~(status.st_mode | (status.st_gid == 0 ? S_IRWXG : 0)))
            return report_check(CHECK, CHECK_FAILED,
                                "not every user can read %s, so " NOT_IN_FORCE " for all; run chmod a+%c %s",
                                path, S_ISDIR(status.st_mode) ? 'x' : 'r', part);
    }
    return true;
}

static bool check_readable_by_all(const char *path)
{
    char target[PATH_MAX];
    return check_modes(path) && (!realpath(path, target) || check_modes(target));
}

/* The dynamic linker has read the list for this process too, so an entry that works is loaded already.
 * Returns the path of the first entry that is gpuquota's library, or NULL. The list is modified. */
static const char *find_preloaded(char *list)
{
    for (char *comment = list; (comment = strchr(comment, '#'));)
        memset(comment, ' ', strcspn(comment, "\n"));
    for (char *entry; (entry = strsep(&list, ": \t\n"));) {
        void *library = *entry ? dlopen(entry, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        struct link_map *object;
        if (library && dlinfo(library, RTLD_DI_LINKMAP, &object) == 0 &&
            loaded_object_is_ours(object->l_name))
            return *entry == '/' && strchr(entry, '$') ? object->l_name : entry;
    }
    return NULL;
}

static bool check_in_force(void)
{
    static char list[PRELOAD_BYTES_MAX];
    if (file_read(PRELOAD_PATH, list, sizeof list) < 0)
        return report_check(CHECK, CHECK_FAILED,
                            NOT_IN_FORCE ": " PRELOAD_PATH
                                         ": %s; put the full path of libgpuquota.so in that file",
                            strerror(errno));
    const char *library = ctx->is_preloaded ? find_preloaded(list) : NULL;
    if (!library)
        return report_check(CHECK, CHECK_FAILED,
                            NOT_IN_FORCE ": " PRELOAD_PATH " names no libgpuquota.so that loads");
    if (*library != '/')
        return report_check(CHECK, CHECK_FAILED,
                            NOT_IN_FORCE " everywhere: whether %s is found depends on each process's "
                                         "directory or variables; give its full path in " PRELOAD_PATH,
                            library);
    return check_readable_by_all(PRELOAD_PATH) && check_readable_by_all(library) &&
           check_readable_by_all(CONFIG_PATH);
}

void check_system_config(void)
{
    const struct settings *file = &ctx->config.file;
    report_check(CHECK, CHECK_STARTED, "the lookup of the users in " CONFIG_PATH);
    if (lstat(CONFIG_PATH, &(struct stat){0}) != 0)
        return;
    bool is_valid = config_file_check_members(CONFIG_PATH, report_problem, NULL, &users) == 0;
    bool has_limits = file->has_sections || limits_have_any(&file->limits);
    if (has_limits && file->limits.options[OPTION_MODE] == MODE_WARN)
        is_valid =
            report_check(CHECK, CHECK_FAILED, CONFIG_PATH " sets mode = warn, so its limits refuse nothing");
    if ((!has_limits || check_in_force()) && is_valid)
        report_check(CHECK, CHECK_OK, CONFIG_PATH " is valid for every user, and %s",
                     has_limits ? "in force through " PRELOAD_PATH : "sets no limit");
}

static bool names_a_known_gpu(const struct gpu_selector *selector, const struct nvml_gpu_list *gpus)
{
    for (size_t i = 0; i < gpus->count; i++)
        if (gpu_selector_matches(selector, &gpus->items[i].id))
            return true;
    return false;
}

static void check_allowed_gpus(const char *who, const struct allowed_gpus *allowed,
                               const struct nvml_gpu_list *gpus)
{
    for (uint32_t i = 0; i < allowed->count; i++)
        if (!names_a_known_gpu(&allowed->gpus[i], gpus))
            report_check(CHECK, CHECK_WARNING,
                         CONFIG_PATH " allows %s GPU %s, which the driver does not show", who,
                         selector_text(&allowed->gpus[i]).text);
}

static void check_users_limits(const struct user_config *config, const struct nvml_gpu_list *gpus)
{
    const struct limits *limits = &config->settings.user;
    uid_t user = config->reader.user.uid;
    char who[sizeof config->reader.sections + 32] = "[users]";
    if (user != NO_USER && strstr(config->reader.sections, "[user "))
        str_format(who, sizeof who, "user %u", (unsigned)user);
    else if (user != NO_USER)
        str_format(who, sizeof who, "the users of %s", config->reader.sections);
    if (limits->options[OPTION_MODE] == MODE_WARN &&
        ctx->config.file.limits.options[OPTION_MODE] != MODE_WARN)
        report_check(CHECK, user == NO_USER ? CHECK_FAILED : CHECK_WARNING,
                     CONFIG_PATH " sets mode = warn for %s, whose limits therefore refuse nothing", who);
    for (uint32_t i = 0; i < limits->gpu_limit_count; i++)
        if (!names_a_known_gpu(&limits->gpu_limits[i].gpu, gpus))
            report_check(CHECK, CHECK_WARNING,
                         CONFIG_PATH " gives %s a limit for GPU %s, which the driver does not show", who,
                         selector_text(&limits->gpu_limits[i].gpu).text);
    check_allowed_gpus(who, &limits->allowed, gpus);
}

/* Of the users who have the same sections, as a group's members do, the first stands for all. */
void check_users_in_config(const struct nvml_gpu_list *gpus)
{
    static struct user_config config;
    uint64_t *seen = calloc(users.count + 1, sizeof *seen);
    for (size_t i = 0; seen && i <= users.count; i++) {
        config_file_for_user(CONFIG_PATH, i ? users.items[i - 1] : NO_USER, &config);
        seen[i] = hash_bytes(config.reader.sections, strlen(config.reader.sections));
        size_t first = 0;
        while (seen[first] != seen[i])
            first++;
        if (first == i)
            check_users_limits(&config, gpus);
    }
    free(seen);
    check_allowed_gpus("the machine", &ctx->config.file.limits.allowed, gpus);
}
