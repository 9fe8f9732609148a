/* Shortens a command to the part that tells it from the others on the screen. */
#pragma once
#include "cli/top/canvas.h"
#include "cli/top/rows.h"

/* A hash of the name of the script, module or program that the command runs. */
uint64_t command_program(const char *command);

/* Writes the row's command in the rest of the line. */
void command_put(struct canvas *canvas, const char *style, const struct rows *rows, const struct row *row);
