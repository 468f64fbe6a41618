/* Runs SynCCL's schedules on TCP connections, so that no step of a collective waits for the GIL.
 *
 * Python makes the schedules and the connections, and decides whom to blame for a failure. The
 * structures down to `struct run` are shared with it: see ../net/native.py, and
 * ../net/wire.py for the wire format.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum { TOKEN_BYTES = 16, HELLO_BYTES = 20, SIGNATURE_BYTES = 32, HEADER_BYTES = 64 };
enum { SLICES = 32, MAX_SLICE_BYTES = 2 << 20, PATTERNS = 8, BORROWED = -1 };
enum verb { SEND, COMBINE, COPY, DIVIDE };
enum op { NO_OP, SUM, PRODUCT, MIN, MAX, AVERAGE, AND, OR, XOR };
enum state { PENDING, DONE, PEER_GONE, OTHER_CALL, OTHER_LENGTH, SYSTEM_ERROR, STOPPED };

/* Lengths and starts count elements. */
struct span {
    int64_t buffer, start;
};

struct range {
    int64_t first, count;
};

struct action {
    int64_t verb, channel, tag, length;
    struct span a, b, out;
};

struct message {
    int64_t peer, tag, length;
    struct span place;
    struct range rules;
};

struct rule {
    int64_t needs;
    struct range actions;
};

/* Its messages are sorted by peer and tag. */
struct step {
    struct range actions, messages;
};

struct schedule {
    int64_t step_count;
    const struct step *steps;
    const struct message *messages;
    const struct rule *rules;
    const struct action *actions;
};

/* As NumPy describes it. The kind 'V' is bfloat16. */
struct type {
    int64_t kind, size;
};

struct run {
    const struct schedule *schedule;
    char **buffers;
    const uint8_t *signature;
    struct type type;
    int64_t op, first_step, least_slice_bytes, background;
    _Atomic int32_t state;
    /* What went wrong. */
    int32_t error;
    int64_t peer, sent, due;
    uint8_t their_signature[SIGNATURE_BYTES];
    struct run *next;
};

struct header {
    uint32_t step;
    int64_t tag;
    uint64_t total, start;
    uint32_t length;
};

/* Holds a slice that has no place of its own, until it has been used or sent on. */
struct block {
    struct block *next;
    int users;
    size_t room;
    _Alignas(16) char data[];
};

/* The first field of whatever epoll reports. */
enum role { BELL, LISTENER, INBOUND, OUTBOUND };

struct endpoint {
    enum role role;
    int fd;
};

struct inbound {
    struct endpoint end;
    struct inbound *next, *next_early;
    int peer, low_water;
    /* The hello, and later each header. */
    uint8_t head[HEADER_BYTES];
    struct header header;
    /* While a slice's data is being read. */
    const struct message *message;
    struct block *block;
    char *buffer;
    size_t wanted, filled;
};

struct slice {
    struct slice *next;
    uint8_t header[HEADER_BYTES];
    const char *data;
    size_t bytes;
    struct block *block;
};

struct outbound {
    struct endpoint end;
    struct outbound *next, *next_busy;
    int peer;
    /* `clock` is the bytes given to it so far, divided by its share. */
    double share, clock;
    bool busy, blocked, leaving;
    struct slice *first, *last;
    size_t sent_of_first;
};

/* A slice that some of a rule's messages have brought, and others not yet. */
struct join {
    int64_t rule, start, arrivals;
};

struct pump {
    int ranks, epoll;
    uint8_t token[TOKEN_BYTES];
    struct endpoint bell, *listeners;

    /* Guards the queue alone, so that starting a run never waits for one under way. */
    pthread_mutex_t queue_lock;
    struct run *first_run, *last_run;
    bool stopped, has_thread;
    pthread_t thread;
    /* Futex words: for the thread, and for a caller that waits for it. */
    _Atomic int32_t work, news;
    _Atomic bool woken, stopping;
    _Atomic int visitors;
    _Atomic double heard_at;

    /* Guards the rest. Whoever drives a run holds it, except while asleep. */
    pthread_mutex_t lock;
    struct inbound *inbound, *early;
    /* By peer times PATTERNS plus pattern. */
    struct outbound **channels, *busy, *last_busy;
    struct block *free_blocks;
    int free_block_count;
    int64_t read_bytes;

    struct run *run;
    enum state outcome;
    int64_t step, open_messages;
    /* By message of this step: the elements still to come, or 1 for an empty message. */
    int64_t *missing;
    size_t missing_room;
    struct join *joins;
    size_t join_count, join_room;
};

/* kernels.c */
void combine(struct type type, enum op op, const void *a, const void *b, void *out, size_t count);
void divide(struct type type, void *total, size_t count, int ranks);

/* schedule.c */
void fail(struct pump *pump, enum state why, int peer, int error);
void next_step(struct pump *pump);
bool place_slice(struct pump *pump, struct inbound *in);
void slice_arrived(struct pump *pump, struct inbound *in);
void release_block(struct pump *pump, struct block *block);

/* inbound.c */
void accept_all(struct pump *pump, int listener);
void read_inbound(struct pump *pump, struct inbound *in);
void resume_early(struct pump *pump);
int64_t unread_bytes(const struct pump *pump);
void close_inbound(struct pump *pump);

/* outbound.c */
void send_slice(struct pump *pump, int64_t channel, struct header header, const char *data,
                struct block *block);
void flush_outbound(struct pump *pump);
void unblock(struct pump *pump, struct outbound *out);
bool set_shares(struct pump *pump, int64_t channel, int count, const int *fds, const double *shares);
void free_outbound(struct pump *pump);
