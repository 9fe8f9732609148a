#include "config/embedded_defaults.h"

#include <link.h>
#include <string.h>

#include "config/file.h"
#include "util/math.h"

#define NOTE_NAME "gpuquota-baked."

/* The alignment is explicit, because the compiler's own is larger than an ELF note allows. */
const struct defaults_note defaults_note __attribute__((section(".note.gpuquota"), aligned(4), used)) = {
    .header = {sizeof NOTE_NAME, DEFAULTS_TEXT_MAX, 1, NOTE_NAME}};

bool settings_from_defaults_text(const char *origin, const char *text, struct settings *settings,
                                 struct error *error)
{
    char copy[DEFAULTS_TEXT_MAX];
    str_copy(copy, sizeof copy, text);
    if (!settings_from_text(origin, copy, strlen(copy), settings, error))
        return false;
    if (limits_have_any(&settings->limits) || settings->has_sections || settings->has_none ||
        settings->max_priority || *settings->dir || *settings->ledger)
        return fail(error,
                    "%s: a limit or a path cannot be baked; they come from the scheduler, the variables"
                    " or " CONFIG_PATH,
                    origin);
    return true;
}

static const struct defaults_note *find_note(const char *notes, size_t size, size_t alignment)
{
    for (size_t at = 0; at + sizeof defaults_note <= size;) {
        const struct defaults_note *note = (const void *)(notes + at);
        if (memcmp(&note->header, &defaults_note.header, sizeof note->header) == 0)
            return note;
        at += round_up(sizeof(ElfW(Nhdr)) + note->header.name_size, alignment) +
              round_up(note->header.text_size, alignment);
    }
    return NULL;
}

static const struct defaults_note *note_of(const struct dl_phdr_info *object)
{
    const struct defaults_note *note = NULL;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr;
         !note && segment < object->dlpi_phdr + object->dlpi_phnum; segment++)
        if (segment->p_type == PT_NOTE && segment->p_vaddr) /* else it is not loaded */
            note = find_note((const char *)(object->dlpi_addr + segment->p_vaddr), segment->p_memsz,
                             segment->p_align == 8 ? 8 : 4);
    return note;
}

static int copy_first_text(struct dl_phdr_info *object, size_t size, void *text)
{
    (void)size;
    const struct defaults_note *note = note_of(object);
    if (!note || !*note->text)
        return 0;
    str_copy(text, DEFAULTS_TEXT_MAX, note->text);
    return 1;
}

static int has_name_and_note(struct dl_phdr_info *object, size_t size, void *name)
{
    (void)size;
    return strcmp(object->dlpi_name, name) == 0 && note_of(object);
}

bool loaded_object_is_ours(const char *name)
{
    return dl_iterate_phdr(has_name_and_note, (void *)name);
}

bool settings_from_loaded_library(struct settings *settings, struct error *error)
{
    char text[DEFAULTS_TEXT_MAX] = "";
    dl_iterate_phdr(copy_first_text, text);
    return settings_from_defaults_text("the defaults baked into the library", text, settings, error);
}
