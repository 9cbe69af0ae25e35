/* A random MPI program: random SEED STEPS. Each rank prints a line for each step, with a digest of
 * what it was given, and after a "~" any result that rounding may change. */
#include "check.h"
#include "random_types.h"

enum { MOST_RANKS = 8, COMMS = 6, ROOM = 1 << 23 };
static MPI_Comm comms[COMMS];
static unsigned char *out, *in;
static uint64_t salt;
static double rounded;

/* The step's communicator, and its ranks. */
static MPI_Comm comm;
static int rank, local, peers, is_inter;

static int amount(void) { return pick(5) ? pick(12) : pick(6) ? pick(700) : pick(40000); }

/* Fills the start of both buffers with this rank's own noise. */
static void fill(size_t bytes) {
    CHECK(bytes <= ROOM);
    for (size_t i = 0; i < bytes; i++) out[i] = (salt = mixed(salt)), in[i] = salt >> 8;
}

/* Makes a collective call in one of its three forms. */
#define IN_ANY_FORM(Name, name, ...)                                              \
    do {                                                                          \
        MPI_Request request = MPI_REQUEST_NULL;                                   \
        int form = pick(3);                                                       \
        if (form == 0) MPI_##Name(__VA_ARGS__, comm);                             \
        if (form == 1) MPI_I##name(__VA_ARGS__, comm, &request);                  \
        if (form == 2) MPI_##Name##_init(__VA_ARGS__, comm, MPI_INFO_NULL, &request), MPI_Start(&request); \
        MPI_Wait(&request, IGNORE);                                               \
        if (form == 2) MPI_Request_free(&request);                                \
        label = #Name;                                                            \
    } while (0)

/* Tells the two groups of an inter-communicator apart. */
static int is_on_first_side(void) {
    int zero = 0, own_leader, remote_leader;
    MPI_Group world, own, remote;
    MPI_Comm_group(WORLD, &world), MPI_Comm_group(comm, &own), MPI_Comm_remote_group(comm, &remote);
    MPI_Group_translate_ranks(own, 1, &zero, world, &own_leader);
    MPI_Group_translate_ranks(remote, 1, &zero, world, &remote_leader);
    MPI_Group_free(&world), MPI_Group_free(&own), MPI_Group_free(&remote);
    return own_leader < remote_leader;
}

/* A root's rank as this rank must name it. */
static int pick_root(void) {
    int side = pick(2), draw = pick(1 << 20);
    if (!is_inter || is_on_first_side() != side) return draw % peers;
    return draw % local == rank ? MPI_ROOT : MPI_PROC_NULL;
}

/* Places blocks of these counts in reverse order, with gaps. */
static void scatter_places(const int *counts, int *places, int blocks) {
    for (int i = blocks - 1, end = 0; i >= 0; i--) places[i] = end + i % 2, end = places[i] + counts[i];
}

