/* Parsers for the values of settings. An error names the cause and the fix; the caller adds where the
 * text came from. */
#pragma once
#include "ledger/ledger.h"
#include "util/error.h"

/* Editors and web pages leave byte-order marks, no-break spaces and curly quotes behind. */
void replace_typography(char *text);

/* "4G", "4 GiB", "1.5g", "4096Mi": powers of 1024, up to 16 TiB. */
bool parse_size(const char *text, uint64_t *bytes, struct error *error);

/* Adds "SIZE", "PERCENT%", "GPU=SIZE", or a comma-separated list with at least one "GPU=". */
bool parse_memory(const char *text, struct limits *limits, struct error *error);

/* The same, or "none" for LIMIT_NONE. */
bool parse_memory_or_none(const char *text, struct limits *limits, struct error *error);

/* For limits that are used without NVML, which alone can tell what instance a MIG UUID names. */
bool check_no_mig_uuid(const struct limits *limits, struct error *error);

/* A size without a GPU, or "none" for LIMIT_NONE. */
bool parse_total(const char *text, uint64_t *total, struct error *error);

/* "0,2-3", "GPU-2ef8 GPU-77c1/1", "none" for no GPU, or "all", which gives ALLOWED_GPUS_ALL. */
#define ALLOWED_GPUS_ALL 2 /* as is_given; never stored */
bool parse_allowed_gpus(const char *text, struct allowed_gpus *allowed, struct error *error);

/* "25" or "25%", from 1 to 100. */
bool parse_share(const char *text, uint32_t *share, struct error *error);

/* "90", "90s", "0.5s", "10m", "10min", "1h30m", "7d": seconds by default, up to 10 years. */
bool parse_duration(const char *text, int64_t *nanoseconds, struct error *error);

/* The path must be absolute. */
bool parse_path(const char *text, char path[LEDGER_PATH], struct error *error);

/* These format values in a form that the parsers accept. */
struct short_text limit_value_text(uint64_t amount);
struct short_text selector_text(const struct gpu_selector *selector);
struct short_text share_text(uint32_t share);
struct short_text exact_duration_text(uint64_t nanoseconds); /* "1h30m", "0.5s"; "none" for 0 or LIMIT_NONE */

/* "all" if none are given. UUIDs are shortened. */
struct gpu_list_text {
    char text[GPU_LIMITS_MAX * 16];
};
struct gpu_list_text allowed_gpus_text(const struct allowed_gpus *allowed);
