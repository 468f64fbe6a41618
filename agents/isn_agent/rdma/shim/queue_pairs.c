/* The process's queue pairs, and its talk with the agent. ../messages.py describes the lines.
 *
 * The agent decides everything but one: how long the program may be kept waiting. No call blocks
 * on the socket, and all waiting comes out of one budget. Nothing here runs on the data path. */
#include "shim.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#define BUDGET_SECONDS 1.75
#define REFILL_PER_SECOND 0.05
#define LONGEST_WAIT_SECONDS 1.1
#define UNSENT_BYTES (8 << 20)
#define LINE_BYTES 1024

extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *)
    __attribute__((weak));

struct answer {
    int given;
    unsigned label, turn;
    char reason[256];
};

struct record {
    struct qp *qp;
    struct context *context;
    unsigned id, number, moved_port;
    double init_time;
    struct answer *awaited;
    char *connected; /* The line that told the agent, kept for the next agent. NULL before RTR. */
    query_call *query;
    int (*move)(struct qp *, uint16_t port);
};

static struct {
    pthread_mutex_t lock;
    struct record *records;
    size_t count, room;
    unsigned last_id;
    int socket; /* 0 for none: it is never a standard descriptor. */
    ino_t inode;
    char *unsent, unread[LINE_BYTES];
    size_t unsent_bytes, unread_bytes;
    double spent, spent_at, retry_at;
    int waiting_threads, movable, has_thread;
} self;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int is_on(const char *variable) {
    const char *value = getenv(variable);
    return value && !strcmp(value, "1");
}

static double budget(void) {
    double elapsed = now() - self.spent_at;
    self.spent_at += elapsed;
    self.spent += self.waiting_threads ? elapsed : -elapsed * REFILL_PER_SECOND;
    if (self.spent < 0) self.spent = 0;
    /* A poll that overruns is paid back; a whole suspension of the program is not. */
    if (self.spent > BUDGET_SECONDS + 0.05) self.spent = BUDGET_SECONDS + 0.05;
    return self.spent < BUDGET_SECONDS ? BUDGET_SECONDS - self.spent : 0;
}

/* A program may close every descriptor, and open something else under the same number. */
static ino_t inode_of(int descriptor) {
    struct stat status;
    return syscall(SYS_fstat, descriptor, &status) ? 0 : status.st_ino;
}

static void hang_up(void) {
    if (self.socket && inode_of(self.socket) == self.inode) close(self.socket);
    self.socket = 0;
    self.unsent_bytes = self.unread_bytes = 0;
}

static __attribute__((format(printf, 1, 2))) void tell(const char *format, ...) {
    if (self.unsent_bytes + LINE_BYTES > UNSENT_BYTES) hang_up();
    if (!self.socket) return;
    va_list arguments;
    va_start(arguments, format);
    char *line = self.unsent + self.unsent_bytes;
    vsnprintf(line, LINE_BYTES, format, arguments);
    va_end(arguments);
    size_t length = strcspn(line, "\n");
    line[length] = '\n';
    self.unsent_bytes += length + 1;
}

/* The program may have freed it by a call that the shim does not see. */
static int is_intact(struct record *record) {
    return record->qp->context == record->context && record->qp->qp_num == record->number;
}

static void obey(char *line) {
    unsigned id, value, turn;
    int rest = 0;
    int is_label = sscanf(line, "label %u %u %u %n", &id, &value, &turn, &rest) == 3;
    if (!is_label && sscanf(line, "move %u %u", &id, &value) != 2) return;
    for (struct record *record = self.records; record < self.records + self.count; record++) {
        if (record->id != id) continue;
        if (is_label && record->awaited) {
            *record->awaited = (struct answer){.given = 1, .label = value & 0xfffff, .turn = turn};
            snprintf(record->awaited->reason, sizeof record->awaited->reason, "%s", line + rest);
        } else if (!is_label && record->move && is_intact(record)) {
            int error = record->move(record->qp, value);
            if (!error) record->moved_port = value;
            tell("moved %u %u %d", id, value, error);
        }
    }
}

