/* The inner loops of a copy: transposition with the common casts fused in, and table look-up.
 *
 * Plain C with no Python in it, called through ctypes. On x86-64 it is compiled twice, with and without AVX2.
 */

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { LINE = 64, MOST_AXES = 64 };
/* A block of a transposition fills BLOCK_RUN bytes in each of BLOCK_WIDTH / size rows of the result. */
enum { BLOCK_RUN = 512, BLOCK_WIDTH = 64 };
/* An odd number of cache lines, so that the rows of a block do not evict each other. */
enum { BLOCK_PITCH = BLOCK_RUN + LINE };
/* A result that spans this much will not stay in the cache, so it is written past it. */
enum { STREAMED_SPAN = 512 << 10 };
/* These match `_FLOATS` in kernel.py. */
enum { BITS, FLOAT32, BFLOAT16, FLOAT16 };
enum { DONE, DECLINED };

typedef int64_t Index;
typedef unsigned char Byte;

/* Vectors. A vector has lanes of 16 bytes, and `zip` interleaves the low or high halves of two, lane by lane. */

#if defined(__AVX2__)
#include <immintrin.h>
typedef __m256i Vector;
#define X86(name) _mm256_##name

INLINE void store_lanes(Byte *first, Index step, Vector value) {
    _mm_store_si128((__m128i *)first, _mm256_castsi256_si128(value));
    _mm_store_si128((__m128i *)(first + step), _mm256_extracti128_si256(value, 1));
}
INLINE void stream(Byte *to, Vector value) { _mm256_stream_si256((Vector *)to, value); }

#elif defined(__SSE2__)
#include <emmintrin.h>
typedef __m128i Vector;
#define X86(name) _mm_##name

INLINE void stream(Byte *to, Vector value) { _mm_stream_si128((Vector *)to, value); }

#elif defined(__aarch64__)
#include <arm_neon.h>
typedef uint8x16_t Vector;
#define ZIP(bits, type) (Vector)(high ? vzip2q_u##bits((type)a, (type)b) : vzip1q_u##bits((type)a, (type)b))

INLINE Vector zip(Vector a, Vector b, int size, int high) {
    if (size == 1) return ZIP(8, uint8x16_t);
    if (size == 2) return ZIP(16, uint16x8_t);
    return size == 4 ? ZIP(32, uint32x4_t) : ZIP(64, uint64x2_t);
}
INLINE void stream(Byte *to, Vector value) { vst1q_u8(to, value); }
INLINE void finish_streaming(void) {}

#else
#error "The kernel needs x86-64 or 64-bit ARM."
#endif

#ifdef X86
#define ZIP(bits) (high ? X86(unpackhi_epi##bits)(a, b) : X86(unpacklo_epi##bits)(a, b))

INLINE Vector zip(Vector a, Vector b, int size, int high) {
    return size == 1 ? ZIP(8) : size == 2 ? ZIP(16) : size == 4 ? ZIP(32) : ZIP(64);
}
INLINE void finish_streaming(void) { _mm_sfence(); }
#endif

#ifndef __AVX2__
INLINE void store_lanes(Byte *first, Index step, Vector value) {
    (void)step;
    memcpy(first, &value, sizeof value);
}
#endif

/* A vector at any address, within data of any type. */
typedef Vector LooseVector __attribute__((aligned(1), may_alias));

int has_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") != 0;
#else
    return 0;
#endif
}

/* Give memory its pages, and leave its contents alone. It is only a hint: Linux before 5.14 refuses it. */
void fault_in(Byte *start, Index length) {
#ifdef __linux__
    enum { POPULATE_WRITE = 23 };
    uintptr_t skipped = (uintptr_t)start % (uintptr_t)sysconf(_SC_PAGESIZE);
    madvise((void *)((uintptr_t)start - skipped), (size_t)length + skipped, POPULATE_WRITE);
#else
    (void)start, (void)length;
#endif
}

