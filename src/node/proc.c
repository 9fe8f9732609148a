#include "node/proc.h"

#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "util/file.h"
#include "util/proc.h"

void process_command_sanitized(int32_t pid, char *text, size_t size)
{
    process_command(pid, text, size);
    str_sanitize(text);
}

/* Compares the inode and the file name, since the directory differs in a container, and the device differs on
 * a layered file system. */
bool process_maps_ledger(int32_t pid, uint64_t inode, const char *path)
{
    char maps_path[64], number[32], *line = NULL;
    str_format(maps_path, sizeof maps_path, "/proc/%d/maps", pid);
    str_format(number, sizeof number, " %" PRIu64 " ", inode);
    FILE *maps = fopen(maps_path, "re");
    if (!maps)
        return false;
    bool found = false;
    for (size_t size = 0; !found && getline(&line, &size, maps) > 0;) {
        const char *match = strstr(line, number), *file = strchr(line, '/');
        found = match && file && match < file && strstr(file, strrchr(path, '/'));
    }
    free(line);
    fclose(maps);
    return found;
}

struct mapping_search {
    uint64_t identity;
    char *path;
    size_t size;
};

static bool is_wanted_mapping(char *line, void *context)
{
    const struct mapping_search *search = context;
    const char *file = strchr(line, '/');
    return file && path_identity(file) == search->identity && str_copy(search->path, search->size, file);
}

bool process_find_mapping(int32_t pid, uint64_t identity, char *path, size_t size)
{
    char maps_path[64];
    str_format(maps_path, sizeof maps_path, "/proc/%d/maps", pid);
    return identity &&
           file_find_line(maps_path, is_wanted_mapping, &(struct mapping_search){identity, path, size});
}

bool parse_user(const char *text, uint32_t *uid, struct error *error)
{
    const struct passwd *entry = getpwnam(text);
    if (!entry && (!str_is_number(text) || strtoull(text, NULL, 10) >= UNKNOWN_USER))
        return fail(error, "there is no user \"%.100s\"", text);
    *uid = entry ? entry->pw_uid : (uint32_t)strtoull(text, NULL, 10);
    return true;
}

/* Cached, since a lookup may go over the network. */
struct short_text user_text(uint32_t uid)
{
    static struct {
        uint32_t uid;
        struct short_text name;
    } known[256];
    if (uid == UNKNOWN_USER)
        return (struct short_text){"?"};
    struct short_text *name = &known[uid % COUNT_OF(known)].name;
    if (known[uid % COUNT_OF(known)].uid == uid && *name->text)
        return *name;
    known[uid % COUNT_OF(known)].uid = uid;
    const struct passwd *entry = getpwuid(uid);
    if (entry)
        str_copy(name->text, sizeof name->text, entry->pw_name);
    else
        str_format(name->text, sizeof name->text, "%" PRIu32, uid);
    str_sanitize(name->text);
    return *name;
}
