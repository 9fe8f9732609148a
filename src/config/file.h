/* The config file: NAME=value lines, as people save them. Under [users] they give each user a quota, and
 * under [group NAME, ...] and [user NAME, ...] the exceptions. file_check.h checks it for all users. */
#pragma once
#include "config/settings.h"
#include "util/user.h"

#define CONFIG_PATH "/etc/gpuquota.conf"
#define NO_USER ((uid_t)-1) /* stands for any user whom no heading concerns */

enum {
    CONFIG_SIZE_MAX = 65536
};

/* The settings for this process's effective user; other users' sections are skipped. A missing file gives
 * empty settings. Reads on after a bad line; the error names the first. */
bool settings_from_file(const char *path, struct settings *settings, struct error *error);

/* The same for text in memory, which it modifies. */
bool settings_from_text(const char *path, char *text, size_t length, struct settings *settings,
                        struct error *error);

/* The text is NULL if there is no such file. The caller frees it, also after a failure. */
bool config_read_text(const char *path, char **text, struct error *error);

/* For whom the file is parsed. Set the user's UID, and zero what is not needed. */
struct config_reader {
    struct user user;
    /* With this, every section is parsed, each by itself, and each name in a heading is passed to it. */
    bool (*check_name)(void *context, bool is_group, const char *name, struct error *error);
    /* With this, bad lines are passed to it, and are no failure. */
    void (*report_line)(void *context, const struct user *user, unsigned line, const struct error *cause);
    void *context;
    char sections[256]; /* a result: those that apply, weakest first, as in "[users], [group ml]" */
};

bool config_parse(const char *path, char *text, struct config_reader *reader, struct settings *settings,
                  struct error *error);