/* Read and write what can be without waiting. */
static void exchange(void) {
    if (self.socket && inode_of(self.socket) != self.inode) hang_up();
    for (int reads = 0; self.socket && reads < 64; reads++) {
        char *end = self.unread + self.unread_bytes;
        ssize_t got = recv(self.socket, end, LINE_BYTES - self.unread_bytes, MSG_DONTWAIT);
        if (got == 0 || (got < 0 && errno != EAGAIN)) hang_up();
        if (got <= 0) break;
        self.unread_bytes += got;
        while ((end = memchr(self.unread, '\n', self.unread_bytes))) {
            char line[LINE_BYTES];
            *end++ = 0;
            strcpy(line, self.unread);
            self.unread_bytes -= end - self.unread;
            memmove(self.unread, end, self.unread_bytes);
            obey(line);
        }
    }
    if (!self.unsent_bytes) return;
    ssize_t sent = send(self.socket, self.unsent, self.unsent_bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) hang_up();
    if (sent <= 0) return;
    self.unsent_bytes -= sent;
    memmove(self.unsent, self.unsent + sent, self.unsent_bytes);
}

static short events(void) { return self.unsent_bytes ? POLLIN | POLLOUT : POLLIN; }
static void start_thread_if_needed(void);

/* Send all, and wait for the answer if one is due, as far as the budget allows. Any thread may
 * read another's answer, so each poll is short. */
static void converse(struct answer *answer) {
    double left = budget();
    double deadline = now() + (left < LONGEST_WAIT_SECONDS ? left : LONGEST_WAIT_SECONDS);
    ino_t asked = self.inode;
    self.waiting_threads++;
    for (exchange(); self.socket && self.inode == asked; exchange()) {
        if (!self.unsent_bytes && (!answer || answer->given)) break;
        if (now() >= deadline) break;
        struct pollfd ready = {self.socket, events(), 0};
        pthread_mutex_unlock(&self.lock);
        poll(&ready, 1, 2);
        pthread_mutex_lock(&self.lock);
    }
    budget();
    self.waiting_threads--;
    start_thread_if_needed();
}

static struct sockaddr_un agent_address; /* Beside the shim. */

/* Have a connection if an agent listens, and tell a new one of every queue pair. */
static void reach_agent(void) {
    static const char *const variables[] = {
        "ISN_ENFORCE", "ISN_PATHS", "ISN_JOB", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID",
        "PMIX_NAMESPACE", "PBS_JOBID", "MASTER_ADDR", "MASTER_PORT", NULL};
    exchange();
    if (self.socket || now() < self.retry_at) return;
    self.retry_at = now() + 0.1;
    if (!self.unsent && !(self.unsent = malloc(UNSENT_BYTES))) return;
    struct sockaddr_un address = agent_address;
    const char *path = getenv("ISN_AGENT");
    if (!path || !*path) path = access(address.sun_path, F_OK) ? "/run/isn/agent.sock" : NULL;
    if (path) snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int opened = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (opened < 0) return;
    int kept = connect(opened, (void *)&address, sizeof address) ? -1 : 0;
    if (!kept) kept = syscall(SYS_fcntl, opened, F_DUPFD_CLOEXEC, 3);
    close(opened);
    if (kept < 0) return;
    self.socket = kept;
    self.inode = inode_of(kept);
    tell("verbs 1");
    tell("program %.15s", program_invocation_short_name);
    for (const char *const *name = variables; *name; name++)
        if (getenv(*name)) tell("env %s %s", *name, getenv(*name));
    for (struct record *record = self.records; record < self.records + self.count; record++) {
        if (record->connected) tell("%s", record->connected);
        if (record->moved_port) tell("moved %u %u 0", record->id, record->moved_port);
    }
}

struct callers_state {
    int error, cancel;
};

static struct callers_state enter(void) {
    struct callers_state state = {.error = errno};
    inside = 1;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state.cancel);
    pthread_mutex_lock(&self.lock);
    return state;
}

static void leave(struct callers_state state) {
    pthread_mutex_unlock(&self.lock);
    pthread_setcancelstate(state.cancel, NULL);
    inside = 0;
    errno = state.error;
}

/* Talk while the program makes no call: for good if the agent may move its queue pairs, and
 * otherwise only until a slow agent has taken all that was left unsent. */
static void *talk_in_background(void *unused) {
    for (;;) {
        struct callers_state state = enter();
        if (self.movable) reach_agent();
        exchange();
        int needed = self.has_thread = self.movable || self.unsent_bytes;
        struct pollfd ready = {self.socket ? self.socket : -1, events(), 0};
        leave(state);
        if (!needed) return unused;
        poll(&ready, 1, 500);
        poll(NULL, 0, 10); /* A thread that has asked should be the one to read the answer. */
    }
}

static void start_thread_if_needed(void) {
    if (self.has_thread || !(self.movable || self.unsent_bytes)) return;
    sigset_t all, old;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    self.has_thread = !pthread_create(&thread, NULL, talk_in_background, NULL);
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    if (self.has_thread) pthread_detach(thread);
}

