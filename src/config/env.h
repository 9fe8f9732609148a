/* Environment variables. This is the only caller of getenv, and a setuid program sees none of them.
 *
 * Call these functions only from the program's own threads: getenv in a thread of ours would race with the
 * program's setenv. */
#pragma once
#include "config/settings.h"

/* See quota/origin.h. Release 0.1 would warn of a name with the settings' prefix. */
#define ORIGIN_VARIABLE "_GPUQUOTA_ORIGIN"

/* Saves the settings that the process started with, since a program may clear its environment before it
 * opens a GPU. Variables that it adds later are read too. */
void environment_remember(bool (*is_also_wanted)(const char *entry));

/* Saves one more NAME=value. */
void environment_remember_entry(const char *entry);

/* The saved entries, as NAME=value, up to a NULL. */
char *const *environment_remembered(void);

/* A saved entry, or else getenv. */
const char *environment_get(const char *name);

/* Variables from a file: NAME=value entries, each ending in a zero. */
struct variables {
    char *text;
    size_t size;
};

/* False, with errno, if the file cannot be read; the variables are then empty. */
bool variables_read(struct variables *variables, const char *path, char separator);
void variables_free(struct variables *variables);

/* Where settings are looked up. A zeroed one is this process's environment. */
struct environment {
    struct variables overrides; /* HAMi's /overrideEnv, which wins */
    struct variables other;     /* another process's variables, in place of this one's */
};

const char *environment_find(const struct environment *environment, const char *name);

/* Reads on after a bad value, so that GPUQUOTA_ON_ERROR is known; the error is the first. */
bool settings_from_environment(const struct environment *environment, struct settings *settings,
                               struct error *error);

/* Once per process. */
void environment_warn_of_unknown(void);

/* From torchrun's, Slurm's or MPI's variables; -1 if there is none. */
int32_t environment_rank(void);
int32_t environment_local_rank(void);
