/* The namespace, address and port filters, and the table that holds every filter's values. */
#pragma once
#include "namespaces.h"

enum filter {
	FILTER_PID,
	FILTER_COMM,
	FILTER_UID,
	FILTER_CGROUP,
	FILTER_CONTAINER,
	FILTER_POD,
	FILTER_UNIT,
	FILTER_EXCLUDE_COMM,
	FILTER_NETNS,
	FILTER_PORT,
	FILTER_LPORT,
	FILTER_RPORT,
	FILTER_EXCLUDE_PORT,
	FILTER_ADDR,
	FILTER_LADDR,
	FILTER_RADDR,
	FILTER_EXCLUDE_ADDR,
};
EXPORT(enum, filter);

/* IPv6, or IPv4 mapped into it. All ones is an address that is not known. */
struct address {
	u32 words[4];
};

/* A connection's addresses and ports as one end sees them: l is that end, and r the other. A port
 * of 0 is not known. */
struct tuple {
	struct address laddr;
	struct address raddr;
	u32 netns;
	u16 lport;
	u16 rport;
} COPIED_IN_WORDS;

/* Matching by prefix serves networks and exact values alike. */
struct filter_key {
	u32 prefix_bits;
	u16 filter;
	u16 ip_version;
	u32 value[4];
};
DEFINE_MAP(filter_values, LPM_TRIE, 1 << 16, struct filter_key, u8);

/* For each port, a bit for each port filter that lists it. This is far quicker than the trie. */
struct port_table {
	u8 filters[1 << 16];
};
DEFINE_MAP(port_filters, ARRAY, 1, u32, struct port_table);
#define PORT_FILTERS (1 << FILTER_PORT | 1 << FILTER_LPORT | 1 << FILTER_RPORT | 1 << FILTER_EXCLUDE_PORT)
#define ADDRESS_FILTERS (1 << FILTER_ADDR | 1 << FILTER_LADDR | 1 << FILTER_RADDR)

INLINE struct address unknown_address(void)
{
	return (struct address){ { ~0u, ~0u, ~0u, ~0u } };
}

INLINE struct address ipv4_address(u32 address)
{
	return (struct address){ { 0, 0, __builtin_bswap32(0xffff), address } };
}

/* 4, 6, or 0 for an unknown address. */
INLINE int ip_version(const struct address *address)
{
	if (address->words[0] == ~0u)
		return 0;
	return address->words[0] | address->words[1] | (address->words[2] ^ __builtin_bswap32(0xffff)) ?
		       6 : 4;
}

INLINE bool same_address(const struct address *a, const struct address *b)
{
	return !((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1]) |
		 (a->words[2] ^ b->words[2]) | (a->words[3] ^ b->words[3]));
}

INLINE bool filtering(enum filter filter)
{
	return SETTINGS.filters >> filter & 1;
}

INLINE bool bytes_listed(enum filter filter, int version, const u32 *value)
{
	struct filter_key key = { 160, filter, version, { value[0], value[1], value[2], value[3] } };

	return map_find(filter_values, &key) != NULL;
}

INLINE bool number_listed(enum filter filter, u32 number)
{
	u32 value[4] = { __builtin_bswap32(number) };

	return bytes_listed(filter, 0, value);
}

SUBPROGRAM int words_listed(u32 filter, u32 first, u32 second, u32 third, u32 fourth)
{
	struct address address = { { first, second, third, fourth } };

	return bytes_listed(filter, ip_version(&address), address.words);
}

INLINE bool address_listed(enum filter filter, const struct address *address)
{
	const u32 *words = address->words;

	return words_listed(filter, words[0], words[1], words[2], words[3]);
}

INLINE bool netns_wanted(u32 netns)
{
	return !filtering(FILTER_NETNS) || netns_listed(1 << FILTER_NETNS, netns);
}

/* Stock verifiers forget that a byte-swapped port has 16 bits, while the compiler knows it and
 * would drop a plain mask. The empty asm hides that from the compiler. */
INLINE u32 filters_listing(const struct port_table *table, u64 port)
{
	asm volatile("" : "+r"(port));
	return table->filters[port & 0xffff] << FILTER_PORT;
}

/* Each end has a port on either side of NAT. */
INLINE bool ports_wanted(u16 lport, u16 rport, u16 other_lport, u16 other_rport)
{
	u32 in_use = SETTINGS.filters & PORT_FILTERS;
	struct port_table *table = in_use ? map_single(port_filters) : NULL;

	if (!table)
		return true;

	u32 local = filters_listing(table, lport) | filters_listing(table, other_lport);
	u32 remote = filters_listing(table, rport) | filters_listing(table, other_rport);

	local &= ~(1 << FILTER_RPORT);
	remote &= ~(1 << FILTER_LPORT);
	return (local | remote) == (in_use & ~(1 << FILTER_EXCLUDE_PORT));
}

/* A bit for each address filter that lists the tuple. */
INLINE u32 filters_of_addresses(const struct tuple *tuple)
{
	u32 listing = 0;

	if (filtering(FILTER_LADDR) && address_listed(FILTER_LADDR, &tuple->laddr))
		listing |= 1 << FILTER_LADDR;
	if (filtering(FILTER_RADDR) && address_listed(FILTER_RADDR, &tuple->raddr))
		listing |= 1 << FILTER_RADDR;
	if (filtering(FILTER_ADDR) && (address_listed(FILTER_ADDR, &tuple->laddr) ||
				       address_listed(FILTER_ADDR, &tuple->raddr)))
		listing |= 1 << FILTER_ADDR;
	return listing;
}

INLINE bool address_excluded(const struct tuple *tuple)
{
	return address_listed(FILTER_EXCLUDE_ADDR, &tuple->laddr) ||
	       address_listed(FILTER_EXCLUDE_ADDR, &tuple->raddr);
}

/* A port or address matches on either side of NAT. Where there is none, `translated` is `tuple`. */
INLINE bool ends_wanted(const struct tuple *tuple, const struct tuple *translated)
{
	if (!ports_wanted(tuple->lport, tuple->rport, translated->lport, translated->rport) ||
	    !netns_wanted(tuple->netns))
		return false;
	if (filtering(FILTER_EXCLUDE_ADDR) &&
	    (address_excluded(tuple) || (translated != tuple && address_excluded(translated))))
		return false;

	u32 missing = SETTINGS.filters & ADDRESS_FILTERS & ~filters_of_addresses(tuple);

	if (missing && (translated == tuple || missing & ~filters_of_addresses(translated)))
		return false;
	return !SETTINGS.ip_version ||
	       SETTINGS.ip_version == (ip_version(&tuple->laddr) ?: ip_version(&tuple->raddr));
}

INLINE bool tuple_wanted(const struct tuple *tuple)
{
	return ends_wanted(tuple, tuple);
}
