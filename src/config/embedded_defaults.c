#include "config/embedded_defaults.h"

#include <link.h>
#include <string.h>

#include "config/file.h"
#include "util/math.h"

#define NOTE_NAME "gpuquota-baked."

/* With a stated alignment, or the compiler would choose one that notes may not have. */
const struct baked_note baked_note __attribute__((section(".note.gpuquota"), aligned(4), used)) = {
    .mark = {sizeof NOTE_NAME, BAKED_ROOM, 1, NOTE_NAME}};

bool settings_from_baked_text(const char *origin, const char *text, struct settings *settings,
                              struct error *error)
{
    char copy[BAKED_ROOM];
    str_copy(copy, sizeof copy, text);
    if (!settings_from_conf_text(origin, copy, strlen(copy), settings, error))
        return false;
    if (limits_have_any(&settings->limits) || limits_have_any(&settings->user) || *settings->dir ||
        *settings->ledger)
        return fail(error,
                    "%s: a limit or a path cannot be baked; they come from the scheduler, the variables"
                    " or " CONF_PATH,
                    origin);
    return true;
}

static const struct baked_note *find_note(const char *notes, size_t size, size_t alignment)
{
    for (size_t at = 0; at + sizeof baked_note <= size;) {
        const struct baked_note *note = (const void *)(notes + at);
        if (memcmp(&note->mark, &baked_note.mark, sizeof note->mark) == 0)
            return note;
        at += round_up(sizeof(ElfW(Nhdr)) + note->mark.name_size, alignment) +
              round_up(note->mark.text_size, alignment);
    }
    return NULL;
}

static int take_first_text(struct dl_phdr_info *object, size_t size, void *text)
{
    (void)size;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum;
         segment++) {
        if (segment->p_type != PT_NOTE || !segment->p_vaddr) /* one without an address is not in memory */
            continue;
        const struct baked_note *note = find_note((const char *)(object->dlpi_addr + segment->p_vaddr),
                                                  segment->p_memsz, segment->p_align == 8 ? 8 : 4);
        if (note && *note->text) {
            str_copy(text, BAKED_ROOM, note->text);
            return 1;
        }
    }
    return 0;
}

bool settings_from_loaded_library(struct settings *settings, struct error *error)
{
    char text[BAKED_ROOM] = "";
    dl_iterate_phdr(take_first_text, text);
    return settings_from_baked_text("the defaults baked into the library", text, settings, error);
}
