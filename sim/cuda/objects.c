/* Driver handles, and the objects behind CUDA's own. */
#include "cuda.h"

#include <stdlib.h>
#include <string.h>

#define HANDLE_BASE 0x5C000000U

static uint32_t *spare_handles, spare_count, spare_capacity, handles_made;
static struct header *spare_objects[TYPE_END - TYPE_CONTEXT];
static struct header *outside_contexts; /* the contexts themselves too */

/* As in the real library, a freed handle is the next to be used. */
uint32_t take_handle(void)
{
    return spare_count ? spare_handles[--spare_count] : HANDLE_BASE + ++handles_made;
}

void return_handle(uint32_t handle)
{
    if (spare_count == spare_capacity) {
        uint32_t *grown = realloc(spare_handles, (2 * spare_capacity + 64) * sizeof *grown);
        if (!grown)
            return;
        spare_handles = grown;
        spare_capacity = 2 * spare_capacity + 64;
    }
    spare_handles[spare_count++] = handle;
}

void free_handle(uint32_t handle)
{
    rm_free(&session, handle);
    return_handle(handle);
}

static struct header **list_of(struct context *context)
{
    return context ? &context->objects : &outside_contexts;
}

void *new_object(enum type type, size_t size, struct context *context)
{
    struct header **spare = &spare_objects[type - TYPE_CONTEXT];
    struct header *object = *spare ? *spare : calloc(1, size);
    if (!object)
        return NULL;
    *spare = object->next;
    memset(object, 0, size);
    *object = (struct header){type, context, NULL, *list_of(context)};
    if (object->next)
        object->next->previous = object;
    *list_of(context) = object;
    return object;
}

void recycle_object(void *object)
{
    struct header *header = object, **spare = &spare_objects[header->type - TYPE_CONTEXT];
    if (header->next)
        header->next->previous = header->previous;
    *(header->previous ? &header->previous->next : list_of(header->context)) = header->next;
    *header = (struct header){.type = TYPE_NONE, .next = *spare};
    *spare = header;
}

bool is_a(enum type type, const void *object)
{
    return object && ((const struct header *)object)->type == type;
}

static result visit_list(struct header *first, enum type type, result (*visit)(void *object))
{
    for (struct header *object = first; object; object = object->next)
        if (object->type == type)
            TRY(visit(object));
    return SUCCESS;
}

result visit_objects(enum type type, result (*visit)(void *object))
{
    for (struct header *object = outside_contexts; object; object = object->next)
        if (object->type == TYPE_CONTEXT)
            TRY(visit_list(((struct context *)object)->objects, type, visit));
    return visit_list(outside_contexts, type, visit);
}

uint64_t own_thread(void)
{
    static uint64_t threads_seen;
    static _Thread_local uint64_t own;
    if (!own)
        own = ++threads_seen;
    return own;
}