/* Casts. They round to the nearest even value, and have no branches, so that the compiler vectorises them. */

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t choose(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

/* The bits of an element as a float32. */
INLINE uint32_t load_float(const Byte *from, int type) {
    uint32_t word;
    uint16_t half;
    if (type == FLOAT32) return memcpy(&word, from, sizeof word), word;
    memcpy(&half, from, sizeof half);
    if (type == BFLOAT16) return (uint32_t)half << 16;
    int32_t magnitude = half & 0x7fff;
    uint32_t normal = ((uint32_t)magnitude << 13) + choose(magnitude >= 0x7c00, 224u << 23, 112u << 23);
    return (uint32_t)(half & 0x8000) << 16 | choose(magnitude < 0x400, bits_of((float)magnitude * 0x1p-24f), normal);
}

INLINE void store_float(Byte *to, uint32_t word, int type) {
    uint16_t half;
    if (type == FLOAT32) {
        memcpy(to, &word, sizeof word);
        return;
    }
    if (type == BFLOAT16) {
        half = (uint16_t)((word + 0x7fff + (word >> 16 & 1)) >> 16);
    } else {
        uint32_t magnitude = word & 0x7fffffff;
        /* Adding 0.5 leaves a subnormal's digits, rounded, at the low end of the sum. */
        uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
        uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
        half = (uint16_t)((word >> 16 & 0x8000) | choose((int32_t)magnitude < 113 << 23, subnormal, normal));
    }
    memcpy(to, &half, sizeof half);
}

/* What happens to each element. Every function that takes one is compiled anew for its constant values. */
typedef struct {
    int from_type, from_size, to_type, to_size;
} Cast;

/* Returns the bits of the largest magnitude, as a float32, or 0 where nothing is cast. */
INLINE int32_t cast_run(Byte *restrict to, const Byte *restrict from, Index count, Cast cast) {
    int32_t largest = 0;
    if (cast.from_type == BITS) {
        memcpy(to, from, (size_t)count * cast.to_size);
        return 0;
    }
    for (Index i = 0; i < count; i++) {
        uint32_t word = load_float(from + i * cast.from_size, cast.from_type);
        int32_t magnitude = word & 0x7fffffff;
        largest = magnitude > largest ? magnitude : largest;
        store_float(to + i * cast.to_size, word, cast.to_type);
    }
    return largest;
}

/* The bits of the smallest float32 that is not finite after the cast. */
INLINE int32_t first_overflow(Cast cast) {
    return cast.to_type == FLOAT16 ? 0x477ff000 : cast.to_type == BFLOAT16 ? 0x7f7f8000 : 0x7f800000;
}

/* Axes. */

typedef struct {
    Index size, to_stride, from_stride;
} Axis;

/* Some axes that are counted through as one, the first fastest. */
typedef struct {
    int count;
    Index size;
    Axis axes[MOST_AXES];
} Group;

static void add_axis(Group *group, Axis axis) {
    group->axes[group->count++] = axis;
    group->size *= axis.size;
}

/* Move to `group` the axis of `rest` that carries on its contiguous run, in the result or in the source. */
static int extend_run(Group *group, Group *rest, Index element_size, int in_result) {
    for (int i = 0; i < rest->count; i++) {
        Axis axis = rest->axes[i];
        if ((in_result ? axis.to_stride : axis.from_stride) == group->size * element_size) {
            add_axis(group, axis);
            rest->size /= axis.size;
            memmove(&rest->axes[i], &rest->axes[i + 1], (size_t)(--rest->count - i) * sizeof axis);
            return 1;
        }
    }
    return 0;
}

/* The byte offsets of `count` consecutive positions of a group, in the result or in the source. */
static __attribute__((noinline)) void list_offsets(Index *offsets, const Group *group, Index position, Index count, int in_result) {
    Index index[MOST_AXES], offset = 0;
    for (int a = 0; a < group->count; a++) {
        const Axis *axis = &group->axes[a];
        index[a] = position % axis->size;
        position /= axis->size;
        offset += index[a] * (in_result ? axis->to_stride : axis->from_stride);
    }
    for (Index i = 0; i < count; i++) {
        offsets[i] = offset;
        for (int a = 0; a < group->count; a++) {
            Index stride = in_result ? group->axes[a].to_stride : group->axes[a].from_stride;
            offset += stride;
            if (++index[a] < group->axes[a].size) break;
            offset -= index[a] * stride;
            index[a] = 0;
        }
    }
}

/* Transposition. */

INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }

