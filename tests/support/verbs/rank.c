/* A verbs program that does what each line of its input says, and answers with a line of numbers.
 * With -DOPENED it gets its verbs as NCCL does. */
#include "rank.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef OPENED
static void *library;
#define VERB(name) ((typeof(name) *)dlvsym(library, #name, "IBVERBS_1.1"))
#else
#define VERB(name) name
#endif

static struct ibv_pd domains[2];
static struct test_qp *pairs[8192];
static int made, labels[8192];

static void set_state(struct test_qp *pair, int state) {
    struct ibv_qp_attr attr = {.qp_state = state, .sq_psn = 1000};
    int mask = state == IBV_QPS_RTS ? IBV_QP_STATE | IBV_QP_SQ_PSN : IBV_QP_STATE;
    if (VERB(ibv_modify_qp)(&pair->qp, &attr, mask)) abort();
}

/* Return the label that the device got, or minus the error. */
static int connect_pair(struct test_qp *pair, const char *gid, int label) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_4096};
    attr.dest_qp_num = pair->qp.qp_num + 5000;
    attr.ah_attr = (struct ibv_ah_attr){.is_global = 1, .port_num = 1};
    attr.ah_attr.grh.sgid_index = 3;
    attr.ah_attr.grh.flow_label = label;
    inet_pton(AF_INET6, gid, &attr.ah_attr.grh.dgid);
    struct ibv_qp_attr before;
    memcpy(&before, &attr, sizeof attr);
    typeof(ibv_modify_qp) *modify = VERB(ibv_modify_qp);
    errno = EDOM;
    int error = modify(&pair->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_DEST_QPN);
    if (errno != (error ? error : EDOM) || memcmp(&before, &attr, sizeof attr)) abort();
    if (error) return -error;
    if (pair->attr.dest_qp_num != attr.dest_qp_num) abort();
    set_state(pair, IBV_QPS_RTS);
    return pair->attr.ah_attr.grh.flow_label;
}

static void *connect_to_own_peer(void *argument) {
    long index = (long)argument;
    char gid[48];
    sprintf(gid, "::ffff:10.1.%ld.%ld", index / 256, index % 256);
    labels[index] = connect_pair(pairs[index], gid, 0);
    return NULL;
}

static void create(int device) {
    struct ibv_qp_init_attr init = {.qp_type = IBV_QPT_RC};
    pairs[made] = (struct test_qp *)VERB(ibv_create_qp)(&domains[device], &init);
    set_state(pairs[made++], IBV_QPS_INIT);
}

static void obey(const char *line) {
    int a, b, c, d;
    char gid[48];
    if (sscanf(line, "create %d %d", &a, &b) == 2) {
        while (a--) create(b);
    } else if (sscanf(line, "connect %d %d %47s %d", &a, &b, gid, &c) == 4) {
        for (int i = a; i < a + b; i++) printf("%d ", connect_pair(pairs[i], gid, c));
    } else if (sscanf(line, "accept %d %47s", &a, gid) == 2) { /* from another site */
        printf("%d", connect_pair(pairs[a], gid, 0));
    } else if (sscanf(line, "peers %d %d", &a, &b) == 2) {
        for (long i = 0; i < a; i++) {
            for (c = 0; c < b; c++) create(0);
            sprintf(gid, "::ffff:10.1.%ld.%ld", i / 256, i % 256);
            for (c = made - b; c < made; c++) printf("%d ", connect_pair(pairs[c], gid, 0));
        }
    } else if (sscanf(line, "threads %d", &a) == 1) {
        pthread_t threads[64];
        for (long i = 0; i < a; i++) pthread_create(&threads[i], 0, connect_to_own_peer, (void *)i);
        for (int i = 0; i < a; i++) pthread_join(threads[i], NULL);
        for (int i = 0; i < a; i++) printf("%d ", labels[i]);
    } else if (sscanf(line, "happen %d %d %d %d", &a, &b, &c, &d) == 4) {
        pairs[a]->attr.qp_state = b;
        pairs[a]->attr.sq_psn = c;
        pairs[a]->attr.rq_psn = d;
    } else if (sscanf(line, "modify %d %d", &a, &b) == 2) {
        set_state(pairs[a], b);
    } else if (sscanf(line, "destroy %d", &a) == 1) {
        printf("%d", VERB(ibv_destroy_qp)(&pairs[a]->qp));
    } else if (sscanf(line, "close %d", &a) == 1) {
        printf("%d", VERB(ibv_close_device)(domains[a].context));
    } else if (sscanf(line, "port %d", &a) == 1) {
        printf("%d", pairs[a]->moved_port);
    } else if (sscanf(line, "fork %47s", gid) == 1) { /* The child connects one, and exits. */
        if (!fork()) {
            create(0);
            printf("%d ", connect_pair(pairs[made - 1], gid, 0));
            exit(0);
        }
        wait(&a);
        printf("%d", a);
    } else if (sscanf(line, "reuse %d", &a) == 1) { /* Descriptors become copies of the output. */
        for (int i = 3; i < a; i++) dup2(1, i);
    } else if (sscanf(line, "open %d", &a) == 1) {
        for (int i = 3; i < a; i++) printf("%d ", write(i, "", 0) == 0);
    } else {
        abort();
    }
}

int main(void) {
#ifdef OPENED
    library = dlopen("libibverbs.so.1", RTLD_NOW);
#endif
    struct ibv_device **devices = VERB(ibv_get_device_list)(NULL);
    for (int i = 0; i < 2; i++) domains[i].context = VERB(ibv_open_device)(devices[i]);
    for (char line[256]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        obey(line);
        puts("");
    }
    return 0;
}
