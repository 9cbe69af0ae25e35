/* The benchmark's work on MPI. It mirrors measure/work.rs, library.rs and bare_shm.rs.
 *
 *   mpi CPU0 CPU1 work:size:count...
 *
 * Rank 0 prints a JSON sample for each task, after the last has been timed. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW = 64, CELLS = 1024, PACE_NS = 1000000, SETTLE_US = 20000, MATCHING_TAGS = 1000 };
enum { BULK_AT = 4096 };

struct task {
    char work[16];
    size_t size, count, timed;
    double line_ns[2];
    float *times;
};

static int rank, ranks, other;
static unsigned char *outgoing, *incoming;
static struct { _Alignas(64) _Atomic uint32_t stamp; } (*board)[CELLS];

static void require(int condition, const char *problem) {
    if (condition) return;
    fprintf(stderr, "%s\n", problem);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static inline uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static inline void relax(void) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static void share_board(void) {
    int place[2] = {getpid(), rank == 0 ? memfd_create("board", 0) : -1};
    size_t bytes = 2 * sizeof *board;
    require(rank != 0 || ftruncate(place[1], bytes) == 0, "cannot make the board");
    MPI_Bcast(place, 2, MPI_INT, 0, MPI_COMM_WORLD);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", place[0], place[1]);
    board = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
    require(board != MAP_FAILED, "cannot map the board");
}

static int by_value(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static double line_ns(void) {
    static uint32_t count;
    uint64_t batches[5];
    if (ranks > 2) return 0; /* The others would share the cores. */
    for (int batch = 0; batch < 5; batch++) {
        uint64_t start = now();
        for (int trip = 0; trip < 200; trip++) {
            size_t cell = count++ % CELLS;
            if (rank == 0) atomic_store_explicit(&board[0][cell].stamp, count, memory_order_release);
            while (atomic_load_explicit(&board[other][cell].stamp, memory_order_acquire) != count) relax();
            if (rank == 1) atomic_store_explicit(&board[1][cell].stamp, count, memory_order_release);
        }
        batches[batch] = now() - start;
    }
    qsort(batches, 5, sizeof *batches, by_value);
    return batches[2] / 400.0;
}

static inline int is_few_words(size_t size) { return size <= 32 && size % 8 == 0; }

static inline uint64_t pattern(size_t round) { return (unsigned char)round * 0x0101010101010101u; }

static inline void fill(unsigned char *payload, size_t size, size_t round) {
    if (!is_few_words(size)) memset(payload, round, size);
    else for (size_t i = 0; i < size / 8; i++) ((volatile uint64_t *)payload)[i] = pattern(round);
}

static inline void check(const unsigned char *payload, size_t size, size_t round) {
    if (is_few_words(size)) {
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

static void echo(size_t size, size_t count) {
    for (size_t round = 0; round < count; round++) {
        receive_one(size, 2 * round);
        send_one(size, 2 * round + 1);
    }
}

static void round_trips(size_t size, size_t count, float *times) {
    if (rank == 1) return echo(size, count + 1);
    uint64_t last = 0;
    for (size_t round = 0; round <= count; round++) {
        send_one(size, 2 * round);
        uint64_t stamp = now();
        if (round > 0) times[round - 1] = (stamp - last) / 2.0f;
        last = stamp;
        receive_one(size, 2 * round + 1);
    }
}

static void lone_round_trips(size_t size, size_t count, uint64_t pause_ns, float *times) {
    if (rank == 1) return echo(size, count);
    for (size_t round = 0; round < count; round++) {
        for (uint64_t due = now() + pause_ns; now() < due;) {}
        uint64_t start = now();
        send_one(size, 2 * round);
        receive_one(size, 2 * round + 1);
        times[round] = (now() - start) / 2.0f;
    }
}

static void one_window(size_t size, size_t first) {
    static MPI_Request requests[WINDOW];
    size_t stride = size ? size : 1;
    for (size_t i = 0; i < WINDOW; i++) {
        if (rank == 0) {
            fill(outgoing + i * stride, size, first + i);
            MPI_Isend(outgoing + i * stride, size, MPI_BYTE, 1, 1, MPI_COMM_WORLD, &requests[i]);
        } else {
            MPI_Irecv(incoming + i * stride, size, MPI_BYTE, 0, 1, MPI_COMM_WORLD, &requests[i]);
        }
    }
    MPI_Waitall(WINDOW, requests, MPI_STATUSES_IGNORE);
    for (size_t i = 0; rank == 1 && i < WINDOW; i++) check(incoming + i * stride, size, first + i);
}

static float stream(size_t size, size_t count, int is_windowed) {
    uint64_t start = now();
    for (size_t round = 0; round < count; round += is_windowed ? WINDOW : 1) {
        if (is_windowed) one_window(size, round);
        else if (rank == 0) send_one(size, round);
        else receive_one(size, round);
    }
    if (rank == 0) receive_one(0, 0);
    else send_one(0, 0);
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

static float matching(size_t posted, size_t count) {
    MPI_Request *requests = calloc(posted, sizeof *requests);
    uint64_t *values = calloc(posted, sizeof *values), state = 1, start = 0;
    for (size_t i = 0; i < posted; i++)
        MPI_Irecv(&values[i], 8, MPI_BYTE, 0, MATCHING_TAGS + i, MPI_COMM_WORLD, &requests[i]);
    for (size_t round = 0; round < 2 * count; round++) {
        if (round == count) start = now();
        state = state * 6364136223846793005u + 1;
        size_t i = (state >> 32) * posted >> 32;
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

static void measure(struct task *task) {
    size_t size = task->size, count = task->count, step = count < WINDOW ? count : WINDOW;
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
        task->timed = count;
        round_trips(size, count / 4 + 1, task->times);
        round_trips(size, count, task->times);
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
        stream(size, (count / 4 + step - 1) / step * step, is(task, "window"));
        task->times[0] = stream(size, count, is(task, "window"));
    }
}

static void print(const struct task *task) {
    printf("{\"work\":\"%s\",\"size\":%zu,\"line_ns\":[%.1f,%.1f],\"times_ns\":[", task->work, task->size,
           task->line_ns[0], task->line_ns[1]);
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
        require(sscanf(argv[3 + i], "%15[a-z]:%zu:%zu", task->work, &task->size, &task->count) == 3, "bad task");
        require(task->size <= INT32_MAX, "MPI_Send takes no more than 2 GiB");
        task->times = (float *)touched(task->count * sizeof(float));
        size_t need = is(task, "window") ? (task->size + 1) * WINDOW : task->size + BULK_AT;
        if (is(task, "column") || is(task, "strided")) need *= 2;
        if (group_work(task) >= 0) need = task->size * ranks;
        if (need > largest) largest = need;
    }
    outgoing = touched(largest);
    incoming = touched(largest);

    if (is(&tasks[0], "first")) {
        if (rank == 0) usleep(SETTLE_US);
        measure(&tasks[0]);
    }
    share_board();
    line_ns(); /* The first pass over the board pays for its pages. */
    for (int i = 0; i < count; i++) {
        tasks[i].line_ns[0] = line_ns();
        if (!is(&tasks[i], "first")) measure(&tasks[i]);
        MPI_Barrier(MPI_COMM_WORLD);
        tasks[i].line_ns[1] = line_ns();
    }
    for (int i = 0; rank == 0 && i < count; i++) print(&tasks[i]);
    fflush(stdout);
    return MPI_Finalize();
}
