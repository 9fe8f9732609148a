/* Whether a name in the config file means the user of this process. */
#pragma once
#include "util/error.h"

/* A zeroed one has not been looked up yet. */
struct user {
    bool is_looked_up;
    char name[256]; /* "" for a user who has none */
};

/* The word is a name or a number. False if the user's name cannot be found out. */
bool user_is_called(struct user *user, const char *word, bool *matches, struct error *error);
