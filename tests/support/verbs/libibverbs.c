/* A libibverbs with no device behind it, built on the real headers. It is also a libmlx5.
 * Its devices are the folders dev0 and dev1 in $SYSFS_PATH/class/infiniband. */
#include "rank.h"

#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <stdlib.h>

static struct ibv_device devices[2];
static unsigned last_number = 16;

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[3];
    for (int i = 0; i < 2; i++) {
        sprintf(devices[i].name, "dev%d", i);
        sprintf(devices[i].ibdev_path, "%s/class/infiniband/dev%d", getenv("SYSFS_PATH"), i);
        list[i] = &devices[i];
    }
    if (count) *count = 2;
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = calloc(1, sizeof *context);
    context->device = device;
    return context;
}

int ibv_close_device(struct ibv_context *context) {
    context->device = NULL;
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    struct test_qp *made = calloc(1, sizeof *made);
    made->qp.context = pd->context;
    made->qp.qp_type = init->qp_type;
    made->qp.qp_num = __sync_add_and_fetch(&last_number, 1);
    return &made->qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    free(qp);
    return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask) {
    struct ibv_qp_attr *held = &((struct test_qp *)qp)->attr;
    if (mask & IBV_QP_AV) {
        if (getenv("REFUSE_ALL")) return errno = EPERM;
        if (getenv("REFUSE_LABEL") && attr->ah_attr.grh.flow_label) return errno = EINVAL;
        *held = *attr;
    }
    if (mask & IBV_QP_SQ_PSN) held->sq_psn = attr->sq_psn;
    qp->state = held->qp_state = attr->qp_state;
    return 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                 struct ibv_qp_init_attr *init) {
    if (!qp->context->device) abort(); /* The real one would use freed memory. */
    *attr = ((struct test_qp *)qp)->attr;
    *init = (struct ibv_qp_init_attr){.qp_type = qp->qp_type};
    if (getenv("OWN_PORT")) attr->ah_attr.grh.flow_label = atoi(getenv("OWN_PORT"));
    if (mask & IBV_QP_STATE) qp->state = attr->qp_state;
    return 0;
}

int mlx5dv_modify_qp_udp_sport(struct ibv_qp *qp, uint16_t udp_sport) {
    if (qp->state != IBV_QPS_RTS || getenv("REFUSE_MOVE")) return EOPNOTSUPP;
    ((struct test_qp *)qp)->moved_port = udp_sport;
    return 0;
}
