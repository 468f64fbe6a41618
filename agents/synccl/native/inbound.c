/* The receiving side: each connection is read straight into the place where its data belongs. */
#include "pump.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_LOW_WATER_BYTES = 512 << 10 };

static uint32_t read32(const uint8_t *bytes)
{
    uint32_t value;
    memcpy(&value, bytes, sizeof value);
    return be32toh(value);
}

static uint64_t read64(const uint8_t *bytes)
{
    return (uint64_t)read32(bytes) << 32 | read32(bytes + 4);
}

static void watch(struct pump *pump, struct inbound *in)
{
    struct epoll_event event = {EPOLLIN, {.ptr = in}};
    if (epoll_ctl(pump->epoll, EPOLL_CTL_ADD, in->end.fd, &event))
        fail(pump, SYSTEM_ERROR, -1, errno);
}

static void expect_head(struct inbound *in, size_t bytes)
{
    in->buffer = (char *)in->head;
    in->wanted = bytes;
    in->filled = 0;
}

void accept_all(struct pump *pump, int listener)
{
    for (;;) {
        int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            if (errno != EAGAIN && errno != ECONNABORTED && errno != EINTR)
                fail(pump, SYSTEM_ERROR, -1, errno);
            return;
        }
        struct inbound *in = malloc(sizeof *in);
        if (!in) {
            close(fd);
            fail(pump, SYSTEM_ERROR, -1, ENOMEM);
            return;
        }
        *in = (struct inbound){{INBOUND, fd}, .next = pump->inbound, .peer = -1, .low_water = 1};
        pump->inbound = in;
        expect_head(in, HELLO_BYTES);
        watch(pump, in);
    }
}

static void drop(struct pump *pump, struct inbound *in)
{
    struct inbound **link = &pump->inbound;
    while (*link != in)
        link = &(*link)->next;
    *link = in->next;
    epoll_ctl(pump->epoll, EPOLL_CTL_DEL, in->end.fd, NULL); /* a forked child may hold a copy */
    close(in->end.fd);
    release_block(pump, in->block);
    free(in);
}

/* Have the kernel wake us once for the rest of the buffer, not once for each packet. */
static void sleep_until_filled(struct inbound *in)
{
    size_t rest = in->wanted - in->filled;
    int wanted = rest < MAX_LOW_WATER_BYTES ? rest : MAX_LOW_WATER_BYTES;
    if (wanted != in->low_water && in->peer >= 0) {
        in->low_water = wanted;
        setsockopt(in->end.fd, SOL_SOCKET, SO_RCVLOWAT, &wanted, sizeof wanted);
    }
}

/* Tell whether the buffer is full. If not, the connection may have been dropped. */
static bool fill(struct pump *pump, struct inbound *in)
{
    if (in->filled == in->wanted)
        return true;
    ssize_t count = recv(in->end.fd, in->buffer + in->filled, in->wanted - in->filled, 0);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) {
        bool between_slices = count == 0 && !in->filled && !in->message;
        if (in->peer < 0 || between_slices)
            drop(pump, in);
        else
            fail(pump, PEER_GONE, in->peer, count ? errno : 0);
        return false;
    }
    if (count > 0) {
        in->filled += count;
        pump->read_bytes += in->peer >= 0 ? count : 0;
    }
    if (in->filled < in->wanted)
        sleep_until_filled(in);
    return in->filled == in->wanted;
}

static bool take_hello(struct pump *pump, struct inbound *in)
{
    uint8_t difference = 0; /* in constant time */
    for (int i = 0; i < TOKEN_BYTES; i++)
        difference |= in->head[i] ^ pump->token[i];
    uint32_t peer = read32(in->head + TOKEN_BYTES);
    if (difference || peer >= (uint32_t)pump->ranks)
        return false;
    in->peer = peer;
    pump->read_bytes += HELLO_BYTES;
    expect_head(in, HEADER_BYTES);
    return true;
}

/* Read until the socket runs dry, a slice completes, or the next one is early. */
void read_inbound(struct pump *pump, struct inbound *in)
{
    while (pump->outcome == PENDING && fill(pump, in)) {
        if (in->peer < 0) {
            if (take_hello(pump, in))
                continue;
            drop(pump, in);
            return;
        }
        if (in->message) {
            slice_arrived(pump, in);
            expect_head(in, HEADER_BYTES);
            sleep_until_filled(in);
            return;
        }
        const uint8_t *rest = in->head + SIGNATURE_BYTES;
        in->header = (struct header){
            read32(rest), read64(rest + 4), read64(rest + 12), read64(rest + 20), read32(rest + 28),
        };
        if (!place_slice(pump, in)) {
            epoll_ctl(pump->epoll, EPOLL_CTL_DEL, in->end.fd, NULL);
            in->next_early = pump->early;
            pump->early = in;
            return;
        }
    }
}

/* Offer the slices that were early again. */
void resume_early(struct pump *pump)
{
    struct inbound *in = pump->early;
    pump->early = NULL;
    while (in) {
        struct inbound *next = in->next_early;
        watch(pump, in);
        read_inbound(pump, in);
        in = next;
    }
}

int64_t unread_bytes(const struct pump *pump)
{
    int64_t total = 0;
    for (const struct inbound *in = pump->inbound; in; in = in->next) {
        int unread;
        if (in->peer >= 0 && !ioctl(in->end.fd, FIONREAD, &unread))
            total += unread;
    }
    return total;
}

void close_inbound(struct pump *pump)
{
    pump->read_bytes += unread_bytes(pump);
    while (pump->inbound)
        drop(pump, pump->inbound);
}
