/* CRC32C (RFC 3720, appendix B.4), with the processor's instructions where it has them.
 *
 * The functions advance a raw register: start from CRC_START, and invert the result. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define CRC_START 0xFFFFFFFFu
#define CRC_POLYNOMIAL 0x82F63B78u

static uint32_t crc_table[8][256];

static uint32_t crc_portable(uint32_t crc, const uint8_t *data, size_t size)
{
    for (; size >= 8; data += 8, size -= 8) {
        uint32_t next = 0;
        for (int i = 0; i < 4; i++)
            next ^= crc_table[7 - i][data[i] ^ (uint8_t)(crc >> 8 * i)]
                    ^ crc_table[3 - i][data[4 + i]];
        crc = next;
    }
    for (; size; data++, size--)
        crc = crc >> 8 ^ crc_table[0][(uint8_t)crc ^ *data];
    return crc;
}

/* The methods that this processor can run, slowest first, and the last of them. */
typedef uint32_t (*CrcMethod)(uint32_t, const uint8_t *, size_t);
static CrcMethod crc_methods[3], crc_update;
static int crc_method_count;

static uint32_t times_x(uint32_t crc) { return crc >> 1 ^ (crc & 1 ? CRC_POLYNOMIAL : 0); }

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define CRC_AVAILABLE() __builtin_cpu_supports("sse4.2")
#define CRC_WORD _mm_crc32_u64
#define CRC_BYTE _mm_crc32_u8
#if __GNUC__ >= 9 || __clang_major__ >= 9
#define CRC_FOLDING
#endif
#elif defined(__AARCH64EL__) && defined(__GNUC__) && defined(__linux__)
#include <sys/auxv.h>
#ifdef __clang__
#define CRC_TARGET __attribute__((target("crc")))
#define CRC_WORD __builtin_arm_crc32cd
#define CRC_BYTE __builtin_arm_crc32cb
#else
#include <arm_acle.h>
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_WORD __crc32cd
#define CRC_BYTE __crc32cb
#endif
#define CRC_AVAILABLE() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#endif

#ifdef CRC_TARGET
/* The instruction takes three cycles but can start on each, so three lanes run side by side.
 * Three of 448 bytes nearly fill an Ethernet frame. */
static const size_t lane_sizes[] = {2048, 448, 64};
#define LANE_KINDS (sizeof lane_sizes / sizeof *lane_sizes)

/* What a lane's worth of zeros does to each byte of the register. It joins the lanes. */
static uint32_t lane_shifts[LANE_KINDS][4][256];

static inline uint32_t shift_lane(size_t kind, uint64_t crc)
{
    return lane_shifts[kind][0][crc & 255] ^ lane_shifts[kind][1][crc >> 8 & 255]
           ^ lane_shifts[kind][2][crc >> 16 & 255] ^ lane_shifts[kind][3][crc >> 24 & 255];
}

static inline uint64_t load_word(const uint8_t *data)
{
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

CRC_TARGET static uint32_t crc_hardware(uint32_t start, const uint8_t *data, size_t size)
{
    uint64_t crc = start;
    for (size_t kind = 0; kind < LANE_KINDS; kind++) {
        const size_t lane = lane_sizes[kind];
        for (; size >= 3 * lane; data += 3 * lane, size -= 3 * lane) {
            uint64_t second = 0, third = 0;
            for (size_t at = 0; at < lane; at += 8) {
                crc = CRC_WORD(crc, load_word(data + at));
                second = CRC_WORD(second, load_word(data + lane + at));
                third = CRC_WORD(third, load_word(data + 2 * lane + at));
            }
            crc = shift_lane(kind, shift_lane(kind, crc) ^ second) ^ third;
        }
    }
    for (; size >= 8; data += 8, size -= 8)
        crc = CRC_WORD(crc, load_word(data));
    for (; size; data++, size--)
        crc = CRC_BYTE((uint32_t)crc, *data);
    return (uint32_t)crc;
}

CRC_TARGET static void fill_lane_shifts(void)
{
    for (size_t kind = 0; kind < LANE_KINDS; kind++)
        for (int bit = 0; bit < 32; bit++) {
            uint64_t crc = 1u << bit;
            for (size_t at = 0; at < lane_sizes[kind]; at += 8)
                crc = CRC_WORD(crc, 0);
            uint32_t *table = lane_shifts[kind][bit / 8];
            for (int lower = 0; lower < 1 << bit % 8; lower++)
                table[1 << bit % 8 | lower] = table[lower] ^ (uint32_t)crc;
        }
}
#endif

#ifdef CRC_FOLDING
/* Carry-less multiplication moves a block forward onto the next without changing the CRC. */
enum { FOLD_VECTORS = 4, FOLD_SIZE = 64 * FOLD_VECTORS, MIN_FOLDED = 1024 };
static uint32_t fold_factors[2];

static uint32_t power_of_x(int exponent)
{
    uint32_t power = 0x80000000u;
    while (exponent--)
        power = times_x(power);
    return power;
}

__attribute__((target("sse4.2,avx512f,vpclmulqdq")))
static uint32_t crc_folding(uint32_t crc, const uint8_t *data, size_t size)
{
    if (size < MIN_FOLDED)
        return crc_hardware(crc, data, size);
    __m512i factors = _mm512_broadcast_i32x4(_mm_set_epi64x(fold_factors[1], fold_factors[0]));
    __m512i block[FOLD_VECTORS];
    for (int i = 0; i < FOLD_VECTORS; i++)
        block[i] = _mm512_loadu_si512(data + 64 * i);
    block[0] = _mm512_xor_si512(block[0], _mm512_maskz_set1_epi32(1, (int)crc));
    while (data += FOLD_SIZE, (size -= FOLD_SIZE) >= FOLD_SIZE)
        for (int i = 0; i < FOLD_VECTORS; i++)
            block[i] = _mm512_clmulepi64_epi128(block[i], factors, 0x00)
                       ^ _mm512_clmulepi64_epi128(block[i], factors, 0x11)
                       ^ _mm512_loadu_si512(data + 64 * i);
    uint8_t folded[FOLD_SIZE];
    for (int i = 0; i < FOLD_VECTORS; i++)
        _mm512_storeu_si512(folded + 64 * i, block[i]);
    _mm256_zeroupper();
    return crc_hardware(crc_hardware(0, folded, FOLD_SIZE), data, size);
}
#endif

static void crc_initialize(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 1; bit <= 64; bit++) {
            crc = times_x(crc);
            if (bit % 8 == 0)
                crc_table[bit / 8 - 1][byte] = crc;
        }
    }
    crc_method_count = 0;
    crc_methods[crc_method_count++] = crc_portable;
#ifdef CRC_TARGET
    if (CRC_AVAILABLE()) {
        fill_lane_shifts();
        crc_methods[crc_method_count++] = crc_hardware;
    }
#endif
#ifdef CRC_FOLDING
    if (CRC_AVAILABLE() && __builtin_cpu_supports("avx512f")
        && __builtin_cpu_supports("vpclmulqdq")) {
        fold_factors[0] = power_of_x(8 * FOLD_SIZE + 31);
        fold_factors[1] = power_of_x(8 * FOLD_SIZE - 33);
        crc_methods[crc_method_count++] = crc_folding;
    }
#endif
    crc_update = crc_methods[crc_method_count - 1];
}
