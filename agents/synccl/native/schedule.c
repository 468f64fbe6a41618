/* Following a schedule: its steps in turn, and its rules as slices arrive. */
#include "pump.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { SEQUENCE_BYTES = 8, LARGEST_ELEMENT_BYTES = 32 };
/* Fresh memory costs a page fault every 4 KiB, so some is kept. */
enum { KEPT_BLOCKS = 8 };

void fail(struct pump *pump, enum state why, int peer, int error)
{
    if (pump->outcome != PENDING)
        return;
    pump->outcome = why;
    pump->run->peer = peer;
    pump->run->error = error;
}

static struct block *take_block(struct pump *pump, size_t bytes)
{
    struct block *block = pump->free_blocks;
    if (block) {
        pump->free_blocks = block->next;
        pump->free_block_count--;
    }
    if (!block || block->room < bytes) {
        free(block);
        size_t room = bytes + LARGEST_ELEMENT_BYTES; /* a message's slices differ by one */
        if (!(block = malloc(sizeof *block + room)))
            return NULL;
        block->room = room;
    }
    block->users = 1;
    return block;
}

void release_block(struct pump *pump, struct block *block)
{
    if (!block || --block->users)
        return;
    if (pump->free_block_count == KEPT_BLOCKS) {
        free(block);
        return;
    }
    block->next = pump->free_blocks;
    pump->free_blocks = block;
    pump->free_block_count++;
}

static char *address(const struct run *run, struct span span, int64_t start, struct block *block)
{
    if (span.buffer == BORROWED)
        return block->data;
    return run->buffers[span.buffer] + (span.start + start) * run->type.size;
}

/* Apply an action to a part of its spans. `block` holds that part of a borrowed message. */
static void act(struct pump *pump, const struct action *action, int64_t start, int64_t length,
                struct block *block)
{
    const struct run *run = pump->run;
    char *a = address(run, action->a, start, block);
    char *b = address(run, action->b, start, block);
    char *out = address(run, action->out, start, block);
    if (action->verb == SEND) {
        struct header header = {
            run->first_step + pump->step, action->tag, action->length, start, length,
        };
        send_slice(pump, action->channel, header, a, action->a.buffer == BORROWED ? block : NULL);
    } else if (action->verb == COMBINE) {
        combine(run->type, run->op, a, b, out, length);
    } else if (action->verb == COPY) {
        if (out != a)
            memmove(out, a, length * run->type.size);
    } else if (run->op == AVERAGE) {
        divide(run->type, out, length, pump->ranks);
    }
}

/* As `slices` in wire.py. Senders to one rule must cut alike. */
static int64_t slice_count(const struct run *run, int64_t length)
{
    int64_t bytes = length * run->type.size;
    int64_t count = bytes / run->least_slice_bytes;
    int64_t fewest = (bytes + MAX_SLICE_BYTES - 1) / MAX_SLICE_BYTES;
    count = count < SLICES ? count : SLICES;
    count = count > fewest ? count : fewest;
    return count ? count : 1;
}

static void act_on_whole(struct pump *pump, const struct action *action)
{
    int64_t count = action->verb == SEND ? slice_count(pump->run, action->length) : 1;
    for (int64_t i = 0; i < count; i++) {
        int64_t start = action->length * i / count;
        act(pump, action, start, action->length * (i + 1) / count - start, NULL);
    }
}

static bool make_room(void *pointer, size_t *room, size_t count, size_t size)
{
    if (count <= *room)
        return true;
    void *old, *grown;
    memcpy(&old, pointer, sizeof old);
    if (!(grown = realloc(old, 2 * count * size)))
        return false;
    memcpy(pointer, &grown, sizeof grown);
    *room = 2 * count;
    return true;
}

void next_step(struct pump *pump)
{
    const struct schedule *schedule = pump->run->schedule;
    if (++pump->step == schedule->step_count) {
        pump->outcome = DONE;
        return;
    }
    const struct step *step = &schedule->steps[pump->step];
    if (!make_room(&pump->missing, &pump->missing_room, step->messages.count, sizeof(int64_t))) {
        fail(pump, SYSTEM_ERROR, -1, ENOMEM);
        return;
    }
    pump->open_messages = step->messages.count;
    for (int64_t i = 0; i < step->messages.count; i++) {
        int64_t length = schedule->messages[step->messages.first + i].length;
        pump->missing[i] = length ? length : 1;
    }
    for (int64_t i = 0; i < step->actions.count; i++)
        act_on_whole(pump, &schedule->actions[step->actions.first + i]);
    flush_outbound(pump);
    if (pump->open_messages)
        resume_early(pump);
}

