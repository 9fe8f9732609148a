/* Four values are wanted from JSON that the runtime wrote, and the CLI links to libc alone. So this steps
 * over values without checking them. */
#include "cli/oci/state.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "util/str.h"

#define SPACE " \t\r\n"
#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_+-."

enum {
    LARGEST_JSON = 16 << 20
};

static const char *after_string(const char *at)
{
    for (at++; *at && *at != '"'; at++)
        at += at[0] == '\\' && at[1];
    return at + (*at == '"');
}

/* Stops at the comma or bracket that follows the value. */
static const char *after_value(const char *at)
{
    for (int depth = 0; *at && (depth || !strchr(",]}", *at));) {
        depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
        at = *at == '"' ? after_string(at) : at + 1;
    }
    return at;
}

/* The start of a member's value, or "". */
static const char *slot_index(const char *object, const char *name)
{
    const char *at = object + strspn(object, SPACE);
    for (char before = '{'; *at == before; before = ',') {
        const char *key = at + 1 + strspn(at + 1, SPACE);
        if (*key != '"')
            break;
        const char *end = after_string(key), *colon = end + strspn(end, SPACE);
        if (*colon != ':')
            break;
        if ((size_t)(end - key) == strlen(name) + 2 && str_starts_with(key + 1, name))
            return colon + 1 + strspn(colon + 1, SPACE);
        at = after_value(colon + 1);
    }
    return "";
}

/* Takes the escapes that runtimes write in paths: \" \\ \/ and, for & < >, \u00XX. */
static bool copy_string(const char *at, char *to, size_t size)
{
    size_t length = 0;
    if (*at++ != '"')
        return false;
    for (; *at && *at != '"' && length + 1 < size; at++) {
        char next = *at;
        if (str_starts_with(at, "\\u00") && strspn(at + 4, "0123456789abcdefABCDEF") >= 2 && at[4] < '8') {
            next = (char)strtol((char[]){at[4], at[5], '\0'}, NULL, 16);
            at += 5;
        } else if (next == '\\') {
            next = at[1] && strchr("\"\\/", at[1]) ? *++at : '\0';
        }
        if (!next)
            return false;
        to[length++] = next;
    }
    to[length] = '\0';
    return *at == '"' && length > 0;
}

/* The caller frees it. */
static char *read_json(FILE *file, const char *what, struct error *error)
{
    char *text = file ? malloc(LARGEST_JSON + 1) : NULL;
    size_t length = text ? fread(text, 1, LARGEST_JSON + 1, file) : 0;
    if (!text || ferror(file)) {
        fail(error, "cannot read %s: %s", what, strerror(errno));
    } else if (length > LARGEST_JSON) {
        fail(error, "%s is larger than %s", what, size_text(LARGEST_JSON).text);
    } else {
        text[length] = '\0';
        return text;
    }
    free(text);
    return NULL;
}

bool oci_read_state(struct oci_container *container, struct error *error)
{
    char *state = read_json(stdin, "the container's state", error);
    if (!state)
        return false;
    long pid = strtol(slot_index(state, "pid"), NULL, 10);
    container->pid = pid > 0 && pid <= INT_MAX ? (int)pid : 0;
    bool is_state = copy_string(slot_index(state, "id"), container->id, sizeof container->id) &&
                    copy_string(slot_index(state, "bundle"), container->bundle, sizeof container->bundle);
    free(state);
    if (!is_state)
        return fail(error,
                    "stdin holds no container's id and bundle; this option is for the runtime to call");
    return (*container->id != '.' && !container->id[strspn(container->id, ID_CHARACTERS)]) ||
           fail(error, "the container's id \"%s\" cannot name a folder", container->id);
}

bool oci_find_root(struct oci_container *container, struct error *error)
{
    char path[PATH_MAX + 16], root[PATH_MAX];
    str_format(path, sizeof path, "%s/config.json", container->bundle);
    FILE *file = fopen(path, "re");
    char *config = read_json(file, path, error);
    if (file)
        fclose(file);
    if (!config)
        return false;
    bool found = copy_string(slot_index(slot_index(config, "root"), "path"), root, sizeof root) &&
                 str_format(container->root, sizeof container->root, "%s/%s",
                            *root == '/' ? "" : container->bundle, root);
    free(config);
    return found || fail(error, "%s names no usable root.path", path);
}
