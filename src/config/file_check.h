/* The config file as it concerns every user, for the command. The library reads it only for its own. */
#pragma once
#include "config/file.h"

/* Users without repeats. A zeroed list is empty; free its items. */
struct uid_list {
    size_t count;
    uid_t *items;
};

bool uid_list_add(struct uid_list *list, uid_t uid);

typedef void problem_reporter(const char *problem, void *context);

/* Reports each bad line, unknown user or group, and clash between the sections of a user that a heading
 * names. Returns their number. */
unsigned config_file_check(const char *path, problem_reporter *report, void *context);

/* The same also for the groups' members, which can take long on a network. Adds all those users to the list.
 */
unsigned config_file_check_members(const char *path, problem_reporter *report, void *context,
                                   struct uid_list *users);

/* What a process of this user would read. */
struct user_config {
    struct config_reader reader;
    struct settings settings;
    bool is_valid; /* or else the user is refused GPU memory */
    struct error error;
};

void config_file_for_user(const char *path, uid_t uid, struct user_config *config);
