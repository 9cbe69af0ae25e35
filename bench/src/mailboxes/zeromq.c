/* Request and reply through ZeroMQ: zeromq client|server ADDRESS pinned|unpinned SIZE COUNT */
#define _GNU_SOURCE
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <zmq.h>

static void require(int condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "zeromq: %s: %s\n", what, zmq_strerror(zmq_errno()));
        exit(1);
    }
}

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

/* Reads all of a message, where ZeroMQ has it. */
static void receive(void *socket, size_t size, uint64_t round) {
    zmq_msg_t message;
    zmq_msg_init(&message);
    require(zmq_msg_recv(&message, socket, 0) == (int)size, "receiving");
    const char *bytes = zmq_msg_data(&message);
    uint64_t word, wrong = 0;
    for (size_t at = 0; at + sizeof word <= size; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        wrong |= word ^ round;
    }
    require(wrong == 0, "a payload arrived changed");
    zmq_msg_close(&message);
}

/* Writes all of a message, where ZeroMQ will send it from. */
static void send(void *socket, size_t size, uint64_t round) {
    zmq_msg_t message;
    require(zmq_msg_init_size(&message, size) == 0, "making a message");
    char *bytes = zmq_msg_data(&message);
    for (size_t at = 0; at + sizeof round <= size; at += sizeof round)
        memcpy(bytes + at, &round, sizeof round);
    require(zmq_msg_send(&message, socket, 0) == (int)size, "sending");
}

int main(int argc, char **argv) {
    require(argc == 6, "it takes five arguments");
    int is_client = strcmp(argv[1], "client") == 0;
    size_t size = strtoull(argv[4], NULL, 10);
    uint64_t count = strtoull(argv[5], NULL, 10), warm_up = count / 4;
    if (strcmp(argv[3], "unpinned") == 0) {
        cpu_set_t all;
        memset(&all, 0xff, sizeof all);
        require(sched_setaffinity(0, sizeof all, &all) == 0, "unpinning");
    }
    void *context = zmq_ctx_new();
    void *socket = zmq_socket(context, is_client ? ZMQ_REQ : ZMQ_REP);
    require((is_client ? zmq_connect : zmq_bind)(socket, argv[2]) == 0, argv[2]);
    if (!is_client) {
        char address[256];
        size_t length = sizeof address;
        zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, address, &length);
        puts(address);
        fflush(stdout);
    }
    double start = 0;
    for (uint64_t round = 0; round < warm_up + count; round++) {
        if (round == warm_up) start = now_ns();
        if (!is_client) receive(socket, size, round);
        send(socket, size, round);
        if (is_client) receive(socket, size, round);
    }
    if (is_client) printf("%.1f\n", (now_ns() - start) / count);
    zmq_close(socket);
    return zmq_ctx_term(context) != 0;
}
