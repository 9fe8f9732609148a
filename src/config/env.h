/* Environment variables. This is the only caller of getenv, and a setuid program sees none of them.
 *
 * Call these functions only from the program's own threads: getenv in a thread of ours would race with the
 * program's setenv. */
#pragma once
#include "config/settings.h"

/* Saves the settings that the process started with, since a program may clear its environment before it
 * opens a GPU. Variables that it adds later are read too. */
void environment_remember(void);

/* The saved entries, as NAME=value, up to a NULL. */
char *const *environment_remembered(void);

/* HAMi's /overrideEnv: its NAME=value lines beat the environment from here on. */
void environment_read_overrides(void);

/* For a process of a pod that has lost the scheduler's variables: PID 1's fill the gaps from here on. */
void environment_inherit_from_init(void);

const char *environment_get(const char *name);

/* Reads on after a bad value, so that GPUQUOTA_ON_ERROR is known; the error is the first. */
bool settings_from_environment(struct settings *settings, struct error *error);

void environment_warn_of_unknown(void);

/* From torchrun's, Slurm's or MPI's variables; -1 if there is none. */
int32_t environment_rank(void);
int32_t environment_local_rank(void);
