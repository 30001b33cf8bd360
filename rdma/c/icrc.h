/* The invariant CRC of RoCEv2. ib/roce/icrc.py is its documented twin. */

#pragma once

#include "loops.h"

#include <netinet/in.h>

enum { IPV4_ADDRESS = 4, IPV6_ADDRESS = 16, BTH_SIZE = 12 };
enum { ROUTE_HEADER_SIZE = 8, IPV4_SIZE = 20, IPV6_SIZE = 40, UDP_SIZE = 8 };
enum { DONT_FRAGMENT = 0x4000, IDENTIFICATION_AT = 4 };

typedef struct {
    uint8_t source[IPV6_ADDRESS], destination[IPV6_ADDRESS];
    uint32_t address_size, scope;
    uint16_t source_port, destination_port;
} Flow;

/* `packet` runs from the base header, which must be whole, to the padding. */
static uint32_t icrc_compute(const Flow *flow, const uint8_t *packet, size_t size,
                             size_t identification)
{
    uint8_t headers[ROUTE_HEADER_SIZE + IPV6_SIZE + UDP_SIZE + BTH_SIZE];
    uint8_t *ip = headers + ROUTE_HEADER_SIZE, *udp;
    size_t length = UDP_SIZE + size + CRC_SIZE;
    memset(headers, 0xFF, sizeof headers);
    if (flow->address_size == IPV4_ADDRESS) {
        ip[0] = 0x45;
        put(ip + 2, 2, IPV4_SIZE + length);
        put(ip + IDENTIFICATION_AT, 2, identification);
        put(ip + 6, 2, DONT_FRAGMENT);
        ip[9] = IPPROTO_UDP;
        memcpy(ip + 12, flow->source, IPV4_ADDRESS);
        memcpy(ip + 16, flow->destination, IPV4_ADDRESS);
        udp = ip + IPV4_SIZE;
    } else {
        ip[0] = 0x6F;
        put(ip + 4, 2, length);
        ip[6] = IPPROTO_UDP;
        memcpy(ip + 8, flow->source, IPV6_ADDRESS);
        memcpy(ip + 24, flow->destination, IPV6_ADDRESS);
        udp = ip + IPV6_SIZE;
    }
    put(udp, 2, flow->source_port);
    put(udp + 2, 2, flow->destination_port);
    put(udp + 4, 2, length);
    uint8_t *base = memcpy(udp + UDP_SIZE, packet, BTH_SIZE);
    base[4] = 0xFF;
    uint32_t crc = crc_update(&crc32_ieee, CRC_START, headers, base + BTH_SIZE - headers);
    return ~crc_update(&crc32_ieee, crc, packet + BTH_SIZE, size - BTH_SIZE);
}

/* The factor that undoes a shift through `size` bytes. A flow has few sizes. */
static uint32_t unshift(size_t size)
{
    static struct {
        size_t size;
        uint32_t factor;
    } known[61];
    size_t slot = size % (sizeof known / sizeof *known);
    if (known[slot].size != size) {
        uint32_t inverse_of_x = crc32_ieee.polynomial << 1 | 1;
        known[slot].factor = crc_power(&crc32_ieee, inverse_of_x, 8 * size);
        known[slot].size = size;
    }
    return known[slot].factor;
}

/* The ICRC follows the packet. Every identification passes, but the `likely` one costs least. */
static bool icrc_is_good(const Flow *flow, const uint8_t *packet, size_t size, size_t likely)
{
    uint32_t difference = icrc_compute(flow, packet, size, likely) ^ crc_load(packet + size);
    if (!difference || flow->address_size != IPV4_ADDRESS)
        return !difference;
    size_t shift = IPV4_SIZE - IDENTIFICATION_AT + UDP_SIZE + size;
    return crc_multiply(&crc32_ieee, difference, unshift(shift)) <= UINT16_MAX;
}
