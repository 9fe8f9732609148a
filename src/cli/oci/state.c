#include "cli/oci/oci.h"

#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "util/str.h"

#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_+-."

enum {
    JSON_BYTES_MAX = 16 << 20
};

struct json_source {
    FILE *file;
    size_t total;
};

static size_t read_chunk(void *buffer, size_t size, void *context)
{
    struct json_source *source = context;
    size_t length = fread(buffer, 1, size, source->file);
    source->total += length;
    return source->total > JSON_BYTES_MAX ? 0 : length;
}

/* Integers are read as reals, since a config holds unsigned 64-bit ones, such as RLIM_INFINITY. */
static json_t *load_json(FILE *file, const char *what, struct error *error)
{
    struct json_source source = {file, 0};
    json_error_t syntax;
    json_t *root =
        file ? json_load_callback(read_chunk, &source, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, &syntax)
             : NULL;
    if (!file || ferror(file))
        fail(error, "cannot read %s: %s", what, strerror(errno));
    else if (source.total > JSON_BYTES_MAX)
        fail(error, "%s is larger than %s", what, size_text(JSON_BYTES_MAX).text);
    else if (!root)
        fail(error, "%s is not valid JSON: line %d: %s", what, syntax.line, syntax.text);
    else
        return root;
    json_decref(root);
    return NULL;
}

/* False unless the member is a string that is not empty, has no NUL in it and fits. */
static bool copy_string(const json_t *object, const char *key, char *to, size_t size)
{
    const json_t *member = json_object_get(object, key);
    size_t length = json_string_length(member);
    return length > 0 && str_copy(to, size, json_string_value(member)) && strlen(to) == length;
}

bool oci_read_state(struct oci_container *container, const char *id, struct error *error)
{
    json_t *state = load_json(stdin, "the container's state", error);
    if (!state)
        return fail(error, "%s; this option is for the runtime to call", error->text);
    double pid = json_number_value(json_object_get(state, "pid"));
    container->pid = pid > 0 && pid <= INT_MAX ? (int)pid : 0;
    bool is_state = copy_string(state, "id", container->id, sizeof container->id) &&
                    copy_string(state, "bundle", container->bundle, sizeof container->bundle);
    json_decref(state);
    if (!is_state)
        return fail(error,
                    "stdin holds no container's id and bundle; this option is for the runtime to call");
    bool fits = !id || str_copy(container->id, sizeof container->id, id);
    return (fits && *container->id != '.' && !container->id[strspn(container->id, ID_CHARACTERS)]) ||
           fail(error, "the container's id \"%s\" cannot name a folder", container->id);
}

bool oci_find_root(struct oci_container *container, struct error *error)
{
    char path[PATH_MAX + 16], root[PATH_MAX];
    str_format(path, sizeof path, "%s/config.json", container->bundle);
    FILE *file = fopen(path, "re");
    json_t *config = load_json(file, path, error);
    if (file)
        fclose(file);
    if (!config)
        return false;
    bool found = copy_string(json_object_get(config, "root"), "path", root, sizeof root) &&
                 str_format(container->root, sizeof container->root, "%s/%s",
                            *root == '/' ? "" : container->bundle, root);
    json_decref(config);
    return found || fail(error, "%s names no usable root.path", path);
}
