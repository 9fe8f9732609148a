/* Shortens a command to the part that tells it from the others on the screen. */
#pragma once
#include <stdint.h>

#include "cli/top/canvas.h"

enum {
    COMMAND_MAX = 2048, /* with its terminator */
};

/* A hash of the name of the script, module or program that the command runs. */
uint64_t command_program(const char *command);

/* For the item at an index of a list: its command if it is comparable to the one that is being written, and
 * otherwise NULL. */
typedef const char *command_peer(const void *list, size_t own, size_t index);

struct command_list {
    const void *items;
    size_t count;
    command_peer *peer;
};

/* Writes the command of the list's item with this index in the rest of the line. */
void command_put(struct canvas *canvas, const char *style, const char *command, struct command_list list,
                 size_t index);
