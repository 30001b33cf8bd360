#include "crc.h"

#include <string.h>

Crc crc32c, crc32_ieee;

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define HAS_INSTRUCTION(kind) ((kind) == &crc32c && __builtin_cpu_supports("sse4.2"))
#define STEP_WORD(kind, crc, word) _mm_crc32_u64(crc, word)
#define STEP_BYTE(kind, crc, byte) _mm_crc32_u8(crc, byte)
#if __GNUC__ >= 9 || __clang_major__ >= 9
#define FOLDING
#endif
#elif defined(__AARCH64EL__) && defined(__GNUC__) && defined(__linux__)
#include <sys/auxv.h>
#ifdef __clang__
#define HARDWARE __attribute__((target("crc")))
#define INSTRUCTION(name) __builtin_arm_##name
#else
#include <arm_acle.h>
#define HARDWARE __attribute__((target("+crc")))
#define INSTRUCTION(name) __##name
#endif
#define HAS_INSTRUCTION(kind) (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define STEP_WORD(kind, crc, word) \
    ((kind) == &crc32c ? INSTRUCTION(crc32cd)(crc, word) : INSTRUCTION(crc32d)(crc, word))
#define STEP_BYTE(kind, crc, byte) \
    ((kind) == &crc32c ? INSTRUCTION(crc32cb)(crc, byte) : INSTRUCTION(crc32b)(crc, byte))
#endif

static uint32_t times_x(const Crc *kind, uint32_t crc)
{
    return crc >> 1 ^ (-(crc & 1) & kind->polynomial);
}

uint32_t crc_multiply(const Crc *kind, uint32_t first, uint32_t second)
{
    uint32_t product = 0;
    for (; first; first <<= 1, second = times_x(kind, second))
        product ^= -(first >> 31) & second;
    return product;
}

uint32_t crc_power(const Crc *kind, uint32_t base, size_t exponent)
{
    uint32_t power = CRC_ONE;
    for (; exponent; exponent >>= 1, base = crc_multiply(kind, base, base))
        if (exponent & 1)
            power = crc_multiply(kind, power, base);
    return power;
}

static inline uint32_t power_of_x(const Crc *kind, size_t exponent)
{
    return crc_power(kind, CRC_ONE >> 1, exponent);
}

static uint32_t by_table(const Crc *kind, uint32_t crc, const uint8_t *data, size_t size)
{
    for (; size >= 8; data += 8, size -= 8) {
        uint32_t next = 0;
        for (int i = 0; i < 4; i++)
            next ^= kind->table[7 - i][data[i] ^ (uint8_t)(crc >> 8 * i)]
                    ^ kind->table[3 - i][data[4 + i]];
        crc = next;
    }
    for (; size; data++, size--)
        crc = crc >> 8 ^ kind->table[0][(uint8_t)crc ^ *data];
    return crc;
}

#ifdef HARDWARE
/* The instruction takes three cycles but can start on each, so three lanes run side by side.
 * Three of 448 bytes nearly fill an Ethernet frame. */
static const size_t lane_sizes[CRC_LANE_KINDS] = {2048, 448, 64};

/* What a lane's worth of zeros does to the register. It joins the lanes. */
static inline uint32_t shift_lane(const uint32_t shifts[4][256], uint64_t crc)
{
    return shifts[0][crc & 255] ^ shifts[1][crc >> 8 & 255] ^ shifts[2][crc >> 16 & 255]
           ^ shifts[3][crc >> 24 & 255];
}