static void move_data(void) {
    MPI_Datatype type = random_type(pick(4), 0);
    int extent = extent_of(type), count = 1 + amount() * 4 / extent, root = pick_root(), kind = pick(10);
    int is_in_place = !pick(3) && !is_inter, is_root = is_inter ? root == MPI_ROOT : root == rank;
    /* One side may see the same signature as plain ints. */
    int is_plain = pick(2), scale = is_plain ? size_of(type) / (int)sizeof(int) : 1, noise = pick(99);
    MPI_Datatype other = is_plain ? MPI_INT : type, types[MOST_RANKS], others[MOST_RANKS];
    int counts[MOST_RANKS], places[MOST_RANKS], pairs[MOST_RANKS], pair_places[MOST_RANKS];
    int scaled[MOST_RANKS], scaled_places[MOST_RANKS], own = (rank + noise) % 3 * count / 2;
    for (int i = 0; i < peers; i++) {
        counts[i] = (i + noise) % 3 * count / 2;
        pairs[i] = (i + rank + noise) % 3 * count / 2;
        scaled[i] = pairs[i] * scale, types[i] = type, others[i] = other;
    }
    scatter_places(counts, places, peers), scatter_places(pairs, pair_places, peers);
    scatter_places(scaled, scaled_places, peers);
    size_t bytes = (size_t)(count + 1) * peers * extent;
    fill(bytes);
    void *source = is_in_place ? MPI_IN_PLACE : out, *root_source = is_root ? source : out;
    void *root_target = is_in_place && is_root ? MPI_IN_PLACE : in;
    if (kind == 0) IN_ANY_FORM(Bcast, bcast, in, rank % 2 ? count * scale : count, rank % 2 ? other : type, root);
    if (kind == 1) IN_ANY_FORM(Gather, gather, root_source, count * scale, other, in, count, type, root);
    if (kind == 2) IN_ANY_FORM(Gatherv, gatherv, root_source, own * scale, other, in, counts, places, type, root);
    if (kind == 3) IN_ANY_FORM(Scatter, scatter, out, count, type, root_target, count * scale, other, root);
    if (kind == 4) IN_ANY_FORM(Scatterv, scatterv, out, counts, places, type, root_target, own * scale, other, root);
    if (kind == 5) IN_ANY_FORM(Allgather, allgather, source, count * scale, other, in, count, type);
    if (kind == 6) IN_ANY_FORM(Allgatherv, allgatherv, source, own * scale, other, in, counts, places, type);
    if (kind == 7) IN_ANY_FORM(Alltoall, alltoall, source, count * scale, other, in, count, type);
    if (kind == 8) IN_ANY_FORM(Alltoallv, alltoallv, source, scaled, scaled_places, other, in, pairs, pair_places, type);
    if (kind == 9) {
        for (int i = 0; i < peers; i++) pair_places[i] *= extent, scaled_places[i] *= extent_of(other);
        IN_ANY_FORM(Alltoallw, alltoallw, source, scaled, scaled_places, others, in, pairs, pair_places, types);
    }
    note(in, bytes);
    MPI_Type_free(&type);
}

/* Composes maps x -> ax + b, which do not commute. An item is a, a gap or none, and b. */
static void compose(void *left, void *right, int *count, MPI_Datatype *type) {
    int words = extent_of(*type) / sizeof(unsigned), b = words - 1;
    for (unsigned *f = left, *g = right, *end = g + *count * words; g < end; f += words, g += words)
        g[b] += g[0] * f[b], g[0] *= f[0];
}

typedef struct { double value; int index; } double_int;

