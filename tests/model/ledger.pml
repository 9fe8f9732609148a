/* The ledger's counting protocol (src/ledger/txn.c, slot.c and reap.c) for one GPU.
 *
 * Two processes each take a slot, ask for one page, and give it back. The first can die after any step;
 * a successor then reuses its slot. A refused process reaps and asks again. Every shared read or write is
 * a step of its own, so a stopped process is just one that is not scheduled, and no step ever waits.
 *
 * Each -DBREAK_* removes one safeguard; the tests require that the checker then finds a fault. */

#ifndef LIMIT
#define LIMIT 1
#endif
#define SLOTS 2

typedef Record { byte total; byte cell; byte version; byte pages };

byte head_sequence, head_writer, head_buffer;
Record records[SLOTS * 2];
byte cell_version[SLOTS], cell_pages[SLOTS];
byte generation[SLOTS];
bool locked[SLOTS];

/* Ghost variables: what the protocol must agree with. */
byte owed[SLOTS];   /* each slot's pages, changed at the instant of a commit */
byte really[SLOTS]; /* what the driver holds for each slot */

#define NEWEST records[head_writer * 2 + head_buffer]

/* A process that may die can do so at any step. */
#define STEP(body) \
    if :: d_step { body } :: may_die -> goto died fi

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
    from = slot * 2;
#else
    from = (from == slot * 2 -> slot * 2 + 1 : slot * 2);
#endif
    STEP(records[from].total = total - pages + amount; records[from].cell = target);
    STEP(records[from].version = version + 1; records[from].pages = amount);
    STEP(done = (sequence == head_sequence);
         if
         :: done -> head_sequence++; head_writer = slot; head_buffer = from % 2; owed[target] = amount
         :: else
         fi;
         assert(NEWEST.total == owed[0] + owed[1]);
         assert(NEWEST.total <= LIMIT);
         assert(really[0] <= owed[0] && really[1] <= owed[1]);
         sequence = 0; from = 0; total = 0; version = 0; pages = 0)
}

/* Empties a slot's cell, unless the slot has changed hands since it was seen dead. */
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

proctype worker(byte slot; bool may_die)
{
    byte sequence, from, total, cell, version, pages, seen, expected;
    bool done, reaped, granted;

    atomic { !locked[slot] -> locked[slot] = true };
    STEP(generation[slot]++; expected = generation[slot]);
    if :: expected > 1 -> refund(slot) :: else fi;

    do
    :: granted -> break
    :: else ->
       begin();
       if
       :: total + 1 <= LIMIT ->
          STEP(version = cell_version[slot]; pages = cell_pages[slot]);
          commit(slot, pages + 1);
          granted = done
       :: total + 1 > LIMIT && !reaped ->
          reaped = true;
          STEP(expected = generation[1 - slot]);
          if :: !locked[1 - slot] -> refund(1 - slot) :: else fi
       :: else ->
          /* The total was true and none of it is ours, so of two requests that fit alone one wins. */
          assert(owed[slot] == 0);
          break
       fi
    od;

    if
    :: granted ->
       STEP(really[slot] = 1; assert(really[0] + really[1] <= LIMIT && owed[slot] == 1));
       STEP(really[slot] = 0; expected = generation[slot]);
       refund(slot)
    :: else
    fi;
died:
    atomic { really[slot] = 0; locked[slot] = false }
}

init
{
    atomic { run worker(0, true); run worker(1, false); run worker(0, false) };
    _nr_pr == 1;
    assert(owed[1] == 0 && NEWEST.total == owed[0])
}