/* Transpose BLOCK_WIDTH bytes of each of 16 / size runs, into 16 bytes of each of a block's rows. */
INLINE void transpose_runs(Byte *block, const Byte *const *runs, int size) {
    const int side = 16 / size;
    UNROLLED for (int at = 0; at < BLOCK_WIDTH; at += sizeof(Vector)) {
        Vector now[16], next[16];
        UNROLLED for (int i = 0; i < side; i++) now[i] = *(const LooseVector *)(runs[i] + at);
        UNROLLED for (int round = 0; round < __builtin_ctz(side); round++) {
            UNROLLED for (int i = 0; i < side; i++) next[i] = zip(now[i / 2], now[(i + side) / 2], size, i % 2);
            UNROLLED for (int i = 0; i < side; i++) now[i] = next[i];
        }
        UNROLLED for (int i = 0; i < side; i++) {
            store_lanes(block + (at / size + i) * BLOCK_PITCH, side * BLOCK_PITCH, now[i]);
        }
    }
}

/* Transpose `width` elements of each of `height` rows into a block. The result is that of `cast_run`. */
INLINE int32_t fill_block(Byte *block, const Byte *from, const Index *offsets, int height, int width, Cast cast) {
    const int size = cast.to_size, side = 16 / size, line = BLOCK_WIDTH / size * cast.from_size;
    /* Past `width`, stale bytes are transposed too, and then left behind. */
    _Alignas(LINE) Byte staged[16][BLOCK_WIDTH];
    int32_t largest = 0;
    for (int row = 0; row < height; row += side) {
        const Byte *runs[16];
        UNROLLED for (int i = 0; i < side; i++) {
            runs[i] = from + offsets[smaller(row + i, height - 1)];
            /* The processor follows too few rows to fetch the next blocks by itself. */
            uintptr_t ahead = (uintptr_t)runs[i] + 2 * line;
            for (int at = 0; at < line; at += LINE) __builtin_prefetch((void *)(ahead + at), 0, 2);
        }
        for (int i = 0; i < side && (cast.from_type != BITS || width * size < BLOCK_WIDTH); i++) {
            int32_t found = cast_run(staged[i], runs[i], width, cast);
            largest = found > largest ? found : largest;
            runs[i] = staged[i];
        }
        transpose_runs(block + row * size, runs, size);
    }
    return largest;
}

/* Streaming is fast only for whole cache lines that follow each other. */
INLINE void stream_run(Byte *to, const Byte *from, int length) {
    int at = smaller(-(uintptr_t)to % LINE, length);
    if (at) memcpy(to, from, at);
    for (; at + LINE <= length; at += LINE) {
        UNROLLED for (size_t part = 0; part < LINE; part += sizeof(Vector)) {
            stream(to + at + part, *(const LooseVector *)(from + at + part));
        }
    }
    if (at < length) memcpy(to + at, from + at, length - at);
}

static __attribute__((noinline)) void write_block(Byte *to, const Index *offsets, const Byte *block, int count,
                                                  int length, int streams) {
    for (int i = 0; i < count; i++) {
        if (streams) {
            stream_run(to + offsets[i], block + i * BLOCK_PITCH, length);
        } else {
            memcpy(to + offsets[i], block + i * BLOCK_PITCH, length);
        }
    }
}

/* `columns` is contiguous in the source and `rows` in the result.
 *
 * Each block is put together in a small buffer, so that the result is written in long runs.
 */
INLINE int32_t transpose(Byte *to, const Byte *from, const Group *rows, const Group *columns, Byte *block, Cast cast,
                         int streams) {
    const int size = cast.to_size, most_rows = BLOCK_RUN / size, most_columns = BLOCK_WIDTH / size;
    Index from_offsets[BLOCK_RUN], to_offsets[BLOCK_WIDTH];
    int32_t largest = 0;
    for (Index row = 0; row < rows->size; row += most_rows) {
        int height = smaller(most_rows, rows->size - row);
        list_offsets(from_offsets, rows, row, height, 0);
        for (Index column = 0; column < columns->size; column += most_columns) {
            int width = smaller(most_columns, columns->size - column);
            const Byte *first = from + column * cast.from_size;
            /* The usual width is compiled apart, as a constant. */
            int32_t found = width == most_columns ? fill_block(block, first, from_offsets, height, most_columns, cast)
                                                  : fill_block(block, first, from_offsets, height, width, cast);
            largest = found > largest ? found : largest;
            list_offsets(to_offsets, columns, column, width, 1);
            write_block(to + row * size, to_offsets, block, width, height * size, streams);
        }
    }
    return largest;
}

