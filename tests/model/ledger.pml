/* The ledger's counting protocol (src/ledger/txn.c, member.c and sweep.c) for one GPU.
 *
 * Two processes each take a seat, ask for one page, and give it back. The first can die after any step;
 * a successor then reuses its seat. A refused process sweeps and asks again. Every shared read or write is
 * a step of its own, so a stopped process is just one that is not scheduled, and no step ever waits.
 *
 * Each -DBREAK_* removes one safeguard; the tests require that the checker then finds a fault. */

#ifndef LIMIT
#define LIMIT 1
#endif
#define SEATS 2

typedef Record { byte total; byte cell; byte version; byte pages };

byte head_sequence, head_writer, head_buffer;
Record records[SEATS * 2];
byte cell_version[SEATS], cell_pages[SEATS];
byte generation[SEATS];
bool locked[SEATS];

/* Ghosts: what the protocol must agree with. */
byte owed[SEATS];   /* each seat's pages, changed at the instant of a commit */
byte really[SEATS]; /* what the driver holds for each seat */

#define NAMED records[head_writer * 2 + head_buffer]

/* Every step of a mortal process may be its last. */
#define STEP(body) \
    if :: d_step { body } :: mortal -> goto died fi

inline begin() {
    do
    :: STEP(sequence = head_sequence; from = head_writer * 2 + head_buffer);
       STEP(total = records[from].total; cell = records[from].cell);
       STEP(version = records[from].version; pages = records[from].pages);
#ifdef BREAK_VALIDATION
       break
#else
       if
       :: d_step { sequence == head_sequence -> assert(total == owed[0] + owed[1]) }; break
       :: else
       fi
#endif
    od;
#ifdef BREAK_VERSIONS
    STEP(cell_version[cell] = version; cell_pages[cell] = pages; cell = 0; version = 0; pages = 0)
#else
    STEP(seen = cell_version[cell]);
    STEP(if
         :: seen + 1 == version && cell_version[cell] == seen ->
            cell_version[cell] = version; cell_pages[cell] = pages
         :: else
         fi; cell = 0; version = 0; pages = 0; seen = 0)
#endif
}

inline commit(target, amount) {
#ifdef BREAK_BUFFERS
    from = seat * 2;
#else
    from = (from == seat * 2 -> seat * 2 + 1 : seat * 2);
#endif
    STEP(records[from].total = total - pages + amount; records[from].cell = target);
    STEP(records[from].version = version + 1; records[from].pages = amount);
    STEP(done = (sequence == head_sequence);
         if
         :: done -> head_sequence++; head_writer = seat; head_buffer = from % 2; owed[target] = amount
         :: else
         fi;
         assert(NAMED.total == owed[0] + owed[1]);
         assert(NAMED.total <= LIMIT);
         assert(really[0] <= owed[0] && really[1] <= owed[1]);
         sequence = 0; from = 0; total = 0; version = 0; pages = 0)
}

/* Empties a seat's cell, unless the seat has changed hands since it was seen dead. */
inline refund(victim) {
    done = false;
    do
    :: done -> break
    :: else ->
       begin();
       STEP(version = cell_version[victim]; pages = cell_pages[victim]);
#ifndef BREAK_GENERATIONS
       if :: generation[victim] != expected -> break :: else fi;
#endif
       commit(victim, 0)
    od;
    assert(owed[victim] == 0 || generation[victim] != expected)
}

proctype member(byte seat; bool mortal)
{
    byte sequence, from, total, cell, version, pages, seen, expected;
    bool done, swept, granted;

    atomic { !locked[seat] -> locked[seat] = true };
    STEP(generation[seat]++; expected = generation[seat]);
    if :: expected > 1 -> refund(seat) :: else fi;

    do
    :: granted -> break
    :: else ->
       begin();
       if
       :: total + 1 <= LIMIT ->
          STEP(version = cell_version[seat]; pages = cell_pages[seat]);
          commit(seat, pages + 1);
          granted = done
       :: total + 1 > LIMIT && !swept ->
          swept = true;
          STEP(expected = generation[1 - seat]);
          if :: !locked[1 - seat] -> refund(1 - seat) :: else fi
       :: else ->
          /* The total was true and none of it is ours, so of two requests that fit alone one wins. */
          assert(owed[seat] == 0);
          break
       fi
    od;

    if
    :: granted ->
       STEP(really[seat] = 1; assert(really[0] + really[1] <= LIMIT && owed[seat] == 1));
       STEP(really[seat] = 0; expected = generation[seat]);
       refund(seat)
    :: else
    fi;
died:
    atomic { really[seat] = 0; locked[seat] = false }
}

init
{
    atomic { run member(0, true); run member(1, false); run member(0, false) };
    _nr_pr == 1;
    assert(owed[1] == 0 && NAMED.total == owed[0])
}
