/* The benchmark's work on MPI. It mirrors measure/work.rs, library.rs and queues.rs.
 *
 *   mpi CPU0 CPU1 work:size:offset:count...
 *
 * Rank 0 prints a JSON sample for each task, after the last has been timed. */
#include "line.c"
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>

enum { WINDOW = 64, FLOOD = 640, PACE_NS = 1000000, SETTLE_US = 20000, MATCHING_TAGS = 1000 };
enum { BULK_AT = 4096 };

struct task {
    char work[16];
    size_t size, offset, count, timed;
    double line_ns[2];
    float *times;
};

static int rank, ranks, other;
static unsigned char *outgoing, *incoming;

static void require(int condition, const char *problem) {
    if (condition) return;
    fprintf(stderr, "%s\n", problem);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void share_board(void) {
    int place[2] = {getpid(), rank == 0 ? make_board() : -1};
    MPI_Bcast(place, 2, MPI_INT, 0, MPI_COMM_WORLD);
    require(rank > 1 || map_board(place[0], place[1]), "cannot map the board");
}

static inline int is_few_words(const void *start, size_t size) { return size <= 32 && (size | (size_t)start) % 8 == 0; }

static inline uint64_t pattern(size_t round) { return (unsigned char)round * 0x0101010101010101u; }

static inline void fill(unsigned char *payload, size_t size, size_t round) {
    if (!is_few_words(payload, size)) memset(payload, round, size);
    else for (size_t i = 0; i < size / 8; i++) ((volatile uint64_t *)payload)[i] = pattern(round);
}

static inline void check(const unsigned char *payload, size_t size, size_t round) {
    if (is_few_words(payload, size)) {
        for (size_t i = 0; i < size / 8; i++)
            require(((const volatile uint64_t *)payload)[i] == pattern(round), "a payload arrived damaged");
        return;
    }
    int is_whole = !memchr(payload, (unsigned char)(round - 1), size);
    require(is_whole && (size == 0 || payload[size - 1] == (unsigned char)round), "a payload arrived damaged");
}

static inline void send_one(size_t size, size_t round) {
    fill(outgoing, size, round);
    MPI_Send(outgoing, size, MPI_BYTE, other, 1, MPI_COMM_WORLD);
}

static inline void receive_one(size_t size, size_t round) {
    MPI_Recv(incoming, size, MPI_BYTE, other, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    check(incoming, size, round);
}

/* The calls that a round trip is made by. */
enum calls { PLAIN, WILDCARD, SYNCHRONOUS, PROBE };
#define SPECIALISED static inline __attribute__((always_inline))

SPECIALISED void send_by(enum calls calls, size_t size, size_t round) {
    if (calls != SYNCHRONOUS) return send_one(size, round);
    fill(outgoing, size, round);
    MPI_Ssend(outgoing, size, MPI_BYTE, other, 1, MPI_COMM_WORLD);
}

SPECIALISED void receive_by(enum calls calls, size_t size, size_t round) {
    if (calls == PROBE) {
        MPI_Status status;
        int len;
        MPI_Probe(other, 1, MPI_COMM_WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &len);
        size = len;
    }
    if (calls != WILDCARD) return receive_one(size, round);
    MPI_Recv(incoming, size, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    check(incoming, size, round);
}

SPECIALISED void echo(enum calls calls, size_t size, size_t count) {
    for (size_t round = 0; round < count; round++) {
        receive_by(calls, size, 2 * round);
        send_by(calls, size, 2 * round + 1);
    }
}

SPECIALISED void round_trips(enum calls calls, size_t size, size_t count, float *times) {
    if (rank == 1) return echo(calls, size, count + 1);
    uint64_t last = 0;
    for (size_t round = 0; round <= count; round++) {
        send_by(calls, size, 2 * round);
        uint64_t stamp = now();
        if (round > 0) times[round - 1] = (stamp - last) / 2.0f;
        last = stamp;
        receive_by(calls, size, 2 * round + 1);
    }
}

static void lone_round_trips(size_t size, size_t count, uint64_t pause_ns, float *times) {
    if (rank == 1) return echo(PLAIN, size, count);
    for (size_t round = 0; round < count; round++) {
        for (uint64_t due = now() + pause_ns; now() < due;) {}
        uint64_t start = now();
        send_one(size, 2 * round);
        receive_one(size, 2 * round + 1);
        times[round] = (now() - start) / 2.0f;
    }
}

static void one_window(size_t size, size_t window, size_t first) {
    static MPI_Request requests[FLOOD];
    size_t stride = size ? size : 1;
    for (size_t i = 0; i < window; i++) {
        if (rank == 0) {
            fill(outgoing + i * stride, size, first + i);
            MPI_Isend(outgoing + i * stride, size, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &requests[i]);
        } else {
            MPI_Irecv(incoming + i * stride, size, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &requests[i]);
        }
    }
    MPI_Waitall(window, requests, MPI_STATUSES_IGNORE);
    for (size_t i = 0; rank == 1 && i < window; i++) check(incoming + i * stride, size, first + i);
}

static float stream(size_t size, size_t count, size_t window) {
    uint64_t start = now();
    for (size_t round = 0; round < count; round += window) {
        if (window > 1) one_window(size, window, round);
        else if (rank == 0) send_one(size, round);
        else receive_one(size, round);
    }
    if (rank == 0) receive_one(0, 0);
    else send_one(0, 0);
    return (float)(now() - start) / count;
}

static float exchanges(size_t size, size_t count) {
    uint64_t start = now();
    for (size_t round = 0; round < count; round++) {
        MPI_Request requests[2];
        fill(outgoing, size, round);
        MPI_Irecv(incoming, size, MPI_BYTE, other, 1, MPI_COMM_WORLD, &requests[0]);
        MPI_Isend(outgoing, size, MPI_BYTE, other, 1, MPI_COMM_WORLD, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        check(incoming, size, round);
    }
    return (float)(now() - start) / count;
}

/* An empty message ends a transfer, and one of a single byte the last. */
static void beside_bulk(size_t size, size_t count, float *times) {
    for (size_t timed = 0, is_last = 0; !is_last;) {
        MPI_Request bulk;
        MPI_Status status;
        int len, is_done = 0;
        if (rank == 1) {
            MPI_Irecv(incoming + BULK_AT, size, MPI_BYTE, 0, 2, MPI_COMM_WORLD, &bulk);
            for (size_t round = 0;; round++) {
                MPI_Recv(incoming, 8, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &status);
                MPI_Get_count(&status, MPI_BYTE, &len);
                if (len < 8) break;
                send_one(8, round);
            }
            is_last = len;
            MPI_Wait(&bulk, MPI_STATUS_IGNORE);
            send_one(0, 0);
            continue;
        }
        MPI_Isend(outgoing + BULK_AT, size, MPI_BYTE, 1, 2, MPI_COMM_WORLD, &bulk);
        for (size_t round = 0; !is_done; round++) {
            uint64_t start = now();
            send_one(8, round);
            receive_one(8, round);
            if (timed < count) times[timed++] = (now() - start) / 2.0f;
            MPI_Test(&bulk, &is_done, MPI_STATUS_IGNORE);
        }
        send_one(is_last = timed == count, 0);
        receive_one(0, 0);
    }
}

static inline size_t pick(uint64_t *state, size_t among) {
    *state = *state * 6364136223846793005u + 1;
    return (*state >> 32) * among >> 32;
}

static float matching(size_t posted, size_t count) {
    MPI_Request *requests = calloc(posted, sizeof *requests);
    uint64_t *values = calloc(posted, sizeof *values), state = 1, start = 0;
    for (size_t i = 0; i < posted; i++)
        MPI_Irecv(&values[i], 8, MPI_BYTE, 0, MATCHING_TAGS + i, MPI_COMM_WORLD, &requests[i]);
    for (size_t round = 0, warm = count / 4 + 1; round < warm + count; round++) {
        if (round == warm) start = now();
        size_t i = pick(&state, posted);
        MPI_Send(&state, 8, MPI_BYTE, 0, MATCHING_TAGS + i, MPI_COMM_WORLD);
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
        require(values[i] == state, "a message matched the wrong receive");
        MPI_Irecv(&values[i], 8, MPI_BYTE, 0, MATCHING_TAGS + i, MPI_COMM_WORLD, &requests[i]);
    }
    float mean = (float)(now() - start) / count;
    for (size_t i = 0; i < posted; i++) MPI_Send(&state, 8, MPI_BYTE, 0, MATCHING_TAGS + i, MPI_COMM_WORLD);
    MPI_Waitall(posted, requests, MPI_STATUSES_IGNORE);
    free(requests);
    free(values);
    return mean;
}

static void receive_queued(uint64_t i, MPI_Request *send) {
    uint64_t value = -1;
    MPI_Recv(&value, 8, MPI_BYTE, 0, MATCHING_TAGS + i, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(send, MPI_STATUS_IGNORE);
    require(value == i, "a receive matched the wrong message");
}

/* A blocking send to self may wait for its receive. */
static float unexpected(size_t queued, size_t count) {
    MPI_Request *sends = calloc(queued, sizeof *sends);
    uint64_t *values = calloc(queued, sizeof *values), state = 1, start = 0;
    for (size_t i = 0; i < queued; i++) {
        values[i] = i;
        MPI_Isend(&values[i], 8, MPI_BYTE, 0, MATCHING_TAGS + i, MPI_COMM_WORLD, &sends[i]);
    }
    for (size_t round = 0, warm = count / 4 + 1; round < warm + count; round++) {
        if (round == warm) start = now();
        size_t i = pick(&state, queued);
        receive_queued(i, &sends[i]);
        MPI_Isend(&values[i], 8, MPI_BYTE, 0, MATCHING_TAGS + i, MPI_COMM_WORLD, &sends[i]);
    }
    float mean = (float)(now() - start) / count;
    for (size_t i = 0; i < queued; i++) receive_queued(i, &sends[i]);
    free(sends);
    free(values);
    return mean;
}

/* Every other `run` bytes of the buffers. Only each message's ends are written and checked. */
static void strided_round_trips(size_t size, size_t run, size_t count, float *times) {
    MPI_Datatype type;
    size_t runs = size > run ? size / run : 1, last = 2 * run * runs - run - 1;
    MPI_Type_vector(runs, run, 2 * run, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    for (size_t round = 0, warm = count / 4 + 1; round < warm + count; round++) {
        uint64_t start = now();
        outgoing[0] = outgoing[last] = round;
        if (rank == 0) MPI_Send(outgoing, 1, type, other, 1, MPI_COMM_WORLD);
        MPI_Recv(incoming, 1, type, other, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(outgoing, 1, type, other, 1, MPI_COMM_WORLD);
        require(incoming[0] == outgoing[0] && incoming[last] == outgoing[0], "a payload arrived damaged");
        if (round >= warm) times[round - warm] = (now() - start) / 2.0f;
    }
    MPI_Type_free(&type);
}

struct talker { pthread_t thread; int tag; size_t count; };

static void *talk(void *argument) {
    const struct talker *talker = argument;
    for (uint64_t round = 0, heard; round < talker->count; round++) {
        if (rank == 0) MPI_Send(&round, 8, MPI_BYTE, other, talker->tag, MPI_COMM_WORLD);
        MPI_Recv(&heard, 8, MPI_BYTE, other, talker->tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (rank == 1) MPI_Send(&round, 8, MPI_BYTE, other, talker->tag, MPI_COMM_WORLD);
        require(heard == round, "a payload arrived damaged");
    }
    return NULL;
}

static float threads(size_t number, size_t count) {
    struct talker *talkers = calloc(number, sizeof *talkers);
    uint64_t start = now();
    for (size_t i = 0; i < number; i++) {
        talkers[i] = (struct talker){.tag = i, .count = count};
        require(pthread_create(&talkers[i].thread, NULL, talk, &talkers[i]) == 0, "cannot start a thread");
    }
    for (size_t i = 0; i < number; i++) pthread_join(talkers[i].thread, NULL);
    free(talkers);
    return (float)(now() - start) / (2 * number * count);
}

static int is(const struct task *task, const char *work) { return strcmp(task->work, work) == 0; }

#include "groups.c"
#include "segments.c"

static size_t window_of(const struct task *task) {
    return is(task, "window") ? WINDOW : is(task, "flood") ? FLOOD : 1;
}

SPECIALISED void latency(enum calls calls, struct task *task) {
    task->timed = task->count;
    round_trips(calls, task->size, task->count / 4 + 1, task->times);
    round_trips(calls, task->size, task->count, task->times);
}

static void measure(struct task *task) {
    size_t size = task->size, count = task->count, window = window_of(task);
    task->timed = is(task, "paced") || is(task, "beside") ? count : 1;
    if (is(task, "column") || is(task, "strided")) {
        strided_round_trips(size, is(task, "column") ? 8 : 256, task->timed = count, task->times);
    } else if (is(task, "threads")) {
        task->times[0] = threads(size ? size : 1, count);
    } else if (is(task, "first")) {
        lone_round_trips(size, 1, 0, task->times);
    } else if (is(task, "paced")) {
        lone_round_trips(size, count, PACE_NS, task->times);
    } else if (is(task, "latency") || is(task, "locked")) {
        latency(PLAIN, task);
    } else if (is(task, "wildcard") || is(task, "mail")) {
        latency(WILDCARD, task);
    } else if (is(task, "synchronous")) {
        latency(SYNCHRONOUS, task);
    } else if (is(task, "probe")) {
        latency(PROBE, task);
    } else if (is(task, "exchange")) {
        exchanges(size, count / 4 + 1);
        task->times[0] = exchanges(size, count);
    } else if (is(task, "unexpected")) {
        if (rank == 0) task->times[0] = unexpected(size ? size : 1, count);
    } else if (is(task, "beside")) {
        beside_bulk(size, count / 4 + 1, task->times);
        beside_bulk(size, count, task->times);
    } else if (is(task, "matching")) {
        if (rank == 0) task->times[0] = matching(size ? size : 1, count);
    } else if (window_work(task) >= 0) {
        task->times[0] = on_window(window_work(task), size, count);
    } else if (group_work(task) >= 0) {
        group_rounds(group_work(task), size, count / 4 + 1);
        task->times[0] = group_rounds(group_work(task), size, count);
    } else {
        stream(size, (count / 4 + window) / window * window, window);
        task->times[0] = stream(size, count, window);
    }
}

static void print(const struct task *task) {
    printf("{\"work\":\"%s\",\"size\":%zu,\"offset\":%zu,\"line_ns\":[%.1f,%.1f],\"times_ns\":[",
           task->work, task->size, task->offset, task->line_ns[0], task->line_ns[1]);
    for (size_t i = 0; i < task->timed; i++) printf(i ? ",%.1f" : "%.1f", task->times[i]);
    puts("]}");
}

static unsigned char *touched(size_t bytes) {
    bytes = (bytes / 4096 + 1) * 4096;
    unsigned char *memory = aligned_alloc(4096, bytes);
    require(memory != NULL, "out of memory");
    return memset(memory, 1, bytes);
}

int main(int argc, char **argv) {
    int is_threaded = strncmp(argv[3], "locked", 6) == 0 || strncmp(argv[3], "threads", 7) == 0, level;
    MPI_Init_thread(&argc, &argv, is_threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    require(!is_threaded || level == MPI_THREAD_MULTIPLE, "this MPI has no MPI_THREAD_MULTIPLE");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    other = 1 - rank;
    /* Test hosts share their CPUs, which an MPI's own binding cannot know. */
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(atoi(argv[1 + rank % 2]), &cpus);
    require(sched_setaffinity(0, sizeof cpus, &cpus) == 0, "cannot pin the rank");
    if (strncmp(argv[3], "startup", 7) == 0) {
        MPI_Sendrecv(NULL, 0, MPI_BYTE, other, 0, NULL, 0, MPI_BYTE, other, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        return MPI_Finalize();
    }

    int count = argc - 3;
    struct task *tasks = calloc(count, sizeof *tasks);
    size_t largest = 0;
    for (int i = 0; i < count; i++) {
        struct task *task = &tasks[i];
        int fields = sscanf(argv[3 + i], "%15[a-z]:%zu:%zu:%zu", task->work, &task->size, &task->offset, &task->count);
        require(fields == 4, "bad task");
        require(task->size <= INT32_MAX, "MPI_Send takes no more than 2 GiB");
        task->times = (float *)touched(task->count * sizeof(float));
        size_t need = (task->size + 1) * window_of(task) + BULK_AT;
        if (is(task, "column") || is(task, "strided")) need *= 2;
        if (group_work(task) >= 0) need = task->size * ranks;
        if (need + task->offset > largest) largest = need + task->offset;
    }
    outgoing = touched(largest);
    incoming = touched(largest);

    if (is(&tasks[0], "first")) {
        if (rank == 0) usleep(SETTLE_US);
        measure(&tasks[0]);
    }
    share_board();
    line_ns(rank); /* The first pass over the board pays for its pages. */
    for (int i = 0; i < count; i++) {
        tasks[i].line_ns[0] = line_ns(rank);
        outgoing += tasks[i].offset, incoming += tasks[i].offset;
        if (!is(&tasks[i], "first")) measure(&tasks[i]);
        outgoing -= tasks[i].offset, incoming -= tasks[i].offset;
        MPI_Barrier(MPI_COMM_WORLD);
        tasks[i].line_ns[1] = line_ns(rank);
    }
    for (int i = 0; rank == 0 && i < count; i++) print(&tasks[i]);
    fflush(stdout);
    return MPI_Finalize();
}
