/* Kernels, timings and engines kept between builds, by the hash of all that went into them.
 * A cache that cannot be read or written costs time and a warning, never a failure. Safe on several threads.
 */
#pragma once

#include "base/table.h"

typedef struct Cache Cache;

/* NULL, which the other functions accept, if the options turn caching off. */
Cache *cache_open(Arena *arena, const kiln_build_options *options);

/* `data` is NULL for an entry that is absent or damaged. */
Bytes cache_get(const Cache *cache, Arena *arena, Hash key);
void cache_put(Cache *cache, Hash key, Bytes content);

/* Deletes the entries used longest ago until the cache is within its size cap. */
void cache_trim(Cache *cache);
