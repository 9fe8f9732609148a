/* A user's name and groups. The name service (NSS) loads modules into the process and may go to the network,
 * so the files in /etc are read first. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

#include "util/error.h"

/* Set the UID, and zero the rest. */
struct user {
    uid_t uid;
    gid_t gid;
    bool is_looked_up, is_local;
    char name[256]; /* "" for a user who has none */
};

/* Reads only /etc/passwd, so it may be called under a lock. False if the user is not there. */
bool user_look_up_locally(struct user *user);

/* False if the name service fails. An unknown user is no failure. */
bool user_look_up(struct user *user, struct error *error);

/* The group is a name or a GID. This goes by the user database and not by the process's own groups, so that
 * all of a user's processes agree. False if the name service fails. An unknown group has no members. */
bool user_is_in_group(struct user *user, const char *group, bool *is_member, struct error *error);