/* The result is good only until the lock is next released. */
static struct record *record_of(struct qp *qp) {
    for (size_t i = self.count; i--;)
        if (self.records[i].qp == qp) return &self.records[i];
    return NULL;
}

static void note_init(struct qp *qp) {
    struct record *record = record_of(qp);
    if (record && !record->connected) return;
    if (record) { /* Its end was missed, and its memory is used again. */
        tell("ended %u -1 0 0", record->id);
        free(record->connected);
    } else if (self.count == self.room) {
        struct record *more = realloc(self.records, (2 * self.room + 64) * sizeof *more);
        if (!more) return;
        self.records = more;
        self.room = 2 * self.room + 64;
    }
    if (!record) record = &self.records[self.count++];
    *record = (struct record){.qp = qp, .context = qp->context, .id = ++self.last_id,
                              .number = qp->qp_num, .init_time = now()};
}

static int query_quietly(query_call *query, struct qp *qp, struct qp_attr *attr, int mask) {
    struct qp_init_attr unused;
    int state = qp->state;
    int error = query ? query(qp, attr, mask, &unused) : ENOSYS;
    qp->state = state;
    return error;
}

void end_queue_pairs(struct qp *qp, struct context *context) {
    if (inside || !self.count) return;
    struct callers_state state = enter();
    reach_agent();
    for (size_t i = self.count; i--;) {
        struct record *record = &self.records[i];
        if ((qp && record->qp != qp) || (context && record->context != context)) continue;
        if (record->connected && self.socket) {
            struct qp_attr last = {0};
            int mask = QP_STATE | QP_SQ_PSN | QP_RQ_PSN;
            if (!is_intact(record) || query_quietly(record->query, record->qp, &last, mask))
                last.qp_state = -1;
            tell("ended %u %d %u %u", record->id, last.qp_state, last.sq_psn, last.rq_psn);
        }
        free(record->connected);
        *record = self.records[--self.count];
    }
    converse(NULL);
    leave(state);
}

/* Read a file of the device as one word. The job's sysfs is used, since its GIDs may be its own. */
static void read_word(char word[48], struct qp *qp, const char *format, int port, int index) {
    char name[64], path[384];
    snprintf(name, sizeof name, format, port, index);
    snprintf(path, sizeof path, "%s/%s", qp->context->device->ibdev_path, name);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = file < 0 ? 0 : read(file, word, 47);
    if (file >= 0) close(file);
    word[length > 0 ? length : 0] = 0;
    word[strcspn(word, "\n")] = 0;
    for (char *space; (space = strchr(word, ' '));) *space = '_';
    if (!*word) strcpy(word, "-");
}

static void describe(char facts[400], char driver[48], struct qp *qp, struct qp_attr *attr) {
    struct ah_attr *path = &attr->ah_attr;
    char link[48], type[48], source[48], destination[48], name[384], target[256] = "";
    snprintf(name, sizeof name, "%s/device/driver", qp->context->device->ibdev_path);
    if (readlink(name, target, sizeof target - 1) > 0 && strrchr(target, '/'))
        snprintf(driver, 48, "%.47s", strrchr(target, '/') + 1);
    else
        read_word(driver, qp, "node_desc", 0, 0);
    read_word(link, qp, "ports/%d/link_layer", path->port_num, 0);
    read_word(type, qp, "ports/%d/gid_attrs/types/%d", path->port_num, path->grh.sgid_index);
    read_word(source, qp, "ports/%d/gids/%d", path->port_num, path->grh.sgid_index);
    inet_ntop(AF_INET6, path->grh.dgid, destination, sizeof destination);
    snprintf(facts, 400, "%s %d %s %s %s %s %s %u %u %d %u %u", qp->context->device->name,
             path->port_num, driver, link, type, source, destination, qp->qp_num,
             attr->dest_qp_num, attr->path_mtu, path->grh.flow_label, path->grh.traffic_class);
}

static void ask(struct qp *qp, const char *facts, uint64_t site, struct answer *answer) {
    reach_agent();
    struct record *record = record_of(qp);
    if (!record || !self.socket) return;
    int in_init = 0;
    for (struct record *other = self.records; other < self.records + self.count; other++)
        in_init += !other->connected && other->context == qp->context;
    tell("ask %u %s %llu %ld %d %ld", record->id, facts, (unsigned long long)site,
         (long)((now() - record->init_time) * 1e6), in_init, (long)(budget() * 1e6));
    strcpy(answer->reason, "the agent did not answer in time");
    record->awaited = answer;
    converse(answer);
    if ((record = record_of(qp))) record->awaited = NULL;
}

