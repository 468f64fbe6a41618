/* A rank's data path: it keeps NCCL's transport busy, and checks what arrives.
 *
 * This is C because eight ranks that poll from Python take most of a core under emulation.
 * MESSAGE_BYTES and SLOTS come from the compiler's command line.
 *
 * A message is a window into a block of random bytes that all ranks have. Where the window starts
 * depends on the connection and on the message's number, so stale or misplaced data shows.
 */
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

enum {
    IN_FLIGHT = 2, /* messages under way on a connection */
    RING_LEAD = 4, /* how many a rank of a ring may send ahead of those that it has received */
    POLL_MICROSECONDS = 20000, /* a message lasts ten times as long, or more */
    WRONG_DATA = -1,
};

/* From NCCL's table. Each returns 0, or NCCL's status. */
struct transport {
    int (*isend)(void *connection, void *data, size_t size, int tag, void *region, void *profile,
                 void **request);
    int (*irecv)(void *connection, int count, void **data, size_t *sizes, int *tags,
                 void **regions, void **profiles, void **request);
    int (*test)(void *request, int *done, int *sizes);
};

/* Our end of a connection. */
struct end {
    void *connection;
    void *region;
    char *memory; /* a sender's copy of the block, or a receiver's slots */
    int64_t receives;
    int64_t salt;
    int64_t started;
    int64_t finished;
    void *requests[SLOTS];
};

static size_t window(const struct end *end, int64_t message)
{
    return (end->salt + 4099 * message) % MESSAGE_BYTES;
}

static char *slot(const struct end *end, int64_t message)
{
    return end->memory + message % SLOTS * MESSAGE_BYTES;
}

/* memcmp's vector instructions are slow to emulate. */
static int differ(const char *one, const char *other)
{
    uint64_t difference = 0;
#pragma GCC unroll 16
    for (size_t at = 0; at < MESSAGE_BYTES; at += sizeof difference) {
        uint64_t a, b;
        memcpy(&a, one + at, sizeof a);
        memcpy(&b, other + at, sizeof b);
        difference |= a ^ b;
    }
    return difference != 0;
}

static int finish(const struct transport *net, struct end *end, const char *block)
{
    for (; end->finished < end->started; end->finished++) {
        int done = 0;
        int status = net->test(end->requests[end->finished % SLOTS], &done, NULL);
        if (status || !done)
            return status;
        if (end->receives && differ(slot(end, end->finished), block + window(end, end->finished)))
            return WRONG_DATA;
    }
    return 0;
}

static int start(const struct transport *net, struct end *end, int64_t goal)
{
    int64_t most = end->finished + (end->receives ? SLOTS : IN_FLIGHT);
    for (; end->started < goal && end->started < most; end->started++) {
        void **request = &end->requests[end->started % SLOTS];
        void *profile = NULL;
        size_t size = MESSAGE_BYTES;
        int tag = 0;
        int status;
        *request = NULL;
        if (end->receives) {
            void *data = slot(end, end->started);
            status = net->irecv(end->connection, 1, &data, &size, &tag, &end->region, &profile,
                                request);
        } else {
            void *data = end->memory + window(end, end->started);
            status = net->isend(end->connection, data, size, tag, end->region, profile, request);
        }
        if (status || !*request) /* with no request, the receiver has not offered a slot yet */
            return status;
    }
    return 0;
}

/* Go on until `goal` messages in all have passed each end. Receivers come first in `ends`.
 * Returns 0, or else WRONG_DATA or NCCL's status, with the end's number in `current`. */
int exchange(const struct transport *net, struct end *ends, int count, int64_t goal, int is_ring,
             const char *block, int *current)
{
    for (;;) {
        int unfinished = 0;
        for (*current = 0; *current < count; ++*current) {
            struct end *end = &ends[*current];
            int64_t allowed = goal;
            /* A ring passes on what it receives, so one slow hop slows all. */
            if (is_ring && !end->receives && ends[0].finished + RING_LEAD < goal)
                allowed = ends[0].finished + RING_LEAD;
            int status = finish(net, end, block);
            if (!status)
                status = start(net, end, allowed);
            if (status)
                return status;
            unfinished += end->finished < goal;
        }
        if (!unfinished)
            return 0;
        usleep(POLL_MICROSECONDS);
    }
}