/* How to go through a copy. `columns` has no axes where the source's runs are the result's. */
typedef struct {
    Group outer, rows, columns;
    int streams;
} Walk;

static int plan_walk(Walk *walk, int from_size, int to_size) {
    Group *outer = &walk->outer, *rows = &walk->rows, *columns = &walk->columns;
    if (!extend_run(rows, outer, to_size, 1)) return 0;
    if (rows->axes[0].from_stride == from_size) return 1;
    if (!extend_run(columns, outer, from_size, 0)) return 0;
    while (rows->size * to_size < BLOCK_RUN && extend_run(rows, outer, to_size, 1)) {}
    while (extend_run(columns, outer, from_size, 0)) {}
    return 1;
}

INLINE int copy_as(Byte *to, const Byte *from, Walk *walk, Byte *block, Cast cast) {
    enum { BATCH = 64 };
    Index to_offsets[BATCH], from_offsets[BATCH];
    int32_t largest = 0;
    if (!plan_walk(walk, cast.from_size, cast.to_size)) return DECLINED;
    for (Index position = 0; position < walk->outer.size && largest < first_overflow(cast); position++) {
        int at = position % BATCH;
        if (at == 0) {
            list_offsets(to_offsets, &walk->outer, position, smaller(BATCH, walk->outer.size - position), 1);
            list_offsets(from_offsets, &walk->outer, position, smaller(BATCH, walk->outer.size - position), 0);
        }
        Byte *target = to + to_offsets[at];
        const Byte *source = from + from_offsets[at];
        largest = walk->columns.count
                      ? transpose(target, source, &walk->rows, &walk->columns, block, cast, walk->streams)
                      : cast_run(target, source, walk->rows.size, cast);
    }
    finish_streaming();
    return largest < first_overflow(cast) ? DONE : DECLINED;
}

/* Copy one strided array into another. `layout` is the shape, then the result's byte strides, then the source's.
 *
 * `size` is that of the result's elements. The copy is declined, perhaps part done, if either array has no contiguous
 * axis, or if a cast gives a value that is not finite.
 */
int copy(Byte *to, const Byte *from, int ndim, const Index *layout, int size, int from_type, int to_type) {
    _Alignas(LINE) Byte block[BLOCK_WIDTH * BLOCK_PITCH];
    Walk walk = {.outer.size = 1, .rows.size = 1, .columns.size = 1};
    if (ndim > MOST_AXES) return DECLINED;
    for (int a = ndim - 1; a >= 0; a--) {
        Axis axis = {layout[a], layout[ndim + a], layout[2 * ndim + a]};
        if (axis.size == 0) return DONE;
        if (axis.size > 1) add_axis(&walk.outer, axis);
        walk.streams |= axis.size > 1 && axis.size * axis.to_stride >= STREAMED_SPAN;
    }
#define CASE(FROM, FROM_SIZE, TO, TO_SIZE)                     \
    if (from_type == FROM && to_type == TO && size == TO_SIZE) \
    return copy_as(to, from, &walk, block, (Cast){FROM, FROM_SIZE, TO, TO_SIZE})
    CASE(BITS, 1, BITS, 1);
    CASE(BITS, 2, BITS, 2);
    CASE(BITS, 4, BITS, 4);
    CASE(BITS, 8, BITS, 8);
    CASE(FLOAT32, 4, BFLOAT16, 2);
    CASE(FLOAT32, 4, FLOAT16, 2);
    CASE(BFLOAT16, 2, FLOAT32, 4);
    CASE(BFLOAT16, 2, FLOAT16, 2);
    CASE(FLOAT16, 2, FLOAT32, 4);
    CASE(FLOAT16, 2, BFLOAT16, 2);
    return DECLINED;
}

/* Copies from a file. */

