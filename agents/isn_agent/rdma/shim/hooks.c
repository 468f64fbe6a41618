/* How the shim gets between a program and libibverbs, without needing libibverbs itself.
 *
 * A program that links the library binds to the symbols at the end of this file. Their version is
 * not the default, so a program that only looks for them does not find them. NCCL and RCCL open the
 * library and ask dlvsym() instead, so that is wrapped too. Both reach the same three hooks. */
#include "shim.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define VERSION "IBVERBS_1.1"
#define SITE_FRAMES 4

typedef void *dlvsym_call(void *, const char *, const char *);
/* Weak, so that a program on musl still starts. */
extern int backtrace(void **, int) __attribute__((weak));

__thread int inside;
static dlvsym_call *next_dlvsym;

/* Find the next dlvsym in the loaded objects' own tables. Asking dlsym() could recurse for ever:
 * preloads that wrap dlsym() find the real one with dlvsym(). */
static int find_dlvsym(struct dl_phdr_info *object, size_t size, void *passed_self) {
    (void)size;
    const ElfW(Dyn) *entry = NULL;
    for (int i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type == PT_DYNAMIC)
            entry = (void *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
    if (!*(int *)passed_self) {
        *(int *)passed_self = entry == _DYNAMIC;
        return 0;
    }
    const uint32_t *table = NULL;
    const ElfW(Sym) *symbols = NULL;
    const char *names = NULL;
    for (; entry && entry->d_tag != DT_NULL; entry++) {
        uintptr_t address = entry->d_un.d_ptr;
        if (address < object->dlpi_addr) address += object->dlpi_addr;
        if (entry->d_tag == DT_GNU_HASH) table = (void *)address;
        if (entry->d_tag == DT_SYMTAB) symbols = (void *)address;
        if (entry->d_tag == DT_STRTAB) names = (void *)address;
    }
    if (!table || !table[0] || !symbols || !names) return 0;
    uint32_t hash = 5381;
    for (const char *letter = "dlvsym"; *letter; letter++) hash = hash * 33 + *letter;
    const uint32_t *buckets = table + 4 + table[2] * (sizeof(ElfW(Addr)) / 4);
    const uint32_t *chains = buckets + table[0];
    for (uint32_t i = buckets[hash % table[0]]; i; i++) {
        if (symbols[i].st_shndx != SHN_UNDEF && !strcmp(names + symbols[i].st_name, "dlvsym")) {
            next_dlvsym = (dlvsym_call *)(object->dlpi_addr + symbols[i].st_value);
            return 1;
        }
        if (chains[i - table[1]] & 1) break;
    }
    return 0;
}

static void *look_in(const char *loaded_file, const char *name) {
    void *handle = dlopen(loaded_file, RTLD_LAZY | RTLD_NOLOAD);
    void *found = handle ? dlsym(handle, name) : NULL;
    if (handle) dlclose(handle);
    return found;
}

/* Return what the caller would have bound to. A plugin may have a libibverbs of its own. */
static void *next(const char *name, void *caller) {
    int saved = errno;
    Dl_info module;
    void *found = dlsym(RTLD_NEXT, name);
    if (!found && dladdr(caller, &module)) found = look_in(module.dli_fname, name);
    if (!found) found = look_in("libibverbs.so.1", name);
    errno = saved;
    return found;
}

struct segment {
    uintptr_t address, base, start, size;
};

static int find_segment(struct dl_phdr_info *object, size_t size, void *data) {
    (void)size;
    struct segment *segment = data;
    segment->base = object->dlpi_addr;
    for (int i = 0; i < object->dlpi_phnum; i++) {
        segment->start = object->dlpi_addr + object->dlpi_phdr[i].p_vaddr;
        segment->size = object->dlpi_phdr[i].p_memsz;
        if (object->dlpi_phdr[i].p_type != PT_LOAD) continue;
        if (segment->address - segment->start < segment->size) return 1;
    }
    return 0;
}

/* Hash the first return addresses in the caller's module, as offsets, which all ranks share. */
uint64_t call_site(void *caller) {
    struct segment code = {.address = (uintptr_t)caller};
    if (!dl_iterate_phdr(find_segment, &code)) return 0;
    void *frames[16];
    int count = backtrace ? backtrace(frames, 16) : 0;
    int first = 0;
    while (first < count && frames[first] != caller) first++;
    uint64_t site = code.address - code.base;
    for (int i = first + 1; i < count && i < first + SITE_FRAMES; i++) {
        if ((uintptr_t)frames[i] - code.start >= code.size) break;
        site = (site * 0x100000001b3) ^ ((uintptr_t)frames[i] - code.base);
    }
    return site;
}

static int modify(void *real, void *query, void *caller, struct qp *qp, struct qp_attr *attr,
                  int mask) {
    if (!real) return ENOSYS;
    if (inside || !qp || !attr) return ((modify_call *)real)(qp, attr, mask);
    return modify_with_label(real, query, caller, qp, attr, mask);
}

static int destroy(int (*real)(struct qp *), struct qp *qp) {
    if (qp) end_queue_pairs(qp, NULL);
    return real ? real(qp) : ENOSYS;
}

static int close_device(int (*real)(struct context *), struct context *context) {
    if (context) end_queue_pairs(NULL, context);
    return real ? real(context) : -1;
}

/* For programs that ask dlvsym(): what it really found. */
static void *found_modify, *found_query, *found_destroy, *found_close;

static int opened_modify(struct qp *qp, struct qp_attr *attr, int mask) {
    return modify(found_modify, found_query, __builtin_return_address(0), qp, attr, mask);
}
static int opened_destroy(struct qp *qp) { return destroy(found_destroy, qp); }
static int opened_close(struct context *context) { return close_device(found_close, context); }

static const struct hook {
    const char *name;
    void *wrapper, **found;
} hooks[] = {
    {"ibv_modify_qp", opened_modify, &found_modify},
    {"ibv_destroy_qp", opened_destroy, &found_destroy},
    {"ibv_close_device", opened_close, &found_close},
};

static void *wrap(const struct hook *hook, void *handle) {
    void *query = next_dlvsym(handle, "ibv_query_qp", VERSION);
    /* With no libibverbs in this scope, only the shim's own symbol could be found. */
    if (!query) return next_dlvsym(handle, "ibv_query_qp", VERSION);
    void *found = next_dlvsym(handle, hook->name, VERSION);
    Dl_info theirs, ours;
    if (!found || !dladdr(found, &theirs) || !dladdr(hooks, &ours)) return found;
    if (theirs.dli_fbase == ours.dli_fbase) return found;
    /* Of two copies of libibverbs, only the first is wrapped. */
    __sync_bool_compare_and_swap(&found_query, NULL, query);
    if (found_query != query) return found;
    __sync_bool_compare_and_swap(hook->found, NULL, found);
    return *hook->found == found ? hook->wrapper : found;
}

static __attribute__((noinline)) const struct hook *hook_for(const char *name, const char *version) {
    int passed_self = 0;
    if (!next_dlvsym) dl_iterate_phdr(find_dlvsym, &passed_self);
    for (size_t i = 0; i < sizeof hooks / sizeof *hooks; i++)
        if (!strcmp(name, hooks[i].name) && !strcmp(version, VERSION)) return &hooks[i];
    return NULL;
}

EXPORT void *dlvsym(void *handle, const char *name, const char *version) {
    const struct hook *hook = hook_for(name, version);
    if (!next_dlvsym) return NULL;
    int in_callers_scope = handle == RTLD_NEXT;
    if (hook && handle == RTLD_DEFAULT)
        in_callers_scope = next(name, __builtin_return_address(0)) != NULL;
    if (hook && !in_callers_scope) return wrap(hook, handle);
    /* This must compile to a jump: the real one takes its scope from the return address. */
    return next_dlvsym(handle, name, version);
}

__asm__(".symver linked_modify, ibv_modify_qp@" VERSION);
EXPORT int linked_modify(struct qp *qp, struct qp_attr *attr, int mask) {
    void *caller = __builtin_return_address(0);
    void *query = next("ibv_query_qp", caller);
    return modify(next("ibv_modify_qp", caller), query, caller, qp, attr, mask);
}

__asm__(".symver linked_destroy, ibv_destroy_qp@" VERSION);
EXPORT int linked_destroy(struct qp *qp) {
    return destroy(next("ibv_destroy_qp", __builtin_return_address(0)), qp);
}

__asm__(".symver linked_close, ibv_close_device@" VERSION);
EXPORT int linked_close(struct context *context) {
    return close_device(next("ibv_close_device", __builtin_return_address(0)), context);
}

/* A program built with AddressSanitizer refuses to start behind a preload, lest that wrap malloc. */
EXPORT const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
