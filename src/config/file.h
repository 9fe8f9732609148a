/* The config file: NAME=value lines, as people save them. Under [users] they give each user a quota, and
 * under [user NAME, ...] the exceptions. */
#pragma once
#include <sys/types.h>

#include "config/settings.h"

#define CONFIG_PATH "/etc/gpuquota.conf"
#define NO_USER ((uid_t)-1)

/* The settings for this process's effective user; other users' sections are skipped. A missing file gives
 * empty settings. Reads on after a bad line; the error names the first. */
bool settings_from_file(const char *path, struct settings *settings, struct error *error);

/* The same for text in memory, which it modifies. */
bool settings_from_text(const char *path, char *text, size_t length, struct settings *settings,
                        struct error *error);

/* For the CLI: checks the file for every user, and reports each bad line, unknown user and clash between
 * sections. Returns their number. */
unsigned config_file_check(const char *path, void (*report)(const char *problem, void *context),
                           void *context);

/* Visits the limits of each user that a heading names, and as NO_USER those of all the others. */
void config_file_visit_users(const char *path, void (*visit)(uid_t user, const struct limits *limits));