/* Tiles of `count` indices of `axis`, before which every axis has size 1. One index spans `span` bytes of the file.
 * The other fields are arguments of `copy`.
 */
typedef struct {
    Index axis, count, span, ndim, size, from_type, to_type, layout[];
} Tiling;

typedef struct {
    Index position;
    Byte *to;
    const Tiling *tiling;
} FileCopy;

/* These are in crc.c. */
int crc_width(void);
uint32_t extend_crc(uint32_t crc, const Byte *data, Index length, int width);

/* This matches `_CRC_WANTED` in kernel.py. */
enum { CRC_WANTED = -2 };

/* Whether all the bytes were read. With a `crc`, they come in steps that are still in the nearest caches for it. */
static int read_tile(int descriptor, Byte *scratch, Index length, Index position, uint32_t *crc) {
    enum { CRC_STEP = 256 << 10 };
    const Index step = crc ? CRC_STEP : length;
    for (Index done = 0; done < length; done += step) {
        Index count = smaller(step, length - done);
        if (pread(descriptor, scratch + done, (size_t)count, position + done) != count) return 0;
        if (crc) *crc = extend_crc(*crc, scratch + done, count, crc_width());
    }
    return 1;
}

/* A read that falls short declines the copy. Unless `crc` is null, it is extended by each tile that is read. */
static int copy_from_file(int descriptor, Byte *scratch, FileCopy job, uint32_t *crc) {
    const Tiling *tiling = job.tiling;
    const Index ndim = tiling->ndim, axis = tiling->axis, *layout = tiling->layout;
    Index tile[3 * MOST_AXES];
    if (ndim > MOST_AXES) return DECLINED;
    memcpy(tile, layout, 3 * (size_t)ndim * sizeof *tile);
    const Index to_stride = layout[ndim + axis], from_stride = layout[2 * ndim + axis];
    for (Index start = 0; start < layout[axis]; start += tiling->count) {
        tile[axis] = smaller(tiling->count, layout[axis] - start);
        Index length = (tile[axis] - 1) * from_stride + tiling->span;
        if (!read_tile(descriptor, scratch, length, job.position + start * from_stride, crc)) return DECLINED;
        Byte *to = job.to + start * to_stride;
        if (copy(to, scratch, ndim, tile, tiling->size, tiling->from_type, tiling->to_type)) return DECLINED;
    }
    return DONE;
}

/* Take copies until none is left, and return -1, or until one is declined, and return its index.
 *
 * Several threads may share `taken`. Each has its own `scratch`, which holds any tile. Where a copy's entry in `crcs`
 * is CRC_WANTED, the CRC of its bytes replaces that once the copy is done.
 */
Index run_batch(int descriptor, Byte *scratch, const FileCopy *copies, Index count, Index *taken, Index *crcs) {
    for (Index at; (at = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < count;) {
        uint32_t crc = 0;
        int is_wanted = crcs[at] == CRC_WANTED;
        if (copy_from_file(descriptor, scratch, copies[at], is_wanted ? &crc : NULL)) return at;
        if (is_wanted) __atomic_store_n(&crcs[at], (Index)crc, __ATOMIC_RELEASE);
    }
    return -1;
}

/* Table look-up. */

INLINE void look_up_row(Byte *restrict to, const Byte *restrict codes, const Byte *restrict tables,
                        const int32_t *restrict starts, Index columns, int mask, int size) {
    _Pragma("GCC unroll 8") for (Index j = 0; j < columns; j++) {
        memcpy(to + j * size, tables + (Index)(starts[j] + (codes[j] & mask)) * size, size);
    }
}

/* to[i, j] = tables[row_starts[i] + column_starts[j] + (codes[i, j] & mask)], for elements of 2 or 4 bytes. */
void look_up(Byte *to, const Byte *codes, const Byte *tables, const Index *row_starts, const int32_t *column_starts,
             Index rows, Index columns, int mask, int size) {
    for (Index i = 0; i < rows; i++, to += columns * size, codes += columns) {
        const Byte *row_tables = tables + row_starts[i] * size;
        if (size == 2) look_up_row(to, codes, row_tables, column_starts, columns, mask, 2);
        if (size == 4) look_up_row(to, codes, row_tables, column_starts, columns, mask, 4);
    }
}
