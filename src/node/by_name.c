/* Finds a quota by any of the names that `top` shows for it. */
#include <string.h>

#include "node/lookup.h"
#include "node/proc.h"

enum {
    ID_DIGITS_MIN = 12,
    CHOICES_SHOWN = 4,
};

/* POD, POD/CONTAINER or NAMESPACE/POD/CONTAINER; or the start of a container's ID. */
static bool names_container(const char *name, const struct container *container)
{
    char whole[sizeof *container];
    if (!*container->pod)
        return strcmp(name, container->name) == 0 ||
               (strlen(name) >= ID_DIGITS_MIN && str_starts_with(container->name, name));
    str_format(whole, sizeof whole, "%s/%s/%s", container->namespace, container->pod, container->name);
    return strcmp(name, container->pod) == 0 || strcmp(name, whole) == 0;
}

/* A restarted container may have left an old quota beside the current one. */
static bool names_quota(const char *name, const struct scan *scan, size_t index)
{
    const struct found_quota *quota = scan->quotas[index];
    if (!lookup_includes(quota->snapshot.owner))
        return false;
    return strcmp(name, quota->name.text) == 0 ||
           (quota->is_container_quota
                ? (strcmp(name, quota->label) == 0 || names_container(name, &quota->container)) &&
                      scan_container_quota(scan, index) == quota
                : strcmp(name, quota->label) == 0);
}

/* The quotas that have the name. An active one rules out those that have ended. */
struct matches {
    size_t count;
    bool are_active;
    char *path; /* of the first */
    struct error choices;
};

static void add_match(struct matches *matches, const char *path, uint32_t owner, bool is_active)
{
    if (is_active && !matches->are_active)
        *matches = (struct matches){.are_active = true, .path = matches->path};
    if (is_active != matches->are_active || (matches->count && strcmp(path, matches->path) == 0))
        return;
    if (matches->count++ == 0)
        str_copy(matches->path, LEDGER_PATH, path);
    if (matches->count <= CHOICES_SHOWN)
        fail(&matches->choices, "%s%s%s's %s", matches->choices.text, matches->count > 1 ? ", " : "",
             user_text(owner).text, path);
}

bool find_listed_name(const struct listing *listing, const char *name, char path[LEDGER_PATH], bool *is_known,
                      struct error *error)
{
    const struct scan *scan = &listing->scan;
    const struct record_list *records = &listing->records;
    struct matches matches = {.path = path};
    for (size_t i = 0; i < scan->count; i++) {
        const struct quota_snapshot *quota = &scan->quotas[i]->snapshot;
        /* A user's quota does not end, so another's job that is named after them never takes its place. */
        if (names_quota(name, scan, i))
            add_match(&matches, quota->path, quota->owner, quota->active || is_users_quota(quota));
    }
    for (const struct record *record = records->items; record < records->items + records->count; record++) {
        char found[LEDGER_PATH];
        if (!record_is_named(record, name) || scan_has_ledger(scan, record))
            continue;
        *is_known = true;
        if (find_ledger_of_record(record, found, error))
            add_match(&matches, found, record->owner, true);
    }
    *is_known |= matches.count > 0;
    if (matches.count > 1)
        return fail(error, "\"%s\" names %zu quotas: %s%s; add --user, or give a PID or the path", name,
                    matches.count, matches.choices.text, matches.count > CHOICES_SHOWN ? " and more" : "");
    return matches.count == 1;
}
