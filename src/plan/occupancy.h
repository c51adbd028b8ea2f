/* Which bytes of the scratch arena are taken at which positions. */
#pragma once

#include "plan/lifetimes.h"

typedef struct Occupancy Occupancy;

Occupancy *occupancy_create(Arena *arena, int position_count);
void occupancy_take(Occupancy *occupancy, Lifetime life, int64_t offset, int64_t bytes);
/* The lowest offset from `from` on where `bytes` are free for all of `life`. */
int64_t occupancy_find(const Occupancy *occupancy, Lifetime life, int64_t from, int64_t bytes);
