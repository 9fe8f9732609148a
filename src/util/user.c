#include "util/user.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#include "util/file.h"
#include "util/str.h"

enum {
    PASSWD_ENTRY_MAX = 16384,
    GROUP_ENTRY_MAX = 16 << 20,
    GROUPS_MAX = 65536,
};

/* Not with fgetpwent_r: on musl, which lacks it, the library would stop every program from starting. */
static bool parse_passwd_line(char *line, void *context)
{
    struct user *user = context;
    char number[16];
    str_format(number, sizeof number, ":%u:", (unsigned)user->uid);
    const char *password = strchr(line, ':'), *uid = password ? strchr(password + 1, ':') : NULL;
    if (!uid || *line == '#' || !str_starts_with(uid, number))
        return false;
    str_format(user->name, sizeof user->name, "%.*s", (int)(password - line), line);
    user->gid = (gid_t)strtoul(uid + strlen(number), NULL, 10);
    return *user->name;
}

bool user_look_up_locally(struct user *user)
{
    return user->is_local = file_find_line("/etc/passwd", parse_passwd_line, user);
}

/* Some name services report an entry that does not exist as an error. */
static int real_error(int reason)
{
    return reason == ENOENT || reason == ESRCH ? 0 : reason;
}

/* Returns 0 or an errno. */
static int ask_name_service(struct user *user)
{
    struct passwd entry, *found = NULL;
    char *buffer = malloc(PASSWD_ENTRY_MAX);
    int reason = buffer ? getpwuid_r(user->uid, &entry, buffer, PASSWD_ENTRY_MAX, &found) : ENOMEM;
    if (found) {
        str_copy(user->name, sizeof user->name, entry.pw_name);
        user->gid = entry.pw_gid;
    }
    free(buffer);
    return real_error(reason);
}

bool user_look_up(struct user *user, struct error *error)
{
    int reason = user->is_looked_up || user_look_up_locally(user) ? 0 : ask_name_service(user);
    user->is_looked_up = true;
    return !reason || fail(error, "cannot find the name of user %u (%s); write users by number",
                           (unsigned)user->uid, errno_text(reason));
}

struct membership {
    const struct user *user;
    const char *group;
    bool group_exists, is_member;
};

static bool parse_group_line(char *line, void *context)
{
    struct membership *query = context;
    const char *name = strsep(&line, ":"), *password = strsep(&line, ":"), *gid = strsep(&line, ":");
    if (!password || !gid || *name == '#' ||
        strcmp(query->group, str_is_number(query->group) ? gid : name) != 0)
        return false;
    query->group_exists = true;
    query->is_member = strtoul(gid, NULL, 10) == query->user->gid;
    while (line && !query->is_member)
        query->is_member = strcmp(str_trim(strsep(&line, ",")), query->user->name) == 0;
    return query->is_member;
}

/* These two return 0 or an errno. The entry lists the members, so it can be large. */
static int find_gid(struct membership *query, uint64_t *gid)
{
    int reason = ERANGE;
    for (size_t size = PASSWD_ENTRY_MAX; reason == ERANGE && size <= GROUP_ENTRY_MAX; size *= 4) {
        struct group entry, *found = NULL;
        char *buffer = malloc(size);
        reason = buffer ? getgrnam_r(query->group, &entry, buffer, size, &found) : ENOMEM;
        query->group_exists = found;
        *gid = found ? entry.gr_gid : 0;
        free(buffer);
    }
    return real_error(reason);
}

static int ask_for_membership(struct membership *query)
{
    uint64_t gid = strtoull(query->group, NULL, 10);
    query->group_exists = str_is_number(query->group);
    int reason = query->group_exists ? 0 : find_gid(query, &gid), count = GROUPS_MAX;
    if (!query->group_exists)
        return reason;
    gid_t *groups = malloc(GROUPS_MAX * sizeof *groups);
    if (!groups || getgrouplist(query->user->name, query->user->gid, groups, &count) < 0)
        reason = ENOMEM;
    for (int i = 0; !reason && i < count; i++)
        query->is_member |= groups[i] == gid;
    free(groups);
    return reason;
}

bool user_is_in_group(struct user *user, const char *group, bool *is_member, struct error *error)
{
    struct membership query = {.user = user, .group = group};
    *is_member = false;
    if (!user_look_up(user, error))
        return false;
    if (!*user->name)
        return true;
    file_find_line("/etc/group", parse_group_line, &query);
    int reason = query.is_member || (query.group_exists && user->is_local) ? 0 : ask_for_membership(&query);
    *is_member = query.is_member;
    return !reason || fail(error, "cannot find out whether %s is in the group %.100s: %s", user->name, group,
                           errno_text(reason));
}
