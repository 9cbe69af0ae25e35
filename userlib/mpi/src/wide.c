/* Arithmetic on the number types that Rust lacks. Data may be unaligned, so it moves by memcpy. */
#include <float.h>
#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

_Static_assert(sizeof(long double) == 16, "the table of datatypes takes long double for 16 bytes");

#if LDBL_MANT_DIG == 113
typedef long double quad;
#else
typedef __float128 quad;
#endif

void unisono_mpi_convert_long_double(unsigned char *number, bool is_export) {
    union { long double own; quad external; } from, to;
    memcpy(&from, number, sizeof from);
    memset(&to, 0, sizeof to);
    if (is_export) to.external = from.own;
    else to.own = from.external;
    memcpy(number, &to, sizeof to);
}

/* Sets each element of `right` to `left op right`. */
typedef void kernel(const char *left, char *right, size_t bytes);

#define KERNEL(name, type, statement)                                     \
    static void name(const char *left, char *right, size_t bytes) {       \
        for (size_t at = 0; at < bytes; at += sizeof(type)) {             \
            type a, b;                                                    \
            memcpy(&a, left + at, sizeof a);                              \
            memcpy(&b, right + at, sizeof b);                             \
            statement;                                                    \
            memcpy(right + at, &b, sizeof b);                             \
        }                                                                 \
    }

/* Defines `name`, which finds the kernel for a real number type or its complex. */
#define NUMBER(name, type)                                                                          \
    typedef struct { type re, im; } name##_complex;                                                 \
    KERNEL(name##_sum, type, b = a + b)                                                             \
    KERNEL(name##_product, type, b = a * b)                                                         \
    KERNEL(name##_min, type, if (a < b) b = a)                                                      \
    KERNEL(name##_max, type, if (a > b) b = a)                                                      \
    KERNEL(name##_complex_product, name##_complex,                                                  \
           b = ((name##_complex){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}))            \
    static kernel *name(MPI_Op op, bool is_complex) {                                               \
        if (op == MPI_SUM) return name##_sum;                                                       \
        if (op == MPI_PROD) return is_complex ? name##_complex_product : name##_product;            \
        if (is_complex) return NULL;                                                                \
        return op == MPI_MIN ? name##_min : op == MPI_MAX ? name##_max : NULL;                      \
    }

#define PAIR(name, value_type, index_type)                                                          \
    typedef struct { value_type value; index_type index; } name##_pair;                             \
    KERNEL(name##_min, name##_pair, if (a.value < b.value || (a.value == b.value && a.index < b.index)) b = a) \
    KERNEL(name##_max, name##_pair, if (a.value > b.value || (a.value == b.value && a.index < b.index)) b = a) \
    static kernel *name(MPI_Op op) { return op == MPI_MINLOC ? name##_min : op == MPI_MAXLOC ? name##_max : NULL; }

#ifdef __FLT16_MAX__
NUMBER(binary16, _Float16)
#endif
NUMBER(binary32, float)
NUMBER(binary64, double)
NUMBER(binary128, quad)
NUMBER(extended, long double)
PAIR(extended_int, long double, int)
PAIR(two_floats, float, float)
PAIR(two_doubles, double, double)

KERNEL(int128_sum, unsigned __int128, b = a + b)
KERNEL(int128_product, unsigned __int128, b = a * b)
KERNEL(int128_min, __int128, if (a < b) b = a)
KERNEL(int128_max, __int128, if (a > b) b = a)
KERNEL(int128_and, __int128, b = a && b)
KERNEL(int128_or, __int128, b = a || b)
KERNEL(int128_xor, __int128, b = !a != !b)

/* The kernel for a predefined operator and datatype, if it is one of those here. */
kernel *unisono_mpi_kernel(MPI_Op op, MPI_Datatype type) {
#ifdef __FLT16_MAX__
    if (type == MPI_REAL2 || type == MPI_COMPLEX4) return binary16(op, type == MPI_COMPLEX4);
#endif
    if (type == MPI_C_FLOAT_COMPLEX || type == MPI_CXX_FLOAT_COMPLEX || type == MPI_COMPLEX || type == MPI_COMPLEX8)
        return binary32(op, true);
    if (type == MPI_C_DOUBLE_COMPLEX || type == MPI_CXX_DOUBLE_COMPLEX || type == MPI_DOUBLE_COMPLEX || type == MPI_COMPLEX16)
        return binary64(op, true);
    if (type == MPI_REAL16 || type == MPI_COMPLEX32) return binary128(op, type == MPI_COMPLEX32);
    if (type == MPI_LONG_DOUBLE || type == MPI_C_LONG_DOUBLE_COMPLEX || type == MPI_CXX_LONG_DOUBLE_COMPLEX)
        return extended(op, type != MPI_LONG_DOUBLE);
    if (type == MPI_LONG_DOUBLE_INT) return extended_int(op);
    if (type == MPI_2REAL) return two_floats(op);
    if (type == MPI_2DOUBLE_PRECISION) return two_doubles(op);
    if (type == MPI_INTEGER16)
        return op == MPI_SUM ? int128_sum : op == MPI_PROD ? int128_product : op == MPI_MIN ? int128_min : op == MPI_MAX ? int128_max : NULL;
    if (type == MPI_LOGICAL16)
        return op == MPI_LAND ? int128_and : op == MPI_LOR ? int128_or : op == MPI_LXOR ? int128_xor : NULL;
    return NULL;
}