static inline uint64_t load_word(const uint8_t *data)
{
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

HARDWARE static uint32_t by_instruction(const Crc *kind, uint32_t start, const uint8_t *data,
                                        size_t size)
{
    uint64_t crc = start;
    for (int i = 0; i < CRC_LANE_KINDS; i++) {
        const size_t lane = lane_sizes[i];
        for (; size >= 3 * lane; data += 3 * lane, size -= 3 * lane) {
            uint64_t second = 0, third = 0;
            for (size_t at = 0; at < lane; at += 8) {
                crc = STEP_WORD(kind, crc, load_word(data + at));
                second = STEP_WORD(kind, second, load_word(data + lane + at));
                third = STEP_WORD(kind, third, load_word(data + 2 * lane + at));
            }
            crc = shift_lane(kind->lane_shifts[i], crc) ^ second;
            crc = shift_lane(kind->lane_shifts[i], crc) ^ third;
        }
    }
    for (; size >= 8; data += 8, size -= 8)
        crc = STEP_WORD(kind, crc, load_word(data));
    for (; size; data++, size--)
        crc = STEP_BYTE(kind, (uint32_t)crc, *data);
    return (uint32_t)crc;
}

static void fill_lane_shifts(Crc *kind)
{
    for (int i = 0; i < CRC_LANE_KINDS; i++) {
        uint32_t shift = power_of_x(kind, 8 * lane_sizes[i]);
        for (int bit = 0; bit < 32; bit++) {
            uint32_t *table = kind->lane_shifts[i][bit / 8];
            uint32_t shifted = crc_multiply(kind, 1u << bit, shift);
            for (int lower = 0; lower < 1 << bit % 8; lower++)
                table[1 << bit % 8 | lower] = table[lower] ^ shifted;
        }
    }
}
#endif

#ifdef FOLDING
/* Carry-less multiplication moves a block forward onto the next without changing the CRC. */
enum { VECTORS = 4, SINGLE = 16, NARROW = 16 * VECTORS, WIDE = 64 * VECTORS, MIN_WIDE = 1024 };
static const size_t fold_sizes[CRC_FOLD_KINDS] = {SINGLE, NARROW, WIDE};

static inline __m128i load_vector(const void *data) { return _mm_loadu_si128(data); }

__attribute__((target("pclmul")))
static inline __m128i fold(__m128i block, __m128i factors, __m128i next)
{
    return _mm_clmulepi64_si128(block, factors, 0x00) ^ _mm_clmulepi64_si128(block, factors, 0x11)
           ^ next;
}

__attribute__((target("pclmul")))
static uint32_t by_folding(const Crc *kind, uint32_t crc, const uint8_t *data, size_t size)
{
    if (size < NARROW)
        return by_table(kind, crc, data, size);
    __m128i block[VECTORS], factors = load_vector(kind->fold_factors[1]);
    for (int i = 0; i < VECTORS; i++)
        block[i] = load_vector(data + SINGLE * i);
    block[0] ^= _mm_cvtsi32_si128((int)crc);
    while (data += NARROW, (size -= NARROW) >= NARROW)
        for (int i = 0; i < VECTORS; i++)
            block[i] = fold(block[i], factors, load_vector(data + SINGLE * i));
    __m128i folded = block[0];
    for (int i = 1; i < VECTORS; i++)
        folded = fold(folded, load_vector(kind->fold_factors[0]), block[i]);
    return by_table(kind, by_table(kind, 0, (uint8_t *)&folded, SINGLE), data, size);
}

__attribute__((target("avx512f,vpclmulqdq")))
static uint32_t by_wide_folding(const Crc *kind, uint32_t crc, const uint8_t *data, size_t size)
{
    CrcMethod lesser = kind->methods[1];
    if (size < MIN_WIDE)
        return lesser(kind, crc, data, size);
    __m512i block[VECTORS], factors = _mm512_broadcast_i32x4(load_vector(kind->fold_factors[2]));
    for (int i = 0; i < VECTORS; i++)
        block[i] = _mm512_loadu_si512(data + 64 * i);
    block[0] = _mm512_xor_si512(block[0], _mm512_maskz_set1_epi32(1, (int)crc));
    while (data += WIDE, (size -= WIDE) >= WIDE)
        for (int i = 0; i < VECTORS; i++)
            block[i] = _mm512_clmulepi64_epi128(block[i], factors, 0x00)
                       ^ _mm512_clmulepi64_epi128(block[i], factors, 0x11)
                       ^ _mm512_loadu_si512(data + 64 * i);
    uint8_t folded[WIDE];
    for (int i = 0; i < VECTORS; i++)
        _mm512_storeu_si512(folded + 64 * i, block[i]);
    _mm256_zeroupper();
    return lesser(kind, lesser(kind, 0, folded, WIDE), data, size);
}
#endif

static void initialize(Crc *kind, uint32_t polynomial)
{
    kind->polynomial = polynomial;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 1; bit <= 64; bit++) {
            crc = times_x(kind, crc);
            if (bit % 8 == 0)
                kind->table[bit / 8 - 1][byte] = crc;
        }
    }
    int count = 0;
    kind->methods[count++] = by_table;
#ifdef HARDWARE
    if (HAS_INSTRUCTION(kind)) {
        fill_lane_shifts(kind);
        kind->methods[count++] = by_instruction;
    }
#endif
#ifdef FOLDING
    for (int i = 0; i < CRC_FOLD_KINDS; i++) {
        kind->fold_factors[i][0] = power_of_x(kind, 8 * fold_sizes[i] + 31);
        kind->fold_factors[i][1] = power_of_x(kind, 8 * fold_sizes[i] - 33);
    }
    if (count == 1 && __builtin_cpu_supports("pclmul"))
        kind->methods[count++] = by_folding;
    if (count == 2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq"))
        kind->methods[count++] = by_wide_folding;
#endif
    kind->method_count = count;
}

void crc_initialize(void)
{
    initialize(&crc32c, 0x82F63B78u);
    initialize(&crc32_ieee, 0xEDB88320u);
}
