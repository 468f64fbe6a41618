/* The sending side: a channel deals slices to its connections in proportion to their shares.
 *
 * The sockets are Python's. Only one that has left its channel is ours, to close once it has drained.
 */
#include "pump.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_PARTS = 64 };

static uint8_t *write32(uint8_t *bytes, uint32_t value)
{
    value = htobe32(value);
    memcpy(bytes, &value, sizeof value);
    return bytes + sizeof value;
}

static uint8_t *write64(uint8_t *bytes, uint64_t value)
{
    return write32(write32(bytes, value >> 32), value);
}

static void mark_busy(struct pump *pump, struct outbound *out)
{
    if (out->busy)
        return;
    out->busy = true;
    out->next_busy = NULL;
    *(pump->busy ? &pump->last_busy->next_busy : &pump->busy) = out;
    pump->last_busy = out;
}

static void deal(struct pump *pump, int64_t channel, struct slice *slice)
{
    struct outbound *chosen = NULL;
    for (struct outbound *out = pump->channels[channel]; out; out = out->next)
        if (out->share > 0 && (!chosen || out->clock < chosen->clock))
            chosen = out;
    chosen->clock += slice->bytes / chosen->share;
    slice->next = NULL;
    *(chosen->first ? &chosen->last->next : &chosen->first) = slice;
    chosen->last = slice;
    mark_busy(pump, chosen);
}

void send_slice(struct pump *pump, int64_t channel, struct header header, const char *data,
                struct block *block)
{
    struct slice *slice = malloc(sizeof *slice);
    if (!slice) {
        fail(pump, SYSTEM_ERROR, -1, ENOMEM);
        return;
    }
    memcpy(slice->header, pump->run->signature, SIGNATURE_BYTES);
    uint8_t *rest = write32(slice->header + SIGNATURE_BYTES, header.step);
    rest = write64(rest, header.tag);
    rest = write64(rest, header.total);
    rest = write64(rest, header.start);
    write32(rest, header.length);
    slice->data = data;
    slice->bytes = header.length * pump->run->type.size;
    slice->block = block;
    if (block)
        block->users++;
    deal(pump, channel, slice);
}

static void remove_first(struct pump *pump, struct outbound *out)
{
    struct slice *slice = out->first;
    out->first = slice->next;
    release_block(pump, slice->block);
    free(slice);
}

/* List what is queued, from where the last write ended. Return the number of parts. */
static int gather(const struct outbound *out, struct iovec *parts, size_t *bytes)
{
    int count = 0;
    size_t skip = out->sent_of_first;
    for (struct slice *slice = out->first; slice && count + 2 <= MAX_PARTS; slice = slice->next) {
        if (skip < HEADER_BYTES)
            parts[count++] = (struct iovec){slice->header + skip, HEADER_BYTES - skip};
        size_t of_data = skip > HEADER_BYTES ? skip - HEADER_BYTES : 0;
        if (slice->bytes)
            parts[count++] = (struct iovec){(char *)slice->data + of_data, slice->bytes - of_data};
        *bytes += HEADER_BYTES + slice->bytes - skip;
        skip = 0;
    }
    return count;
}

/* Write what the kernel will take, and tell whether that was everything. */
static bool write_queue(struct pump *pump, struct outbound *out)
{
    while (out->first) {
        struct iovec parts[MAX_PARTS];
        size_t offered = 0;
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = gather(out, parts, &offered)};
        ssize_t sent = sendmsg(out->end.fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0) {
            if (errno != EAGAIN && errno != EINTR)
                fail(pump, PEER_GONE, out->peer, errno);
            return false;
        }
        out->sent_of_first += sent;
        while (out->first && out->sent_of_first >= HEADER_BYTES + out->first->bytes) {
            out->sent_of_first -= HEADER_BYTES + out->first->bytes;
            remove_first(pump, out);
        }
        if ((size_t)sent < offered)
            return false;
    }
    return true;
}

static void release(struct pump *pump, struct outbound *out)
{
    while (out->first)
        remove_first(pump, out);
    if (out->leaving) {
        shutdown(out->end.fd, SHUT_WR); /* a forked child may hold a copy */
        close(out->end.fd);
    }
    free(out);
}

void flush_outbound(struct pump *pump)
{
    struct outbound *out = pump->busy;
    pump->busy = NULL;
    for (struct outbound *next; out; out = next) {
        next = out->next_busy;
        out->busy = false;
        if (out->blocked || pump->outcome != PENDING) {
            mark_busy(pump, out);
        } else if (!write_queue(pump, out)) {
            struct epoll_event event = {EPOLLOUT, {.ptr = out}};
            if (epoll_ctl(pump->epoll, EPOLL_CTL_ADD, out->end.fd, &event))
                fail(pump, SYSTEM_ERROR, -1, errno);
            out->blocked = true;
            mark_busy(pump, out);
        } else if (out->leaving) {
            release(pump, out);
        }
    }
}

void unblock(struct pump *pump, struct outbound *out)
{
    epoll_ctl(pump->epoll, EPOLL_CTL_DEL, out->end.fd, NULL);
    out->blocked = false;
}

static struct outbound *unlink_fd(struct outbound **link, int fd)
{
    while (*link && (*link)->end.fd != fd)
        link = &(*link)->next;
    struct outbound *found = *link;
    if (found)
        *link = found->next;
    return found;
}

/* Divide by these shares from now on, the slices that are still waiting included. */
bool set_shares(struct pump *pump, int64_t channel, int count, const int *fds, const double *shares)
{
    struct outbound *fresh[count];
    for (int i = 0; i < count; i++) {
        if (!(fresh[i] = calloc(1, sizeof *fresh[i]))) {
            while (i--)
                free(fresh[i]);
            return false;
        }
    }

    /* A connection keeps its first slice, which may have begun to leave. */
    struct slice *waiting = NULL, **end = &waiting;
    struct outbound *old = pump->channels[channel];
    for (struct outbound *out = old; out; out = out->next) {
        if (out->first && out->first->next) {
            *end = out->first->next;
            end = &out->last->next;
            out->first->next = NULL;
            out->last = out->first;
        }
    }

    pump->channels[channel] = NULL;
    for (int i = count - 1; i >= 0; i--) {
        struct outbound *out = unlink_fd(&old, fds[i]);
        if (out) {
            free(fresh[i]);
        } else {
            out = fresh[i];
            out->end = (struct endpoint){OUTBOUND, fds[i]};
            out->peer = channel / PATTERNS;
        }
        out->share = shares[i];
        out->clock = 0;
        out->next = pump->channels[channel];
        pump->channels[channel] = out;
    }
    for (; old; old = old->next) {
        old->leaving = true;
        mark_busy(pump, old);
    }
    for (struct slice *next; waiting; waiting = next) {
        next = waiting->next;
        deal(pump, channel, waiting);
    }
    return true;
}

void free_outbound(struct pump *pump)
{
    for (struct outbound *out = pump->busy, *next; out; out = next) {
        next = out->next_busy;
        if (out->leaving)
            release(pump, out);
    }
    for (int64_t channel = 0; channel < (int64_t)pump->ranks * PATTERNS; channel++) {
        for (struct outbound *out = pump->channels[channel], *next; out; out = next) {
            next = out->next;
            release(pump, out);
        }
    }
}
