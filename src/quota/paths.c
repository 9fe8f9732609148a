#include "quota/paths.h"

#include <errno.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hami/read.h"
#include "util/user.h"

const char *quota_root(void)
{
    struct stat status;
    return stat("/dev/shm", &status) == 0 && S_ISDIR(status.st_mode) ? "/dev/shm" : "/tmp";
}

void user_ledger_path(uid_t user, char path[LEDGER_PATH])
{
    str_format(path, LEDGER_PATH, "%s/" USER_LEDGER_PREFIX "%u" LEDGER_SUFFIX, quota_root(), (unsigned)user);
}

void machine_ledger_path(char path[LEDGER_PATH])
{
    str_format(path, LEDGER_PATH, "%s/" MACHINE_LEDGER, quota_root());
}

bool is_user_ledger_path(const char *path)
{
    const char *root = quota_root();
    return str_starts_with(path, root) && str_starts_with(path + strlen(root), "/" USER_LEDGER_PREFIX);
}

bool user_of_ledger_path(const char *path, uid_t *user)
{
    char expected[LEDGER_PATH];
    if (!is_user_ledger_path(path))
        return false;
    *user = (uid_t)strtoul(strrchr(path, '-') + 1, NULL, 10);
    user_ledger_path(*user, expected);
    return strcmp(path, expected) == 0;
}

void quota_directory(const struct settings *settings, char directory[LEDGER_PATH])
{
    if (*settings->dir)
        str_copy(directory, LEDGER_PATH, settings->dir);
    else
        str_format(directory, LEDGER_PATH, "%s/" USER_DIRECTORY_PREFIX "%u", quota_root(),
                   (unsigned)geteuid());
}

bool quota_make_directory(const struct settings *settings, struct error *error)
{
    char directory[LEDGER_PATH];
    quota_directory(settings, directory);
    /* Searchable by all: a child that changes user must still reach the library and the ledger. */
    if (mkdir(directory, 0711) == 0)
        chmod(directory, 0711);
    else if (errno != EEXIST)
        return fail(error, "cannot create the quota directory %s: %s; set GPUQUOTA_DIR to a writable one",
                    directory, errno_text(errno));
    struct stat status;
    if (!*settings->dir && (lstat(directory, &status) != 0 || !S_ISDIR(status.st_mode) ||
                            status.st_uid != geteuid() || status.st_mode & (S_IWGRP | S_IWOTH)))
        return fail(error, "%s is not a directory of this user's alone; remove it or set GPUQUOTA_DIR",
                    directory);
    return true;
}

static bool is_plain(char c)
{
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || strchr("._-", c);
}

bool quota_path(const struct settings *settings, const char *name, char path[LEDGER_PATH],
                struct error *error)
{
    size_t length = strlen(name);
    if (length == 0 || length > QUOTA_NAME_MAX)
        return fail(error, "a quota's name must have 1 to %d bytes; this one has %zu", QUOTA_NAME_MAX,
                    length);
    char directory[LEDGER_PATH], file[3 * QUOTA_NAME_MAX + 1], *end = file;
    for (; *name; name++) {
        if (is_plain(*name))
            str_format(end, 4, "%c", *name);
        else
            str_format(end, 4, "%%%02X", (unsigned char)*name);
        end += strlen(end);
    }
    quota_directory(settings, directory);
    return str_format(path, LEDGER_PATH - strlen(LINK_SUFFIX), "%s/%s" LEDGER_SUFFIX, directory, file) ||
           fail(error, "the quota directory's path is too long; set GPUQUOTA_DIR to a shorter one");
}

struct quota_name quota_name(const char *path)
{
    const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path;
    bool has_ending = str_ends_with(file, LEDGER_SUFFIX) || str_ends_with(file, HAMI_CACHE_SUFFIX);
    const char *end = has_ending ? strrchr(file, '.') : file + strlen(file);
    struct quota_name name = {{0}};
    for (size_t length = 0; file < end && length < QUOTA_NAME_MAX; length++) {
        bool is_escape = *file == '%' && end - file >= 3 && strspn(file + 1, "0123456789ABCDEF") >= 2;
        long byte = is_escape ? strtol((char[]){file[1], file[2], '\0'}, NULL, 16) : *file;
        name.text[length] = byte ? (char)byte : '?';
        file += is_escape ? 3 : 1;
    }
    str_sanitize(name.text);
    return name;
}

static bool labels_use_name_service;

void quota_labels_use_name_service(void)
{
    labels_use_name_service = true;
}

struct quota_name quota_label(const char *path)
{
    struct user user = {0};
    struct quota_name label;
    struct error ignored;
    if (user_of_ledger_path(path, &user.uid))
        (void)(labels_use_name_service ? user_look_up(&user, &ignored) : user_look_up_locally(&user));
    if (!*user.name || !str_copy(label.text, sizeof label.text, user.name))
        return quota_name(path);
    str_sanitize(label.text);
    return label;
}

struct quota_name quota_label_of_name(uid_t owner, const char *name)
{
    char path[LEDGER_PATH];
    struct quota_name label;
    user_ledger_path(owner, path);
    if (strcmp(name, quota_name(path).text) == 0)
        return quota_label(path);
    str_copy(label.text, sizeof label.text, name);
    return label;
}

static int copy_first_link(struct dl_phdr_info *object, size_t size, void *path)
{
    (void)size;
    const char *name = object->dlpi_name;
    return name && str_ends_with(name, LEDGER_SUFFIX LINK_SUFFIX) &&
           str_format(path, LEDGER_PATH, "%.*s", (int)(strlen(name) - strlen(LINK_SUFFIX)), name);
}

/* Any copy of the library counts, not only this one; the first in the list is the innermost quota's. */
bool quota_of_loaded_library(char path[LEDGER_PATH])
{
    return dl_iterate_phdr(copy_first_link, path) != 0;
}
