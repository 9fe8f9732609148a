/* A user's name. The name service (NSS) loads modules into the process and may go to the network, so the
 * files in /etc are read first. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

#include "util/error.h"

/* Set the UID, and zero the rest. */
struct user {
    uid_t uid;
    bool is_looked_up;
    char name[256]; /* "" for a user who has none */
};

/* Reads only /etc/passwd, so it may be called under a lock. False if the user is not there. */
bool user_look_up_locally(struct user *user);

/* False if the name service fails. An unknown user is no failure. */
bool user_look_up(struct user *user, struct error *error);
