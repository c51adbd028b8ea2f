/* A segment tree over positions whose nodes hold merged byte ranges, so that a query costs little however
 * many buffers are live. Two lifetimes meet exactly when one holds the other's first position. */
#include "plan/occupancy.h"

#include "base/integer.h"

#include <string.h>

typedef struct Extent {
  int64_t start, end;
} Extent;
typedef ARRAY(Extent) Extents; /* sorted; none touch */

struct Occupancy {
  Arena *arena;
  int leaves;        /* position p is node leaves + p, and node n is the parent of 2n and 2n + 1 */
  Extents *covering; /* of buffers that are live at all of a node's positions */
  Extents *starting; /* of buffers whose first position is one of them */
};

enum { MAX_SETS = 3 * 32 };

Occupancy *occupancy_create(Arena *arena, int position_count) {
  Occupancy *occupancy = NEW(arena, Occupancy, 1);
  *occupancy = (Occupancy){arena, position_count, NEW(arena, Extents, 2 * (size_t)position_count),
                           NEW(arena, Extents, 2 * (size_t)position_count)};
  return occupancy;
}

/* From `along`, the nodes above the first position; from `across`, those that tile the lifetime. */
static int gather(int leaves, Lifetime life, Extents *along, Extents *across, Extents **sets) {
  int count = 0;
  for (int node = leaves + life.first; node; node /= 2) sets[count++] = &along[node];
  for (int low = leaves + life.first, high = leaves + life.last + 1; low < high; low /= 2, high /= 2) {
    if (low % 2) sets[count++] = &across[low++];
    if (high % 2) sets[count++] = &across[--high];
  }
  return count;
}

static int first_ending_after(const Extents *set, int64_t offset) {
  int low = 0;
  for (int high = set->count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (set->items[middle].end > offset)
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

static void merge_into(Arena *arena, Extents *set, Extent added) {
  const int first = first_ending_after(set, added.start - 1);
  int end = first;
  for (; end < set->count && set->items[end].start <= added.end; end++)
    added = (Extent){min_of(added.start, set->items[end].start), max_of(added.end, set->items[end].end)};
  const int following = set->count - end;
  if (end == first) PUSH(arena, *set, added);
  memmove(set->items + first + 1, set->items + end, (size_t)following * sizeof added);
  set->items[first] = added;
  set->count = first + 1 + following;
}

void occupancy_take(Occupancy *occupancy, Lifetime life, int64_t offset, int64_t bytes) {
  Extents *sets[MAX_SETS];
  const int count = gather(occupancy->leaves, life, occupancy->starting, occupancy->covering, sets);
  for (int i = 0; i < count; i++) merge_into(occupancy->arena, sets[i], (Extent){offset, offset + bytes});
}

int64_t occupancy_find(const Occupancy *occupancy, Lifetime life, int64_t from, int64_t bytes) {
  Extents *sets[MAX_SETS];
  const int count = gather(occupancy->leaves, life, occupancy->covering, occupancy->starting, sets);
  for (int i = 0, clear = 0; clear < count; i = (i + 1) % count, clear++) {
    const Extents *set = sets[i];
    for (int at = first_ending_after(set, from); at < set->count && set->items[at].start < from + bytes;
         at++) {
      from = set->items[at].end;
      clear = 0;
    }
  }
  return from;
}