static int connect_queue_pair(modify_call *modify, query_call *query, void *caller, struct qp *qp,
                              struct qp_attr *attr, int mask) {
    int callers_error = errno;
    char facts[400], driver[48];
    describe(facts, driver, qp, attr);
    /* These take the loader's lock, so they come before ours. */
    uint64_t site = call_site(caller);
    int may_move = is_on("ISN_ROCE_MOVE") && !strncmp(driver, "mlx5", 4);
    void *provider = may_move ? dlopen("libmlx5.so.1", RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *move = provider ? dlsym(provider, "mlx5dv_modify_qp_udp_sport") : NULL;
    struct answer answer = {.reason = "no agent was listening when it connected"};
    struct callers_state state = enter();
    ask(qp, facts, site, &answer);
    leave(state);

    inside = 1;
    int result = 0;
    if (answer.label) {
        struct qp_attr copy = {0};
        memcpy(&copy, attr, offsetof(struct qp_attr, rate_limit));
        if (mask & QP_RATE_LIMIT) copy.rate_limit = attr->rate_limit;
        copy.ah_attr.grh.flow_label = answer.label;
        errno = callers_error;
        result = modify(qp, &copy, mask);
        /* A peer that does not answer ARP is no fault of the label. */
        if (result && result != ETIMEDOUT)
            answer = (struct answer){.reason = "the driver refused the flow label"};
    }
    if (!answer.label) {
        errno = callers_error;
        result = modify(qp, attr, mask);
    }
    state = enter();
    struct record *record = record_of(qp);
    if (!result && record && !record->connected) {
        struct qp_attr actual = {0}; /* Broadcom's driver gives its own choice of port here. */
        if (!strncmp(driver, "bnxt", 4)) query_quietly(query, qp, &actual, QP_AV);
        if (move) self.movable = 1;
        record->query = query;
        record->move = move;
        char line[LINE_BYTES];
        snprintf(line, sizeof line, "connected %u %s %u %u %u %d %s", record->id, facts,
                 answer.label, answer.turn, actual.ah_attr.grh.flow_label, record->move != NULL,
                 answer.reason);
        record->connected = strdup(line);
        tell("%s", line);
        converse(NULL);
    }
    leave(state);
    if (is_on("ISN_SHIM_DEBUG"))
        dprintf(2, "isn shim: %s queue pair %u: flow label %u%s%s\n", qp->context->device->name,
                qp->qp_num, answer.label, *answer.reason ? ": " : "", answer.reason);
    errno = state.error;
    return result;
}

int modify_with_label(modify_call *modify, query_call *query, void *caller, struct qp *qp,
                      struct qp_attr *attr, int mask) {
    int follows = mask & QP_STATE && (qp->qp_type == QPT_RC || qp->qp_type == QPT_UC);
    int target = follows ? attr->qp_state : -1;
    if (target == QPS_RTR && mask & QP_AV)
        return connect_queue_pair(modify, query, caller, qp, attr, mask);
    /* Before the call, so that an error which the program asks for is not taken for a failure. */
    if (target == QPS_RESET || target == QPS_ERR) end_queue_pairs(qp, NULL);
    inside = 1;
    int result = modify(qp, attr, mask);
    struct callers_state state = enter();
    if (!result && target == QPS_INIT) note_init(qp);
    struct record *record = record_of(qp);
    if (!result && target == QPS_RTS && mask & QP_SQ_PSN && record) {
        reach_agent();
        tell("ready %u %u", record->id, attr->sq_psn);
        converse(NULL);
    }
    leave(state);
    return result;
}

/* A child has none of its parent's queue pairs, and another thread may have held the lock. */
static void forget_parent(void) {
    int saved = errno;
    hang_up();
    memset(&self, 0, sizeof self);
    errno = saved;
}

static __attribute__((constructor)) void on_load(void) {
    int saved = errno;
    Dl_info shim;
    agent_address.sun_family = AF_UNIX;
    if (dladdr(&self, &shim) && strrchr(shim.dli_fname, '/'))
        snprintf(agent_address.sun_path, sizeof agent_address.sun_path, "%.*s/agent.sock",
                 (int)(strrchr(shim.dli_fname, '/') - shim.dli_fname), shim.dli_fname);
    if (__register_atfork) __register_atfork(NULL, NULL, forget_parent, NULL);
    errno = saved;
}

static __attribute__((destructor)) void on_exit_of_program(void) { end_queue_pairs(NULL, NULL); }
