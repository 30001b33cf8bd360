/* CRC32C (RFC 3720, appendix B.4) and Ethernet's CRC-32, with the processor's instructions where
 * it has them.
 *
 * The functions advance a raw register: start from CRC_START, and invert the result. A register is
 * a polynomial whose highest bit stands for 1. */

#pragma once

#include <stddef.h>
#include <stdint.h>

#define CRC_START 0xFFFFFFFFu
#define CRC_ONE 0x80000000u
enum { CRC_SIZE = 4, CRC_LANE_KINDS = 3, CRC_FOLD_KINDS = 3 };

typedef struct Crc Crc;
typedef uint32_t (*CrcMethod)(const Crc *, uint32_t, const uint8_t *, size_t);

struct Crc {
    uint32_t polynomial;
    CrcMethod methods[3]; /* those that this processor can run, slowest first */
    int method_count;
    uint32_t table[8][256];
    uint32_t lane_shifts[CRC_LANE_KINDS][4][256];
    uint64_t fold_factors[CRC_FOLD_KINDS][2];
};

extern Crc crc32c, crc32_ieee;

void crc_initialize(void);
uint32_t crc_multiply(const Crc *kind, uint32_t first, uint32_t second);
uint32_t crc_power(const Crc *kind, uint32_t base, size_t exponent);

static inline uint32_t crc_update(const Crc *kind, uint32_t crc, const uint8_t *data, size_t size)
{
    return kind->methods[kind->method_count - 1](kind, crc, data, size);
}

static inline uint32_t crc_load(const uint8_t *at)
{
    return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
}

static inline void crc_store(uint8_t *at, uint32_t crc)
{
    for (int i = 0; i < CRC_SIZE; i++)
        at[i] = (uint8_t)(crc >> 8 * i);
}
