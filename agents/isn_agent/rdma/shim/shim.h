/* What hooks.c, which catches a program's calls, passes to queue_pairs.c. */
#define _GNU_SOURCE
#include "verbs_abi.h"

typedef int modify_call(struct qp *, struct qp_attr *, int mask);
typedef int query_call(struct qp *, struct qp_attr *, int mask, struct qp_init_attr *);

/* Set while this thread is in the shim, so that a call which comes round again passes through. */
extern __thread int inside;

/* Call `modify`, with a flow label if the agent gives one. Return its result and its errno. */
int modify_with_label(modify_call *modify, query_call *query, void *caller, struct qp *,
                      struct qp_attr *, int mask);
/* Report the end of one queue pair, or of all that a context has, or with neither of all. */
void end_queue_pairs(struct qp *, struct context *);
uint64_t call_site(void *caller);
