/* The queue of runs, and who drives them: a thread of ours, or a caller that would only wait.
 *
 * Sleeps use futexes. The library binds to symbols of no version, and glibc's oldest condition
 * variables are not its present ones.
 */
#include "pump.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129, MAX_EVENTS = 64 };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void sleep_while(_Atomic int32_t *word, int32_t value, double seconds)
{
    struct timespec limit = {seconds, (seconds - (time_t)seconds) * 1e9};
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, &limit);
}

static void wake_all(_Atomic int32_t *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static void announce(_Atomic int32_t *word)
{
    ++*word;
    wake_all(word);
}

/* Python may free the run as soon as it has its state. */
static void conclude(struct run *run, enum state state)
{
    bool awaited = run->background;
    run->state = state;
    if (awaited)
        wake_all(&run->state);
}

/* Take the first run off the queue. After a failure no other can start. */
static void dequeue(struct pump *pump, enum state outcome)
{
    pthread_mutex_lock(&pump->queue_lock);
    struct run *first = pump->first_run;
    struct run *rest = first ? first->next : NULL;
    bool background = first && first->background;
    pump->stopped |= outcome != DONE;
    pump->first_run = pump->stopped ? NULL : rest;
    pthread_mutex_unlock(&pump->queue_lock);

    pump->run = NULL;
    if (first)
        conclude(first, outcome);
    for (struct run *run = rest, *next; run && outcome != DONE; run = next) {
        next = run->next;
        conclude(run, STOPPED);
    }
    if (background || rest)
        announce(&pump->news);
    if (rest && !background)
        announce(&pump->work);
}

static void serve(struct pump *pump, struct endpoint *end)
{
    eventfd_t rings;
    if (end->role == BELL) {
        eventfd_read(end->fd, &rings);
    } else if (end->role == LISTENER) {
        accept_all(pump, end->fd);
    } else if (end->role == OUTBOUND) {
        pump->heard_at = now();
        unblock(pump, (struct outbound *)end);
    } else {
        if (((struct inbound *)end)->peer >= 0)
            pump->heard_at = now();
        read_inbound(pump, (struct inbound *)end);
    }
}

/* Serve the sockets that are ready, or next become so. False if a signal came. */
static bool serve_sockets(struct pump *pump, int milliseconds)
{
    struct epoll_event events[MAX_EVENTS];
    pthread_mutex_unlock(&pump->lock);
    int count = epoll_wait(pump->epoll, events, MAX_EVENTS, milliseconds);
    while (pump->visitors) /* or a busy pump would always win the lock */
        sched_yield();
    pthread_mutex_lock(&pump->lock);
    for (int i = 0; i < count && pump->outcome == PENDING; i++)
        serve(pump, events[i].data.ptr);
    return count >= 0;
}

/* Work on the first run until it ends. A caller also returns at its deadline, or when woken. */
static void drive(struct pump *pump, struct run *run, double deadline)
{
    pthread_mutex_lock(&pump->lock);
    if (pump->run != run) {
        pump->run = run;
        pump->outcome = PENDING;
        pump->step = -1;
        pump->heard_at = now();
    }
    while (pump->outcome == PENDING && !pump->stopping) {
        flush_outbound(pump);
        if (pump->outcome != PENDING)
            break;
        if (!pump->open_messages && !pump->busy) {
            next_step(pump);
        } else if (run->background) {
            serve_sockets(pump, -1);
        } else {
            double left = deadline - now();
            if (left <= 0 || atomic_exchange(&pump->woken, false))
                break;
            if (!serve_sockets(pump, 1 + left * 1000))
                break;
        }
    }
    if (pump->outcome != PENDING)
        dequeue(pump, pump->outcome);
    pthread_mutex_unlock(&pump->lock);
}

static void *work(void *argument)
{
    struct pump *pump = argument;
    prctl(PR_SET_NAME, "synccl-pump");
    for (;;) {
        int32_t seen = pump->work;
        if (pump->stopping)
            return NULL;
        pthread_mutex_lock(&pump->queue_lock);
        struct run *run = pump->first_run && pump->first_run->background ? pump->first_run : NULL;
        pthread_mutex_unlock(&pump->queue_lock);
        if (run)
            drive(pump, run, 0);
        else
            sleep_while(&pump->work, seen, 3600);
    }
}

/* Signals stay with Python's threads. */
static int start_thread(struct pump *pump)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&pump->thread, NULL, work, pump);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pump->has_thread = !error;
    return error;
}

static bool watch(struct pump *pump, struct endpoint *end)
{
    struct epoll_event event = {EPOLLIN, {.ptr = end}};
    return !epoll_ctl(pump->epoll, EPOLL_CTL_ADD, end->fd, &event);
}

