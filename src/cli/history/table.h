/* Past runs as a table that fits the terminal. */
#pragma once
#include <jansson.h>
#include <stdbool.h>

/* The array has at least one entry. False if memory runs out. */
bool history_print_table(const json_t *entries);
