/* The config file: NAME=value lines, as people save them. Under [users] they give each user a quota, and
 * under [user NAME, ...] the exceptions. */
#pragma once
#include "config/settings.h"

#define CONFIG_PATH "/etc/gpuquota.conf"

/* A missing file gives empty settings. Reads on after a bad line; the error names the first. */
bool settings_from_file(const char *path, struct settings *settings, struct error *error);

/* The same for text in memory, which it modifies. */
bool settings_from_text(const char *path, char *text, size_t length, struct settings *settings,
                             struct error *error);
