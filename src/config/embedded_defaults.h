/* Defaults that `gpuquota bake` embeds in the library file, for a pod that is given only that file. They are
 * config text in an ELF note, so that the CLI and any other copy of the library in the process can read them.
 */
#pragma once
#include "config/settings.h"

enum {
    DEFAULTS_TEXT_MAX = 1024
};

struct defaults_note {
    struct {
        uint32_t name_size, text_size, type;
        char name[16];
    } header;
    char text[DEFAULTS_TEXT_MAX]; /* ends at the first zero */
};

/* The library's .comment section has this and then the version. */
#define VERSION_MARK "gpuquota library version "

/* This program's own note. Searching a file for its header finds that file's note. */
extern const struct defaults_note defaults_note;

/* Takes up to DEFAULTS_TEXT_MAX - 1 bytes. Refuses the settings that cannot be embedded: limits and paths. */
bool settings_from_defaults_text(const char *origin, const char *text, struct settings *settings,
                                 struct error *error);

/* From the first loaded copy of the library that has any; else empty. */
bool settings_from_loaded_library(struct settings *settings, struct error *error);

/* Whether the object that the dynamic linker has under this name is a copy of the library. */
bool loaded_object_is_ours(const char *name);
