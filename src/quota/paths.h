/* Where quotas live. The quota NAME is the file NAME.ledger in the quota directory, with special bytes as
 * %XX. Beside it, NAME.ledger.so is a link to the library: a process that loads the library under that name
 * belongs to that quota, whatever its variables say. */
#pragma once
#include "config/settings.h"

#define LEDGER_SUFFIX ".ledger"
#define LINK_SUFFIX ".so"
#define DEFAULT_QUOTA_NAME "default"
#define MACHINE_LEDGER "gpuquota-system" LEDGER_SUFFIX
#define CDI_LEDGER "container.ledger"       /* which the OCI hook mounts into one container */
#define USER_LEDGER_PREFIX "gpuquota-user-" /* then the user's number */
#define USER_DIRECTORY_PREFIX "gpuquota-"   /* then the user's number */

enum {
    QUOTA_NAME_MAX = 64
};

/* /dev/shm, or /tmp where there is none. */
const char *quota_root(void);

/* The ledgers of the config file's quotas. The file may name another for the machine. */
void user_ledger_path(uid_t user, char path[LEDGER_PATH]);
void machine_ledger_path(char path[LEDGER_PATH]);
bool is_user_ledger_path(const char *path);
bool user_of_ledger_path(const char *path, uid_t *user);

/* GPUQUOTA_DIR, or else the user's own directory. */
void quota_directory(const struct settings *settings, char directory[LEDGER_PATH]);
bool quota_make_directory(const struct settings *settings, struct error *error);

bool quota_path(const struct settings *settings, const char *name, char path[LEDGER_PATH],
                struct error *error);

/* The name of the quota in a ledger or cache file, sanitized for printing. */
struct quota_name {
    char text[QUOTA_NAME_MAX + 1];
};
struct quota_name quota_name(const char *path);

/* The same for people: a user's quota is called by the user's name. JSON and metrics keep quota_name. */
struct quota_name quota_label(const char *path);
struct quota_name quota_label_of_name(uid_t owner, const char *name); /* where the path is unknown */

/* The library asks no name service, since it writes messages under its lock. The command does. */
void quota_labels_use_name_service(void);

/* The ledger that the library's name points to, if it was loaded through such a link. */
bool quota_of_loaded_library(char path[LEDGER_PATH]);
