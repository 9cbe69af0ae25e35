/* The dice, the digest and the datatypes of random.c. */

/* The dice fall alike on all ranks. */
static uint64_t dice, digest;
static const char *label;

static uint64_t mixed(uint64_t number) {
    number = (number + 0x9e3779b97f4a7c15u) * 0xbf58476d1ce4e5b9u;
    return number ^ number >> 29;
}

static int pick(int choices) { return ((dice = mixed(dice)) >> 20) % choices; }

static void note_number(int64_t number) { digest = mixed(digest ^ number); }

static void note(const void *bytes, size_t len) {
    for (size_t i = 0; i < len; i++) note_number(((const unsigned char *)bytes)[i]);
}

static int size_of(MPI_Datatype type) {
    int size;
    MPI_Type_size(type, &size);
    return size;
}

static int extent_of(MPI_Datatype type) {
    MPI_Aint start, extent;
    MPI_Type_get_extent(type, &start, &extent);
    return extent;
}

/* A committed type with some data, none of it twice or outside its extent. All of it is ints,
 * unless `is_mixed`. Its bounds go into the digest. */
static MPI_Datatype random_type(int depth, int is_mixed) {
    const MPI_Datatype basics[] = {MPI_INT, MPI_CHAR, MPI_DOUBLE, MPI_SHORT, MPI_C_DOUBLE_COMPLEX};
    MPI_Datatype made, whole, parts[3];
    if (depth == 0) return MPI_Type_dup(basics[is_mixed ? pick(LENGTH(basics)) : 0], &made), committed(made);

    int blocks = 1 + pick(3), len = 1 + pick(3), gap = pick(3), kind = pick(9), lens[3], places[3];
    MPI_Aint offsets[3], start, extent;
    for (int i = 0; i < 3; i++) parts[i] = random_type(i ? 0 : depth - 1, is_mixed);
    MPI_Datatype old = parts[0];
    for (int i = 0, end = 0, is_reversed = pick(2); i < blocks; i++) {
        int at = is_reversed ? blocks - 1 - i : i;
        lens[at] = 1 + pick(len), places[at] = end + pick(2), end = places[at] + len;
        offsets[at] = places[at] * (extent_of(old) > 16 ? extent_of(old) : 16);
    }
    int sizes[2] = {blocks + gap + 2, len + 2}, subsizes[2] = {blocks, len}, starts[2] = {gap, pick(2)};
    int ways[2] = {MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_BLOCK}, deals[2] = {1 + pick(2), MPI_DISTRIBUTE_DFLT_DARG};
    int grid[2] = {2, 2}, order = pick(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    if (kind == 0) MPI_Type_contiguous(len, old, &made);
    if (kind == 1) MPI_Type_vector(blocks, len, pick(2) ? len + gap : -len - gap, old, &made);
    if (kind == 2) MPI_Type_create_hvector_c(blocks, len, len * extent_of(old) + 16 * gap, old, &made);
    if (kind == 3) MPI_Type_indexed(blocks, lens, places, old, &made);
    if (kind == 4) MPI_Type_create_hindexed(blocks, lens, offsets, old, &made);
    if (kind == 5) MPI_Type_create_indexed_block(blocks, len, places, old, &made);
    if (kind == 6) MPI_Type_create_subarray(2, sizes, subsizes, starts, order, old, &made);
    if (kind == 7) MPI_Type_create_darray(4, pick(4), 2, sizes, ways, deals, grid, order, old, &made);
    if (kind == 8) MPI_Type_create_struct(blocks, lens, offsets, parts, &made);
    /* MPICH lets a struct's other members widen the bounds of a resized one, and the standard does not. */
    if (kind != 8) MPI_Type_get_extent(made, &start, &extent), note_number(start), note_number(extent);
    MPI_Type_get_true_extent(made, &start, &extent);
    note_number(start), note_number(extent), note_number(size_of(made));

    MPI_Aint shift = -start;
    MPI_Type_create_hindexed_block(1, 1, &shift, made, &whole);
    MPI_Type_free(&made);
    MPI_Type_create_resized(whole, 0, extent + 4 * pick(2), &made);
    MPI_Type_free(&whole);
    for (int i = 0; i < 3; i++) MPI_Type_free(&parts[i]);
    return committed(made);
}
