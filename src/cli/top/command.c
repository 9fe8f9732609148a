/* A command is split into pieces, at spaces and at the separators within words. Pieces are then kept for as
 * long as they fit: first those that its peers lack, then the program's name, and then the rest in order. */
#include "cli/top/command.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "util/hash.h"
#include "util/str.h"

enum {
    PIECE_BYTES = 12, /* a longer one is split, so that each fits a narrow column */
    PEERS_MAX = 64,   /* a bit for each */
};

struct piece {
    const char *text;
    int length, width; /* with the separator at its end */
    int argument;      /* the first piece of its word, or of the option before that */
    uint64_t hash;     /* of its text and of its place in its argument */
    uint64_t lacked_by;
    bool is_kept;
};

struct pieces {
    int count, program; /* the first piece of the program's name */
    int room;
    struct piece items[COMMAND_MAX];
};

static const char *word_end(const char *word)
{
    return word + strcspn(word, " ");
}

static const char *next_word(const char *word)
{
    return word_end(word) + strspn(word_end(word), " ");
}

static const char *base_name(const char *word)
{
    const char *slash = memrchr(word, '/', (size_t)(word_end(word) - word));
    return slash ? slash + 1 : word;
}

static bool is_option(const char *word)
{
    return word[0] == '-' && !isdigit((unsigned char)word[1]);
}

static const char *find_program(const char *command)
{
    const char *module = NULL, *second = next_word(command);
    for (const char *word = command; *word; word = next_word(word)) {
        const char *end = word_end(word);
        if (!is_option(word) && end - word > 3 && (!memcmp(end - 3, ".py", 3) || !memcmp(end - 3, ".sh", 3)))
            return base_name(word);
        if (!module && str_starts_with(word, "-m ") && *next_word(word))
            module = next_word(word);
    }
    if (!str_starts_with(base_name(command), "python"))
        return base_name(command);
    return module ? module : base_name(*second && !is_option(second) ? second : command);
}

uint64_t command_program(const char *command)
{
    const char *name = find_program(command);
    return hash_bytes(name, (size_t)(word_end(name) - name));
}

/* Splitting */

static bool is_separator(const char *at)
{
    if (*at == '.')
        return isalpha((unsigned char)at[1]);
    return *at == ' ' || (*at && strchr("/=_,", *at) && at[1] && at[1] != ' ');
}

static void split_word(struct pieces *pieces, const char *word, int argument, uint64_t key,
                       const char *program)
{
    for (const char *text = word, *end = next_word(word); text < end;) {
        int length = 0;
        while (text + length < end && !is_separator(text + length) &&
               (length < PIECE_BYTES || (text[length] & 0xC0) == 0x80))
            length++;
        uint64_t parts[] = {key, (uint64_t)(pieces->count - argument), hash_bytes(text, (size_t)length)};
        length += is_separator(text + length) && text + length < end;
        pieces->program = text == program ? pieces->count : pieces->program;
        pieces->items[pieces->count++] =
            (struct piece){text, length, .argument = argument, .hash = hash_bytes(parts, sizeof parts)};
        text += length;
    }
}

/* An argument is known by its option, by what precedes its "=", or else by its position. */
static void split(struct pieces *pieces, const char *command)
{
    const char *program = find_program(command);
    uint64_t key = 0, position = 0;
    bool expects_value = false;
    int argument = 0;
    pieces->count = pieces->program = 0;
    for (const char *word = command; *word; word = next_word(word)) {
        size_t name_length = strcspn(word, " =");
        bool has_value = word[name_length] == '=', is_program = program >= word && program < next_word(word);
        if (!expects_value || is_option(word) || is_program) {
            argument = pieces->count;
            key = is_option(word) || has_value ? hash_bytes(word, name_length)
                  : word > program             ? ++position
                                               : 0;
        }
        expects_value = is_option(word) && !has_value;
        split_word(pieces, word, argument, key, program);
    }
}

/* Comparing */

