#include "util/user.h"

#include <errno.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#include "util/file.h"
#include "util/str.h"

enum {
    PASSWD_ENTRY_MAX = 16384
};

/* Not with fgetpwent_r: on musl, which lacks it, the library would stop every program from starting. */
static bool parse_passwd_line(char *line, void *context)
{
    struct user *user = context;
    char number[16];
    str_format(number, sizeof number, ":%u:", (unsigned)user->uid);
    const char *password = strchr(line, ':'), *uid = password ? strchr(password + 1, ':') : NULL;
    if (uid && *line != '#' && str_starts_with(uid, number))
        str_format(user->name, sizeof user->name, "%.*s", (int)(password - line), line);
    return *user->name;
}

bool user_look_up_locally(struct user *user)
{
    return file_find_line("/etc/passwd", parse_passwd_line, user);
}

/* Returns 0 or an errno. */
static int ask_name_service(struct user *user)
{
    struct passwd entry, *found = NULL;
    char *buffer = malloc(PASSWD_ENTRY_MAX);
    int reason = buffer ? getpwuid_r(user->uid, &entry, buffer, PASSWD_ENTRY_MAX, &found) : ENOMEM;
    if (found)
        str_copy(user->name, sizeof user->name, entry.pw_name);
    free(buffer);
    return reason == ENOENT || reason == ESRCH ? 0 : reason;
}

bool user_look_up(struct user *user, struct error *error)
{
    int reason = user->is_looked_up || user_look_up_locally(user) ? 0 : ask_name_service(user);
    user->is_looked_up = true;
    return !reason || fail(error, "cannot find the name of user %u (%s); write users by number",
                           (unsigned)user->uid, errno_text(reason));
}