static void combine_data(void) {
    const MPI_Op exact[] = {MPI_SUM, MPI_MIN, MPI_MAX, MPI_PROD, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR};
    const MPI_Datatype integers[] = {MPI_INT, MPI_UNSIGNED_SHORT, MPI_INT64_T, MPI_UINT8_T, MPI_SIGNED_CHAR, MPI_UNSIGNED_LONG};
    enum { INTEGERS, DOUBLES, LONG_DOUBLES, COMPLEXES, PAIRS, MAPS } family = pick(9);
    if (family > MAPS) family = family % 2 ? INTEGERS : MAPS;
    MPI_Op op = exact[pick(family == INTEGERS ? 10 : 4)];
    MPI_Datatype type = integers[pick(LENGTH(integers))];
    if (family == DOUBLES) type = MPI_DOUBLE;
    if (family == LONG_DOUBLES) type = MPI_LONG_DOUBLE;
    if (family == COMPLEXES) type = MPI_C_DOUBLE_COMPLEX, op = pick(2) ? MPI_SUM : MPI_PROD;
    if (family == PAIRS) type = MPI_DOUBLE_INT, op = pick(2) ? MPI_MINLOC : MPI_MAXLOC;
    if (family == MAPS) MPI_Type_vector(2, 1, 1 + pick(2), MPI_UNSIGNED, &type), MPI_Type_commit(&type), MPI_Op_create(compose, 0, &op);

    int share = 1 + amount() / 8, count = share * local * (is_inter ? peers : 1), root = pick_root();
    int kind = pick(is_inter ? 4 : 6), is_in_place = !pick(3) && !is_inter, shares[MOST_RANKS], got = count;
    size_t bytes = (size_t)count * extent_of(type);
    fill(bytes);
    for (unsigned char *buffer = out; buffer; buffer = buffer == out ? in : NULL)
        for (int i = 0; i < count * (family == COMPLEXES ? 2 : 1); i++) {
            double value = 0.5 + (salt = mixed(salt)) % 1000 / 777.0;
            if (family == DOUBLES || family == COMPLEXES) ((double *)buffer)[i] = value;
            if (family == LONG_DOUBLES) ((long double *)buffer)[i] = value;
            if (family == PAIRS) ((double_int *)buffer)[i] = (double_int){salt % 3, salt >> 40};
            /* With one rank, a logical operator may or may not turn its operand into 0 or 1. */
            if (family == INTEGERS && (op == MPI_LAND || op == MPI_LOR || op == MPI_LXOR))
                memset(buffer + i * size_of(type), 0, size_of(type)), buffer[i * size_of(type)] = salt & 1;
        }
    for (int i = 0; i < local; i++) shares[i] = count / local + (i == 0 ? local - 1 : -1);
    void *source = is_in_place ? MPI_IN_PLACE : out;
    if (kind == 0) IN_ANY_FORM(Reduce, reduce, root == rank ? source : out, in, count, type, op, root);
    if (kind == 1) IN_ANY_FORM(Allreduce, allreduce, source, in, count, type, op);
    if (kind == 2) IN_ANY_FORM(Reduce_scatter, reduce_scatter, source, in, shares, type, op);
    if (kind == 3) IN_ANY_FORM(Reduce_scatter_block, reduce_scatter_block, source, in, count / local, type, op);
    if (kind == 4) IN_ANY_FORM(Scan, scan, source, in, count, type, op);
    if (kind == 5) IN_ANY_FORM(Exscan, exscan, source, in, count, type, op);
    if (kind == 2 || kind == 3) got = kind == 2 ? shares[rank] : count / local;
    if (kind == 5 && rank == 0) got = 0;

    if (family == INTEGERS || family == MAPS) note(in, (size_t)got * extent_of(type));
    for (int i = 0; i < got * (family == COMPLEXES ? 2 : 1); i++) {
        double value = family == LONG_DOUBLES ? ((long double *)in)[i] : ((double *)in)[i];
        if (family == PAIRS) note_number(((double_int *)in)[i].value), note_number(((double_int *)in)[i].index);
        else if (family != INTEGERS && family != MAPS) rounded += (1 + i % 7) * (value < 0 ? -value : value);
    }
    if (family == MAPS) MPI_Type_free(&type), MPI_Op_free(&op);
}

/* A burst of messages within the communicator, some shorter than their receives. */
static void pass_messages(void) {
    enum { MOST = 12 };
    MPI_Datatype type = random_type(pick(4), 1);
    MPI_Request requests[2 * MOST];
    MPI_Status statuses[2 * MOST], status;
    int extent = extent_of(type), room = 2 + amount() * 8 / extent, posted = 0, way = pick(3), is_receive[2 * MOST];
    label = "messages";
    fill((size_t)MOST * room * extent);
    for (int i = 0, messages = is_inter ? 0 : 1 + pick(MOST); i < messages; i++) {
        int from = pick(local), to = pick(local), tag = pick(3), count = pick(room + 1), is_wild = pick(2);
        __typeof__(MPI_Isend) *start = pick(3) ? MPI_Isend : MPI_Issend;
        size_t at = (size_t)i * room * extent;
        if (rank == from) start(out + at, count, type, to, tag, comm, &requests[posted]), is_receive[posted++] = 0;
        if (rank == to) MPI_Irecv(in + at, room, type, from, is_wild ? MPI_ANY_TAG : tag, comm, &requests[posted]), is_receive[posted++] = 1;
    }
    if (way == 0) MPI_Waitall(posted, requests, statuses);
    for (int i = 0, index; way == 1 && i < posted; i++) MPI_Waitany(posted, requests, &index, &status), statuses[index] = status;
    for (int is_done = way != 2; !is_done;) MPI_Testall(posted, requests, &is_done, statuses);
    for (int i = 0; i < posted; i++) {
        if (!is_receive[i]) continue;
        note_number(statuses[i].MPI_SOURCE), note_number(statuses[i].MPI_TAG);
        note_number(count_of(&statuses[i], type));
    }
    note(in, (size_t)MOST * room * extent);
    MPI_Type_free(&type);
}

