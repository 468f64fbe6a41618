#define _GNU_SOURCE
#include <infiniband/verbs.h>

/* What the test library keeps of a queue pair, as a NIC would. */
struct test_qp {
    struct ibv_qp qp;
    struct ibv_qp_attr attr;
    int moved_port;
};
