/* The parts of libibverbs' ABI that the shim uses, so that it builds without rdma-core.
 * A test compares them with <infiniband/verbs.h>. */
#include <stdint.h>

enum { QPS_RESET = 0, QPS_INIT = 1, QPS_RTR = 2, QPS_RTS = 3, QPS_ERR = 6 };
enum { QPT_RC = 2, QPT_UC = 3 };
enum { QP_STATE = 1, QP_AV = 1 << 7, QP_RQ_PSN = 1 << 12, QP_SQ_PSN = 1 << 16 };
enum { QP_RATE_LIMIT = 1 << 25 };

struct device {
    void *unused_ops[2];
    int unused_types[2];
    char name[64], unused_names[64 + 256], ibdev_path[256];
};

struct context {
    struct device *device;
};

struct qp {
    struct context *context;
    void *unused_pointers[5];
    uint32_t handle, qp_num;
    int state, qp_type;
};

struct ah_attr {
    struct {
        _Alignas(uint64_t) uint8_t dgid[16];
        uint32_t flow_label;
        uint8_t sgid_index, hop_limit, traffic_class;
    } grh;
    uint8_t unused[5], is_global, port_num;
};

struct qp_attr {
    int qp_state, cur_qp_state, path_mtu, path_mig_state;
    uint32_t qkey, rq_psn, sq_psn, dest_qp_num, unused_access_and_cap[6];
    struct ah_attr ah_attr, alt_ah_attr;
    uint8_t unused[16];
    uint32_t rate_limit; /* Programs that were built before 2017 lack it. */
};

struct qp_init_attr {
    void *unused_pointers[4];
    uint32_t unused[7];
};