static void talk_to_neighbours(void) {
    int axes = 1 + pick(3), lens[3] = {0}, periods[3] = {pick(2), pick(2), pick(2)}, count = 1 + pick(300);
    MPI_Comm parent = is_inter ? MPI_COMM_SELF : comm;
    MPI_Dims_create(is_inter ? 1 : local, axes, lens);
    MPI_Cart_create(parent, axes, lens, periods, 0, &comm);
    fill(6 * count * sizeof(int));
    if (pick(2)) IN_ANY_FORM(Neighbor_alltoall, neighbor_alltoall, out, count, MPI_INT, in, count, MPI_INT);
    else IN_ANY_FORM(Neighbor_allgather, neighbor_allgather, out, count, MPI_INT, in, count, MPI_INT);
    note(lens, sizeof lens), note(in, 6 * count * sizeof(int));
    MPI_Comm_free(&comm);
}

/* Replaces one of the communicators by a new one that every rank is in. */
static void make_communicator(void) {
    MPI_Comm made, half;
    MPI_Request request;
    int slot = 1 + pick(COMMS - 1), kind = pick(4), colours = 1 + pick(3), cut = 1 + pick(ranks > 1 ? ranks - 1 : 1);
    uint64_t own = mixed(pick(1 << 20) + me);
    label = "communicator";
    if (kind == 0) MPI_Comm_idup(comm, &made, &request), MPI_Wait(&request, IGNORE);
    else if (kind == 1 && ranks > 1) {
        MPI_Comm_split(WORLD, me < cut, me, &half);
        MPI_Intercomm_create(half, 0, WORLD, me < cut ? cut : 0, 5, &made);
        MPI_Comm_free(&half);
    } else if (is_inter) {
        MPI_Comm_split(comm, 0, own % 3, &half);
        MPI_Intercomm_merge(half, is_on_first_side() == cut % 2, &made);
        MPI_Comm_free(&half);
    } else MPI_Comm_split(comm, own % colours, own >> 62, &made);
    MPI_Comm_free(&comms[slot]);
    comms[slot] = made;
    MPI_Comm_rank(made, &rank), MPI_Comm_size(made, &local);
    note_number(rank), note_number(local);
}

int main(int argc, char **argv) {
    begin();
    CHECK(argc == 3 && ranks <= MOST_RANKS);
    out = malloc(ROOM), in = malloc(ROOM);
    for (int i = 0; i < COMMS; i++) MPI_Comm_dup(WORLD, &comms[i]);
    void (*const kinds[])(void) = {move_data, move_data, move_data, combine_data, combine_data, combine_data,
                                   pass_messages, pass_messages, talk_to_neighbours, make_communicator};
    for (int step = 0; step < atoi(argv[2]); step++) {
        dice = mixed(atoi(argv[1])) + step, salt = mixed(dice + me), digest = 0, rounded = 0;
        dice = mixed(dice);
        comm = comms[pick(COMMS)];
        MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &local), MPI_Comm_test_inter(comm, &is_inter);
        peers = local;
        if (is_inter) MPI_Comm_remote_size(comm, &peers);
        kinds[pick(LENGTH(kinds))]();
        printf("step %04d rank %d %s%s %016llx ~ %.17g\n", step, me, label, is_inter ? " between groups" : "",
               (unsigned long long)digest, rounded);
        fflush(stdout);
    }
    return MPI_Finalize();
}
