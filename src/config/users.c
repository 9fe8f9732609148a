#include "config/users.h"

#include <errno.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "util/str.h"

enum {
    LARGEST_ENTRY = 16384
};

/* Not with fgetpwent_r: on musl, which lacks it, the library would stop every program from starting. */
static bool find_in_passwd_file(struct user *user, char *buffer)
{
    FILE *file = fopen("/etc/passwd", "re");
    if (!file)
        return false;
    char number[16];
    str_format(number, sizeof number, ":%u:", (unsigned)geteuid());
    while (!*user->name && fgets(buffer, LARGEST_ENTRY, file)) {
        const char *password = strchr(buffer, ':'), *uid = password ? strchr(password + 1, ':') : NULL;
        if (uid && *buffer != '#' && str_starts_with(uid, number))
            str_format(user->name, sizeof user->name, "%.*s", (int)(password - buffer), buffer);
    }
    fclose(file);
    return *user->name;
}

/* Returns 0 or an errno. */
static int ask_name_service(struct user *user, char *buffer)
{
    struct passwd entry, *found = NULL;
    int reason = getpwuid_r(geteuid(), &entry, buffer, LARGEST_ENTRY, &found);
    if (found)
        str_copy(user->name, sizeof user->name, entry.pw_name);
    return reason == ENOENT || reason == ESRCH ? 0 : reason;
}

/* The name service loads modules into the host and may go to the network, so it is the last resort. */
static bool look_up(struct user *user, struct error *error)
{
    char *buffer = malloc(LARGEST_ENTRY);
    int reason = !buffer ? ENOMEM : find_in_passwd_file(user, buffer) ? 0 : ask_name_service(user, buffer);
    free(buffer);
    user->is_looked_up = true;
    return !reason || fail(error, "cannot find the name of user %u (%s); write users by number",
                           (unsigned)geteuid(), strerror(reason));
}

bool user_is_called(struct user *user, const char *word, bool *matches, struct error *error)
{
    if (*word && word[strspn(word, "0123456789")] == '\0') {
        *matches = strtoull(word, NULL, 10) == geteuid();
        return true;
    }
    if (!user->is_looked_up && !look_up(user, error))
        return false;
    *matches = *word && strcmp(word, user->name) == 0;
    return true;
}
