/* Zip's CRC-32, fast enough to run on every tile of a copy while the tile is in the cache.
 *
 * A CRC is the remainder of a message, read as a polynomial, after division by a fixed polynomial. So 16 bytes may be
 * removed from the message if their product with (x^distance mod the polynomial) is added to the 16 bytes that lie
 * `distance` bits further on. Folding like this, with carry-less multiplication, shortens a message to a few vectors
 * with the same CRC, and a table does the rest a byte at a time.
 */

#include <stdint.h>
#include <string.h>

typedef int64_t Index;
typedef unsigned char Byte;

/* Polynomials have their bits reversed, as in zip: the highest bit is x^0. */
static const uint32_t POLYNOMIAL = 0xedb88320, ONE = 0x80000000;
/* This many vectors are folded side by side, so that no multiplication waits for another. */
enum { VECTORS = 4, WIDEST_VECTOR = 64 };

static uint32_t byte_table[256];
/* For each width of vector, what the two halves of 16 bytes are multiplied by. */
static uint64_t fold_factors[WIDEST_VECTOR + 1][2];

static uint32_t times_power_of_x(uint32_t value, int power) {
    for (int i = 0; i < power; i++) value = (value >> 1) ^ (value & 1 ? POLYNOMIAL : 0);
    return value;
}

__attribute__((constructor)) static void fill_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) byte_table[byte] = times_power_of_x(byte, 8);
    for (int width = 16; width <= WIDEST_VECTOR; width *= 2) {
        int distance = 8 * VECTORS * width;
        /* The 32s and the shift make up for where a product of reversed bits lands among its 128. */
        fold_factors[width][0] = (uint64_t)times_power_of_x(ONE, distance + 32) << 1;
        fold_factors[width][1] = (uint64_t)times_power_of_x(ONE, distance - 32) << 1;
    }
}

static uint32_t add_bytes(uint32_t remainder, const Byte *data, Index length) {
    for (Index i = 0; i < length; i++) remainder = (remainder >> 8) ^ byte_table[(remainder ^ data[i]) & 0xff];
    return remainder;
}

#ifdef __x86_64__
#include <immintrin.h>

/* Defines a function like `add_bytes`, for at least VECTORS vectors of data. */
#define DEFINE_FOLD(name, features, Vector, multiply)                                         \
    __attribute__((target(features))) static uint32_t name(uint32_t remainder, const Byte *data, Index length) { \
        Vector sums[VECTORS], factors;                                                        \
        const Index step = sizeof sums;                                                       \
        for (size_t i = 0; i < sizeof(Vector) / 8; i++) factors[i] = fold_factors[sizeof(Vector)][i % 2]; \
        memcpy(sums, data, step);                                                             \
        sums[0][0] ^= remainder;                                                              \
        Index done = step;                                                                    \
        for (; done + step <= length; done += step) {                                         \
            _Pragma("GCC unroll 4") for (int i = 0; i < VECTORS; i++) {                       \
                Vector next;                                                                  \
                memcpy(&next, data + done + i * sizeof next, sizeof next);                    \
                sums[i] = multiply(sums[i], factors, 0x00) ^ multiply(sums[i], factors, 0x11) ^ next; \
            }                                                                                 \
        }                                                                                     \
        Byte folded[sizeof sums];                                                             \
        memcpy(folded, sums, step);                                                           \
        return add_bytes(add_bytes(0, folded, step), data + done, length - done);             \
    }

DEFINE_FOLD(fold_16, "pclmul", __m128i, _mm_clmulepi64_si128)
DEFINE_FOLD(fold_32, "pclmul,vpclmulqdq,avx2", __m256i, _mm256_clmulepi64_epi128)
DEFINE_FOLD(fold_64, "pclmul,vpclmulqdq,avx512f", __m512i, _mm512_clmulepi64_epi128)
#endif

/* The bytes in the widest vector that this processor can fold. 0 means none, and then zlib is faster. */
int crc_width(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx512f")) return 64;
    if (__builtin_cpu_supports("vpclmulqdq") && __builtin_cpu_supports("avx2")) return 32;
    if (__builtin_cpu_supports("pclmul")) return 16;
#endif
    return 0;
}

/* The same as zlib's `crc32(crc, data, length)`. `width` is 0, 16, 32 or 64, and at most `crc_width()`. */
uint32_t extend_crc(uint32_t crc, const Byte *data, Index length, int width) {
#ifdef __x86_64__
    if (width >= 64 && length >= VECTORS * 64) return ~fold_64(~crc, data, length);
    if (width >= 32 && length >= VECTORS * 32) return ~fold_32(~crc, data, length);
    if (width >= 16 && length >= VECTORS * 16) return ~fold_16(~crc, data, length);
#endif
    (void)width;
    return ~add_bytes(~crc, data, length);
}
