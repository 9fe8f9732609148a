/* What the kernel says of another process, as opposed to what a ledger claims. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "util/error.h"
#include "util/proc.h"
#include "util/str.h"

/* ""  if unknown. */
void process_command_sanitized(int32_t pid, char *text, size_t size);

/* Whether it maps the ledger, as every process of a quota does. False if the caller may not look. */
bool process_maps_ledger(int32_t pid, uint64_t inode, const char *path);

/* The path of a file with this file_identity that the process maps. */
bool process_find_mapping(int32_t pid, uint64_t identity, char *path, size_t size);

/* A name, or else a UID. */
bool parse_user(const char *text, uint32_t *uid, struct error *error);

/* The user's name, sanitized, or else the UID. */
struct short_text user_text(uint32_t uid);
