/* Plans for reductions of large tensors, where memory sets the pace. Sizes are fitted to an H100's timings.
 */
#include "tactics/general/reduce.h"

enum {
  SMALL_BLOCK = 256,
  LARGE_BLOCK = 512,
  RESIDENT_THREADS = 1024, /* several blocks, so that one loads while another combines or stores */
  MOST_CLUSTER = 8,
  MOST_ABREAST = 64,
  LOADS = 8,         /* that a thread has on their way */
  WIDEST_TOTAL = 16, /* bytes: a value and its position */
  LINE_BYTES = 128,
  STRIP_BYTES = 512,
  MOST_CACHED_BYTES = 64 << 10 /* for a block */
};

static int64_t kept_items(const ReducePlan *plan) { return dim_optimum(space_items(&plan->kept)); }
static int64_t depth_items(const ReducePlan *plan) { return dim_optimum(space_items(&plan->depth)); }
static int64_t item_terms(const ReducePlan *plan) {
  return (int64_t)space_lanes(&plan->kept) * space_lanes(&plan->depth);
}
static int64_t item_bytes(const ReducePlan *plan) { return plan->element_bytes * item_terms(plan); }

/* Two lines, unless that needs a large cluster. */
static int64_t columns_abreast(const ReducePlan *plan, int64_t sharers) {
  const int64_t line = min_of(power_of_two_from(LINE_BYTES / item_bytes(plan)), MOST_ABREAST),
                two = min_of(2 * line, MOST_ABREAST);
  return min_of(sharers * two <= 4 * (int64_t)SMALL_BLOCK ? two : line, power_of_two_from(kept_items(plan)));
}

/* With several passes, a block or a cluster takes no more terms than its registers hold, or failing that the
 * caches. Memory is then read once. */
static bool keep_terms_on_chip(const Site *site, ReducePlan *plan) {
  const int64_t depth = depth_items(plan), most = site->device->sm == 90 ? MOST_CLUSTER : 1;
  /* The fewer share a short row, the more sectors each store touches. */
  const int64_t fewest =
      plan->by_rows ? min_of(ceil_div(depth, LOADS / 2), 32) : min_of(ceil_div(depth, LOADS), 4);
  const int64_t sharers = max_of(ceil_div(depth * item_terms(plan), HELD_TERMS), fewest);
  const int64_t side = plan->by_rows ? 1 : columns_abreast(plan, sharers);
  const int64_t threads = sharers * side <= most * SMALL_BLOCK ? SMALL_BLOCK : LARGE_BLOCK;
  const int64_t across = min_of(power_of_two_from(sharers), threads / side);
  const int64_t splits = min_of(ceil_div(sharers, across), min_of(most, across));
  /* The usual plan serves rows that fill a block and fit it. */
  if (plan->by_rows && sharers <= LARGE_BLOCK && (item_bytes(plan) >= 16 || depth > SMALL_BLOCK))
    return false;
  if (depth * side * item_bytes(plan) > splits * MOST_CACHED_BYTES) {
    if (sharers > 2 * splits * across) return false;
    plan->resident_threads /= 2; /* for twice the registers */
  }
  plan->across = (int)across;
  /* Columns that allow no vectors start anywhere in a line, which wider strips waste less of. */
  const bool ragged = !plan->by_rows && item_terms(plan) == 1;
  plan->threads = (int)max_of(across * side, ragged ? LARGE_BLOCK : SMALL_BLOCK);
  plan->splits = (int)splits;
  plan->clustered = splits > 1;
  return true;
}

/* Blocks start at about one a nanosecond, so each must take kilobytes, even of rows that allow no vectors. */
static bool stream_rows(const Site *site, ReducePlan *plan) {
  const int64_t depth = depth_items(plan), each = item_bytes(plan) <= 2 ? 2 * LOADS : LOADS;
  plan->across = (int)min_of(power_of_two_from(ceil_div(depth, each)), SMALL_BLOCK);
  plan->threads = depth * item_bytes(plan) < 16 ? LARGE_BLOCK : SMALL_BLOCK;
  plan->splits = 1;
  return item_bytes(plan) < 16 && kept_items(plan) * plan->across >= 2 * busy_threads(site);
}

/* Each block of a launch that stores combines all that the last one left, which limits the splits. */
static int64_t most_splits(const Site *site, int64_t side) {
  return stores_terms(site) ? LARGE_BLOCK / side * MAX_SPLITS_A_THREAD : INT32_MAX;
}

/* Memory is fastest in long runs, so a block takes whole rows if they are short, else wide strips of them. */
static bool stream_columns(const Site *site, ReducePlan *plan) {
  const int64_t row = dim_optimum(run_items(plan->kept.runs)),
                strip = min_of(STRIP_BYTES / item_bytes(plan), SMALL_BLOCK);
  const int64_t room = (int64_t)site->device->multiprocessors * RESIDENT_THREADS / LARGE_BLOCK;
  int64_t side = row <= min_of(2 * strip, SMALL_BLOCK) ? row : strip;
  /* Narrower strips have more totals to combine, which pays only if too few loads would be on their way. */
  while (ceil_div(kept_items(plan), side) * most_splits(site, side) * item_terms(plan) < room && side > 16)
    side = power_of_two_from(side) / 2;
  const int64_t across = LARGE_BLOCK / side, each = depth_items(plan) / across;
  const int64_t splits = min_of(room / ceil_div(kept_items(plan), side), each / 4);
  plan->across = (int)across;
  plan->threads = (int)(across * side);
  plan->splits = (int)max_of(min_of(splits, most_splits(site, side)), 1);
  return each >= LOADS && depth_items(plan) >= 64;
}

bool reduce_plan_large(const Site *site, ReducePlan *plan) {
  if (kept_items(plan) * depth_items(plan) < 2 * busy_threads(site)) return false;
  if (LARGE_BLOCK * space_lanes(&plan->kept) * WIDEST_TOTAL > site->device->shared_per_block) return false;
  const bool rereads = reduce_rereads(site), by_columns = !plan->by_rows && plan->kept.run_count;
  plan->resident_threads = RESIDENT_THREADS;
  /* Every column's totals pass between the threads, which costs more than narrower loads do. */
  if (rereads && by_columns && plan->kept.runs->tile == 8) plan->kept.runs->tile = 4;
  /* Two short rows of halves share the arithmetic of a thread's indices. */
  if (plan->by_rows && plan->kept.run_count && plan->element_bytes == 2 && item_bytes(plan) < 8 &&
      depth_items(plan) <= (rereads ? 128 : 1))
    space_tile(&plan->kept, plan->kept.runs->axes[0], 2);
  if (rereads && keep_terms_on_chip(site, plan)) return true;
  return by_columns ? stream_columns(site, plan) : plan->by_rows && !rereads && stream_rows(site, plan);
}