EXPORTED void synccl_free(struct pump *pump)
{
    if (pump->channels)
        free_outbound(pump);
    for (struct block *block = pump->free_blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    close(pump->epoll);
    close(pump->bell.fd);
    free(pump->listeners);
    free(pump->channels);
    free(pump->missing);
    free(pump->joins);
    free(pump);
}

/* NULL, with errno, if the system refuses. The listeners stay the caller's. */
EXPORTED struct pump *synccl_open(int ranks, const uint8_t *token, int count, const int *listeners)
{
    struct pump *pump = malloc(sizeof *pump);
    if (!pump)
        return NULL;
    *pump = (struct pump){
        .ranks = ranks,
        .queue_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .epoll = epoll_create1(EPOLL_CLOEXEC),
        .bell = {BELL, eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)},
        .listeners = calloc(count, sizeof(struct endpoint)),
        .channels = calloc((size_t)ranks * PATTERNS, sizeof(struct outbound *)),
    };
    memcpy(pump->token, token, TOKEN_BYTES);
    bool good = pump->epoll >= 0 && pump->bell.fd >= 0 && pump->listeners && pump->channels;
    good = good && watch(pump, &pump->bell);
    for (int i = 0; good && i < count; i++) {
        pump->listeners[i] = (struct endpoint){LISTENER, listeners[i]};
        good = watch(pump, &pump->listeners[i]);
    }
    if (good)
        return pump;
    int error = errno;
    synccl_free(pump);
    errno = error;
    return NULL;
}

/* Queue a run. Unless it goes to the background, `synccl_advance` drives it. */
EXPORTED void synccl_start(struct pump *pump, struct run *run)
{
    pthread_mutex_lock(&pump->queue_lock);
    bool is_first = !pump->first_run;
    bool background = run->background |= !is_first;
    if (pump->stopped) {
        run->state = STOPPED;
    } else if (background && !pump->has_thread && (run->error = start_thread(pump))) {
        run->state = SYSTEM_ERROR;
        pump->stopped = true;
    } else {
        *(is_first ? &pump->first_run : &pump->last_run->next) = run;
        pump->last_run = run;
    }
    pthread_mutex_unlock(&pump->queue_lock);
    if (background && is_first)
        announce(&pump->work);
}

/* Return once the run has ended, after so long, or when woken. */
EXPORTED void synccl_advance(struct pump *pump, struct run *run, double seconds)
{
    int32_t seen = pump->news;
    if (run->state != PENDING)
        return;
    if (!run->background)
        drive(pump, run, now() + seconds);
    else if (!atomic_exchange(&pump->woken, false))
        sleep_while(&pump->news, seen, seconds);
}

/* For any thread, also after the pump has been freed. It may return early. */
EXPORTED void synccl_await(struct run *run, double seconds)
{
    sleep_while(&run->state, PENDING, seconds);
}

EXPORTED void synccl_wake(struct pump *pump)
{
    pump->woken = true;
    announce(&pump->news);
    eventfd_write(pump->bell.fd, 1);
}

EXPORTED double synccl_heard_at(struct pump *pump)
{
    return pump->heard_at;
}

/* Keep the pump still, until `synccl_resume` in the same thread. The next three calls need that. */
EXPORTED void synccl_pause(struct pump *pump)
{
    pump->visitors++;
    pthread_mutex_lock(&pump->lock);
    pump->visitors--;
}

EXPORTED void synccl_resume(struct pump *pump)
{
    bool has_work = pump->run;
    pthread_mutex_unlock(&pump->lock);
    if (has_work)
        eventfd_write(pump->bell.fd, 1);
}

EXPORTED bool synccl_set_shares(struct pump *pump, int64_t channel, int count, const int *fds,
                                const double *shares)
{
    return set_shares(pump, channel, count, fds, shares);
}

EXPORTED bool synccl_is_sending(struct pump *pump, int64_t channel)
{
    for (struct outbound *out = pump->channels[channel]; out; out = out->next)
        if (out->first)
            return true;
    return false;
}

/* Mark the ranks that the run under way is waiting for. */
EXPORTED void synccl_awaited(struct pump *pump, bool *by_rank)
{
    for (struct outbound *out = pump->busy; out; out = out->next_busy)
        by_rank[out->peer] = true;
    if (!pump->run || pump->step < 0)
        return;
    const struct schedule *schedule = pump->run->schedule;
    struct range messages = schedule->steps[pump->step].messages;
    for (int64_t i = 0; i < messages.count; i++)
        if (pump->missing[i] > 0)
            by_rank[schedule->messages[messages.first + i].peer] = true;
}

EXPORTED int64_t synccl_received_bytes(struct pump *pump)
{
    synccl_pause(pump);
    int64_t total = pump->read_bytes + unread_bytes(pump);
    pthread_mutex_unlock(&pump->lock);
    return total;
}

/* End all runs, and touch no buffer again. No caller may be in `synccl_advance`. */
EXPORTED void synccl_stop(struct pump *pump)
{
    pthread_mutex_lock(&pump->queue_lock);
    bool has_thread = pump->has_thread;
    pump->stopping = true;
    pump->has_thread = true; /* so that none is started any more */
    pthread_mutex_unlock(&pump->queue_lock);
    announce(&pump->work);
    eventfd_write(pump->bell.fd, 1);
    if (has_thread)
        pthread_join(pump->thread, NULL);
    synccl_pause(pump);
    dequeue(pump, STOPPED);
    close_inbound(pump);
    pthread_mutex_unlock(&pump->lock);
}
