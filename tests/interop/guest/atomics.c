/* usage: atomics HOST PORT
 * Sends atomics and immediate data through libibverbs, then takes the same, and prints what it saw.
 * Each end's private data is the address and key of its memory, in the host's byte order.
 */
#include <arpa/inet.h>
#include <err.h>
#include <rdma/rdma_verbs.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#define START 0x0102030405060708
#define ADDEND 0x10000000ff
#define SWAPPED 0x1112131415161718
#define TEXT_SIZE 5

#define MUST(condition) do { if (!(condition)) err(1, #condition); } while (0)

static struct memory {
    uint64_t word;
    char written[8], sent[8];
    union { uint64_t old; char text[8]; } local;
} memory = {.word = START};

static struct { uint64_t address; uint32_t key; } ours, theirs;
static struct rdma_cm_id *id;
static struct ibv_mr *region;

static void perform(struct ibv_send_wr request, uint32_t length) {
    struct ibv_sge local = {(uintptr_t)&memory.local, length, region->lkey};
    struct ibv_send_wr *bad;
    struct ibv_wc done;
    request.sg_list = &local;
    request.num_sge = 1;
    MUST(!ibv_post_send(id->qp, &request, &bad));
    MUST(rdma_get_send_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS);
}

static void atomic(enum ibv_wr_opcode opcode, uint64_t operand, uint64_t swap) {
    struct ibv_send_wr request = {
        .opcode = opcode, .wr.atomic = {theirs.address, operand, swap, theirs.key}};
    perform(request, sizeof memory.local.old);
    printf("old %#lx\n", memory.local.old);
}

static void with_immediate(enum ibv_wr_opcode opcode, uint32_t immediate, const char *text) {
    struct ibv_send_wr request = {
        .opcode = opcode,
        .imm_data = htonl(immediate),
        .wr.rdma = {theirs.address + offsetof(struct memory, written), theirs.key}};
    memcpy(memory.local.text, text, TEXT_SIZE);
    perform(request, TEXT_SIZE);
}

static void receive(enum ibv_wc_opcode opcode, const char *text) {
    struct ibv_wc done;
    MUST(rdma_get_recv_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS);
    MUST(done.opcode == opcode && done.wc_flags & IBV_WC_WITH_IMM);
    printf("immediate %#x %u %s\n", ntohl(done.imm_data), done.byte_len, text);
}

static void connect_to(const char *host, const char *port) {
    struct rdma_addrinfo hints = {.ai_port_space = RDMA_PS_TCP}, *address;
    struct ibv_qp_init_attr queues = {.cap = {1, 2, 1, 1}, .sq_sig_all = 1};
    int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    MUST(!rdma_getaddrinfo(host, port, &hints, &address));
    MUST(!rdma_create_ep(&id, address, NULL, &queues));
    MUST(region = ibv_reg_mr(id->pd, &memory, sizeof memory, rights));
    for (int i = 0; i < 2; i++)
        MUST(!rdma_post_recv(id, NULL, memory.sent, sizeof memory.sent, region));
    ours.address = (uintptr_t)&memory;
    ours.key = region->rkey;
    struct rdma_conn_param terms = {
        &ours, sizeof ours, .responder_resources = 1, .initiator_depth = 1, .retry_count = 7};
    MUST(!rdma_connect(id, &terms));
    memcpy(&theirs, id->event->param.conn.private_data, sizeof theirs);
}

int main(int count, char **arguments) {
    struct rdma_cm_event *event;
    MUST(count == 3);
    connect_to(arguments[1], arguments[2]);

    atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, ADDEND, 0);
    atomic(IBV_WR_ATOMIC_CMP_AND_SWP, START + ADDEND, SWAPPED);
    atomic(IBV_WR_ATOMIC_CMP_AND_SWP, START, 0);
    with_immediate(IBV_WR_RDMA_WRITE_WITH_IMM, 0xa1a2a3a4, "write");
    with_immediate(IBV_WR_SEND_WITH_IMM, 0xb1b2b3b4, "hello");

    receive(IBV_WC_RECV_RDMA_WITH_IMM, memory.written);
    receive(IBV_WC_RECV, memory.sent);
    printf("word %#lx\n", memory.word);
    MUST(!rdma_get_cm_event(id->channel, &event) && event->event == RDMA_CM_EVENT_DISCONNECTED);
    return rdma_disconnect(id);
}
