/* gpuquota limits: what the config file comes to for each user. */
#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/output/user_limits.h"
#include "node/proc.h"
#include "quota/paths.h"

enum {
    KEY_FILE = KEY_FIRST,
    KEY_USER,
    LOGIN_UID_MIN = 1000,
    NOBODY_UID = 65534,
};

struct arguments {
    const char *file, *user;
    bool as_json;
};

static bool apply_option(int key, const char *value, void *target)
{
    struct arguments *arguments = target;
    *(key == KEY_FILE ? &arguments->file : &arguments->user) = value;
    return true;
}

static const struct option_group limits_options = {
    (const struct argp_option[]){
        {"file", KEY_FILE, "FILE", .doc = "read this draft instead of " CONFIG_PATH},
        {"user", KEY_USER, "USER", .doc = "the same as giving USER"},
        {0},
    },
    apply_option};

static bool add_login_users(struct uid_list *users)
{
    bool has_memory = true;
    setpwent();
    for (const struct passwd *entry; (entry = getpwent());)
        if ((entry->pw_uid == 0 || entry->pw_uid >= LOGIN_UID_MIN) && entry->pw_uid != NOBODY_UID &&
            !str_ends_with(entry->pw_shell, "/nologin") && !str_ends_with(entry->pw_shell, "/false"))
            has_memory &= uid_list_add(users, entry->pw_uid);
    endpwent();
    return has_memory;
}

static void report_problem(const char *problem, void *unused)
{
    (void)unused;
    log_msg("%s", problem);
}

static int compare_rows(const void *left, const void *right)
{
    const struct user_config *a = left, *b = right;
    if (a->reader.user.uid == NO_USER || b->reader.user.uid == NO_USER)
        return (a->reader.user.uid == NO_USER) - (b->reader.user.uid == NO_USER);
    return strcmp(user_text(a->reader.user.uid).text, user_text(b->reader.user.uid).text);
}

/* The ledger is what is enforced. */
static void note_if_changed(const struct user_config *row)
{
    char path[LEDGER_PATH];
    struct quota_list list = {0};
    struct error ignored;
    user_ledger_path(row->reader.user.uid, path);
    if (row->is_valid && quotas_add(&list, path, SNAPSHOT_NO_PIDS, &ignored) && is_users_quota(list.items)) {
        struct limits *stored = &list.items->limits;
        stored->memory &= ~LIMIT_NONE;
        if (strcmp(limits_summary(stored).text, limits_summary(&row->settings.user).text) != 0)
            log_msg("note: the quota %s now has %s. gpuquota set has changed it, or no process of theirs has "
                    "opened a GPU since the file was edited",
                    quota_label(path).text, limits_summary(stored).text);
    }
    quotas_free(&list);
}

/* Returns whether the file is valid for all of them. */
static bool show(const struct arguments *arguments, const char *path, const struct uid_list *users,
                 struct user_config *rows)
{
    bool are_valid = true;
    for (size_t i = 0; i < users->count; i++) {
        config_file_for_user(path, users->items[i], &rows[i]);
        config_apply_embedded(&rows[i].settings, &ctx->config.embedded);
        are_valid &= rows[i].is_valid;
        if (arguments->user && !rows[i].is_valid)
            log_msg("%s", rows[i].error.text);
    }
    qsort(rows, users->count, sizeof *rows, compare_rows);
    (arguments->as_json ? print_user_limits_json : print_user_limits)(rows, users->count);
    fflush(stdout);
    if (arguments->file)
        return are_valid;
    for (size_t i = 0; i < users->count; i++)
        note_if_changed(&rows[i]);
    if (access(path, F_OK) != 0)
        log_msg("note: there is no " CONFIG_PATH "; gpuquota.conf(5) describes it");
    else if (!ctx->is_preloaded)
        log_msg(
            "warning: the library is not preloaded, so these limits are not in force; see gpuquota doctor");
    return are_valid;
}

static bool parse_arguments(const struct command *command, int argc, char **argv, struct arguments *arguments,
                            uint32_t *uid)
{
    struct error error;
    char **operands = parse_options(command, argc, argv, arguments);
    if (!operands || (operands[0] && arguments->user && !usage_error(command, "give one user")))
        return false;
    arguments->user = operands[0] ? operands[0] : arguments->user;
    struct stat status;
    if (arguments->file && stat(arguments->file, &status) != 0)
        fail(&error, "cannot read %s: %s", arguments->file, strerror(errno));
    else if (arguments->file && !S_ISREG(status.st_mode))
        fail(&error, "%s is not a regular file", arguments->file); /* it is read once for each user */
    else if (!arguments->user || parse_user(arguments->user, uid, &error))
        return true;
    log_msg("%s", error.text);
    return false;
}

static int limits_main(const struct command *command, int argc, char **argv)
{
    struct arguments arguments = {0};
    uint32_t uid = NO_USER;
    if (!parse_arguments(command, argc, argv, &arguments, &uid))
        return EXIT_USAGE;
    const char *path = arguments.file ? arguments.file : CONFIG_PATH;
    struct uid_list users = {0};
    unsigned problems = arguments.user ? 0 : config_file_check_members(path, report_problem, NULL, &users);
    struct user_config *rows = uid_list_add(&users, uid) && (arguments.user || add_login_users(&users))
                                   ? calloc(users.count, sizeof *rows)
                                   : NULL;
    int status = !rows ? EXIT_TROUBLE : show(&arguments, path, &users, rows) && !problems ? 0 : EXIT_USAGE;
    if (!rows)
        log_msg("no memory to list the users");
    free(rows);
    free(users.items);
    return status;
}

const struct command limits_command = {
    .name = "limits",
    .summary = "Show the limits that the config file gives each user.",
    .operands = OPERANDS_USER,
    .usage = "[USER]",
    .notes = "Without USER, it lists those who can log in and those whom a section concerns, and checks the "
             "whole file. The exit code is 2 if the file has a mistake.",
    .groups = {{&limits_options, 0}, {&json_option, offsetof(struct arguments, as_json)}},
    .main = limits_main,
};
