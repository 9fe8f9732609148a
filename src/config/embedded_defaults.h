/* Defaults baked into the library file, for a pod that is given nothing but that file. They are config text
 * in an ELF note, so that the CLI and any other copy of the library in the process see them too. */
#pragma once
#include "config/settings.h"

enum {
    BAKED_ROOM = 1024
};

struct baked_note {
    struct {
        uint32_t name_size, text_size, type;
        char name[16];
    } mark;
    char text[BAKED_ROOM]; /* ends at the first zero */
};

/* This program's own. Its mark finds the note in a file. */
extern const struct baked_note baked_note;

/* Takes up to BAKED_ROOM - 1 bytes. Refuses the settings that cannot be baked. */
bool settings_from_baked_text(const char *origin, const char *text, struct settings *settings,
                              struct error *error);

/* From the first loaded copy of the library that has any; else empty. */
bool settings_from_loaded_library(struct settings *settings, struct error *error);
