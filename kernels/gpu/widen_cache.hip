// An 8-bit KV cache as halves, for a prompt whose tiles would decode each row many times.
#pragma once

// Grid: `stride` runs of WIDENED_ROWS positions at a time x (KV head, keys or values).
INLINE void widen_cache(const WidenCacheArgs& a) {
    const Place place = a.places[0];
    const int end = place.position + real_tokens(a);
    const int kv_head = block_y() / 2, row_octets = a.head_dim / 8;
    const Half* bytes = block_y() % 2 ? a.value_cache : a.key_cache;
    Half* halves = block_y() % 2 ? a.wide_values : a.wide_keys;
    const i64 page_halves = a.kv_heads * PAGE_TOKENS * a.head_dim;
    for (int first = block_x() * WIDENED_ROWS; first < end; first += a.stride * WIDENED_ROWS) {
        const int page = first / PAGE_TOKENS, rows = lesser(end - first, WIDENED_ROWS);
        if (first % PAGE_TOKENS == 0 && block_y() == 0 && thread_index() == 0)
            a.wide_pages[place.pages + page] = page * page_halves * sizeof(Half);
        const Half* from = shifted(bytes, page_at(a, place, first));
        Half* to = halves + page * page_halves;
        for (int index = thread_index(); index < rows * row_octets; index += THREADS) {
            const int position = first + index / row_octets, dimension = 8 * (index % row_octets);
            const Half* row = from + row_in_page<ByteCache>(a.head_dim, kv_head, position);
            const Half* octet = row + ByteCache::octet_start(dimension);
            store(to + row_in_page<HalfCache>(a.head_dim, kv_head, position) + dimension,
                  as_halves(ByteCache::fetch(octet, a.head_dim, dimension)));
        }
    }
}
