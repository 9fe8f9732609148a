/* A file that a subcommand writes for the user. It is composed in memory, and replaces the old file only when
 * it is complete. A symbolic link is followed; a device, a pipe or /dev/stdout is written in place. */
#pragma once
#include <stdio.h>
#include <sys/stat.h>

#include "util/error.h"

enum {
    OUTPUTS_MAX = 8 /* of one subcommand */
};

struct output_file {
    const char *path;
    /* Whether the first bytes of a file show that gpuquota wrote it. Such a file may always be replaced. */
    bool (*is_ours)(const char *start);

    int direct_fd;      /* where to write in place, or -1 */
    struct stat before; /* of the old file; zeros if there was none */
    FILE *stream;
    char *bytes;
    size_t size;
};

/* Checks that the file can be written, and changes nothing. An existing file that gpuquota did not write is
 * accepted only if it is empty, or is named .json, .html or .htm and is neither a program, standard input,
 * nor named in `inputs`: a command line that ends with NULL, or NULL. */
bool output_prepare(struct output_file *output, char *const *inputs, struct error *error);

/* Whether two prepared outputs would overwrite each other. */
bool output_is_same(const struct output_file *one, const struct output_file *other);

bool path_is_html(const char *path);

/* Write to output->stream between these two. output_abandon leaves the old file as it was. */
bool output_begin(struct output_file *output, struct error *error);
bool output_commit(struct output_file *output, struct error *error);
void output_abandon(struct output_file *output);

/* Gives the path to a new file with these bytes, and with the mode and owner of the old one if there is one.
 * The path must not be a symbolic link. Sets errno on failure. */
bool replace_file(const char *path, const void *bytes, size_t size);