static int compare_hashes(const void *left, const void *right)
{
    uint64_t a = ((const struct piece *)left)->hash, b = ((const struct piece *)right)->hash;
    return (a > b) - (a < b);
}

static void compare_with_peer(struct pieces *own, const char *command, uint64_t bit)
{
    static struct pieces peer;
    split(&peer, command);
    qsort(peer.items, (size_t)peer.count, sizeof *peer.items, compare_hashes);
    for (struct piece *piece = own->items; piece < own->items + own->count; piece++)
        if (!bsearch(piece, peer.items, (size_t)peer.count, sizeof *peer.items, compare_hashes))
            piece->lacked_by |= bit;
}

/* Takes the nearest in the list, so that the result does not depend on the order or the filter. */
static void compare_with_peers(struct pieces *own, const char *command, struct command_list list, size_t at)
{
    int peers = 0;
    for (size_t step = 2; step < 2 * list.count && peers < PEERS_MAX; step++) {
        size_t index = step % 2 ? at - step / 2 : at + step / 2;
        const char *other = index < list.count ? list.peer(list.items, at, index) : NULL;
        if (other && strcmp(other, command) != 0)
            compare_with_peer(own, other, UINT64_C(1) << peers++);
    }
}

/* Choosing */

static char last_byte(const struct piece *piece)
{
    return piece->text[piece->length - 1];
}

/* An ellipsis stands for each run of dropped pieces, except one that only leads up to the program. */
static bool starts_gap(const struct pieces *pieces, int index)
{
    if (pieces->items[index].is_kept || (index > 0 && !pieces->items[index - 1].is_kept))
        return false;
    int next = index;
    while (next < pieces->count && !pieces->items[next].is_kept)
        next++;
    return index > 0 || next != pieces->program;
}

/* The ellipsis takes the place of a space. */
static bool loses_its_space(const struct pieces *pieces, int index)
{
    return last_byte(&pieces->items[index]) == ' ' && index + 1 < pieces->count &&
           !pieces->items[index + 1].is_kept;
}

/* Keeps all of the pieces from first up to end, or else none. */
static bool keep(struct pieces *pieces, int first, int end)
{
    bool was_kept[COMMAND_MAX];
    int width = 0;
    for (int i = first; i < end; i++) {
        was_kept[i] = pieces->items[i].is_kept;
        pieces->items[i].is_kept = true;
    }
    for (int i = 0; i < pieces->count; i++)
        width += pieces->items[i].is_kept ? pieces->items[i].width - loses_its_space(pieces, i)
                                          : starts_gap(pieces, i);
    for (int i = first; i < end && width > pieces->room; i++)
        pieces->items[i].is_kept = was_kept[i];
    return width <= pieces->room;
}

/* These find the run of pieces around one that lies between two of the separators. */
static int run_start(const struct pieces *pieces, int index, const char *separators)
{
    while (index > 0 && !strchr(separators, last_byte(&pieces->items[index - 1])))
        index--;
    return index;
}

static int run_end(const struct pieces *pieces, int index, const char *separators)
{
    while (index + 1 < pieces->count && !strchr(separators, last_byte(&pieces->items[index])))
        index++;
    return index + 1;
}

/* The piece that most of the peers lack, or -1. */
static int most_distinctive(const struct pieces *pieces, int first, int end, uint64_t peers)
{
    int best = -1, most = 0;
    for (int i = first; i < end; i++) {
        int count = __builtin_popcountll(pieces->items[i].lacked_by & peers);
        if (count > most) {
            best = i;
            most = count;
        }
    }
    return best;
}

/* Returns how many pieces it has chosen. Arguments come before the program's directory and the launcher's
 * options, and the interpreter does not count. */