static int by_peer_and_tag(const void *left, const void *right)
{
    const struct message *a = left, *b = right;
    if (a->peer != b->peer)
        return a->peer < b->peer ? -1 : 1;
    return (a->tag > b->tag) - (a->tag < b->tag);
}

static const struct message *first_message(const struct pump *pump)
{
    const struct schedule *schedule = pump->run->schedule;
    return schedule->messages + schedule->steps[pump->step].messages.first;
}

/* Decide where the slice whose header has been read goes. False if it is early, or wrong. */
bool place_slice(struct pump *pump, struct inbound *in)
{
    struct run *run = pump->run;
    const struct header *header = &in->header;
    if (memcmp(in->head, run->signature, SIGNATURE_BYTES)) {
        if (memcmp(in->head, run->signature, SEQUENCE_BYTES) <= 0) {
            memcpy(run->their_signature, in->head, SIGNATURE_BYTES);
            fail(pump, OTHER_CALL, in->peer, 0);
        }
        return false;
    }
    if (header->step > run->first_step + pump->step)
        return false;

    struct message key = {.peer = in->peer, .tag = header->tag};
    size_t count = run->schedule->steps[pump->step].messages.count;
    const struct message *first = first_message(pump);
    const struct message *message = bsearch(&key, first, count, sizeof key, by_peer_and_tag);
    if (message && pump->missing[message - first] <= 0)
        message = NULL;
    uint64_t due = message ? message->length : 0;
    size_t bytes = (size_t)header->length * run->type.size;
    if (!message || header->total != due || header->start > due ||
        header->length > due - header->start || bytes > MAX_SLICE_BYTES + LARGEST_ELEMENT_BYTES) {
        run->sent = header->total;
        run->due = due;
        fail(pump, OTHER_LENGTH, in->peer, 0);
        return false;
    }
    if (message->place.buffer == BORROWED && !(in->block = take_block(pump, bytes))) {
        fail(pump, SYSTEM_ERROR, -1, ENOMEM);
        return false;
    }
    in->message = message;
    in->buffer = address(run, message->place, header->start, in->block);
    in->wanted = bytes;
    in->filled = 0;
    return true;
}

/* Count a slice towards a rule, and tell whether all of the rule's messages have brought it. */
static bool joined(struct pump *pump, int64_t rule, int64_t start)
{
    int64_t needs = pump->run->schedule->rules[rule].needs;
    if (needs == 1)
        return true;
    for (struct join *join = pump->joins; join < pump->joins + pump->join_count; join++) {
        if (join->rule != rule || join->start != start)
            continue;
        if (++join->arrivals < needs)
            return false;
        *join = pump->joins[--pump->join_count];
        return true;
    }
    if (make_room(&pump->joins, &pump->join_room, pump->join_count + 1, sizeof(struct join)))
        pump->joins[pump->join_count++] = (struct join){rule, start, 1};
    else
        fail(pump, SYSTEM_ERROR, -1, ENOMEM);
    return false;
}

void slice_arrived(struct pump *pump, struct inbound *in)
{
    const struct schedule *schedule = pump->run->schedule;
    const struct message *message = in->message;
    int64_t *missing = &pump->missing[message - first_message(pump)];
    *missing -= message->length ? in->header.length : 1;
    if (*missing <= 0)
        pump->open_messages--;
    for (int64_t i = 0; i < message->rules.count; i++) {
        int64_t rule = message->rules.first + i;
        if (!joined(pump, rule, in->header.start))
            continue;
        struct range actions = schedule->rules[rule].actions;
        for (int64_t j = 0; j < actions.count; j++) {
            const struct action *action = &schedule->actions[actions.first + j];
            act(pump, action, in->header.start, in->header.length, in->block);
        }
    }
    release_block(pump, in->block);
    in->block = NULL;
    in->message = NULL;
}