static int keep_differences(struct pieces *pieces, int chosen[PEERS_MAX])
{
    int count = 0, second_word = run_end(pieces, 0, " ");
    for (uint64_t peers = UINT64_MAX;;) {
        int best = most_distinctive(pieces, pieces->program, pieces->count, peers);
        if (best < 0)
            best = most_distinctive(pieces, second_word > pieces->program ? 0 : second_word, pieces->program,
                                    peers);
        if (best < 0 || !keep(pieces, best, best + 1))
            return count;
        peers &= ~pieces->items[best].lacked_by;
        chosen[count++] = best;
    }
}

/* Keeps up to `most` pieces of the name of the option that a piece is in the value of, from the right. */
static void keep_option(struct pieces *pieces, int index, int most)
{
    int first = pieces->items[index].argument, end = run_end(pieces, first, " =");
    bool is_value = end <= index && pieces->items[end].is_kept;
    for (int i = end - 1; is_value && i >= first && most-- > 0 && keep(pieces, i, end);)
        i--;
}

/* Keeps as much of the word around a piece as fits. */
static void keep_context(struct pieces *pieces, int index)
{
    for (int end = index + 2; end <= run_end(pieces, index, " ") && keep(pieces, index, end);)
        end++;
    for (int first = index - 1; first >= run_start(pieces, index, " ") && keep(pieces, first, index);)
        first--;
}

/* Keeps the arguments from this piece on, each whole or as the last component of its path. Returns where it
 * had to stop. */
static int keep_arguments(struct pieces *pieces, int next)
{
    for (int end = next; next < pieces->count; next = end) {
        while (++end < pieces->count && pieces->items[end].argument == next) {
        }
        int last = run_start(pieces, end - 1, " /");
        if (!keep(pieces, next, end) &&
            (last_byte(&pieces->items[last - 1]) != '/' || !keep(pieces, last, end)))
            break;
    }
    return next;
}

/* So that the jobs of a grid show every setting that varies, although fewer may tell one of them apart. */
static void keep_varying_arguments(struct pieces *pieces, int next)
{
    for (; next < pieces->count; next++)
        if (pieces->items[next].lacked_by)
            keep(pieces, pieces->items[next].argument, run_end(pieces, next, " "));
}

static void choose(struct pieces *pieces)
{
    int chosen[PEERS_MAX], count = keep_differences(pieces, chosen);
    for (int i = 0; i < count; i++) {
        keep(pieces, run_start(pieces, chosen[i], " /="), run_end(pieces, chosen[i], " /="));
        keep_option(pieces, chosen[i], 1);
    }
    int next = run_end(pieces, pieces->program, " ");
    bool has_program = keep(pieces, pieces->program, next);
    for (int i = 0; i < count; i++)
        keep_option(pieces, chosen[i], pieces->count);
    keep_varying_arguments(pieces, next);
    for (int i = 0; i < count; i++)
        keep_context(pieces, chosen[i]);
    next = has_program ? keep_arguments(pieces, next) : pieces->program;
    while (!(count > 0 && has_program) && next < pieces->count && keep(pieces, next, next + 1))
        next++;
}

void command_put(struct canvas *canvas, const char *style, const char *command, struct command_list list,
                 size_t index)
{
    static struct pieces pieces;
    if (canvas->room == 0 || text_width(command) <= canvas->room) {
        canvas_put(canvas, style, command);
        return;
    }
    split(&pieces, command);
    pieces.room = canvas->room;
    for (struct piece *piece = pieces.items; piece < pieces.items + pieces.count; piece++) {
        char text[PIECE_BYTES + 8];
        str_format(text, sizeof text, "%.*s", piece->length, piece->text);
        piece->width = text_width(text);
    }
    compare_with_peers(&pieces, command, list, index);
    choose(&pieces);
    for (int i = 0; i < pieces.count; i++)
        if (pieces.items[i].is_kept)
            canvas_put_up_to(canvas, style, pieces.items[i].text,
                             pieces.items[i].width - loses_its_space(&pieces, i));
        else if (starts_gap(&pieces, i))
            canvas_put(canvas, DIM, canvas_ellipsis(canvas));
}
