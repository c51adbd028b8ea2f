/* Fused attention: the tactics of kernels/hopper/attention.cu. */
#include "base/integer.h"
#include "tactics/hopper/attention.h"
#include "tactics/hopper/families.h"

enum { BARRIER_BYTES = 256, MOST_STAGES = 3, MOST_KEYS = 256 };

typedef struct Choice {
  const FusedAttention *attention;
  int keys, groups, resident;
  bool overlaps, staged;
  int most_steps, stages, terms;
} Choice;

static int row_halves(const HeadTensor *tensor) { return tensor->panels * tensor->width; }

static int shared_bytes(const Choice *c) {
  const int keys = row_halves(&c->attention->key), values = row_halves(&c->attention->value);
  return 2 * (64 * c->groups * keys + c->stages * c->keys * (keys + values)) + BARRIER_BYTES;
}

static Dim block_count(const Choice *c) {
  return dim_mul(c->attention->heads, dim_ceil_div(c->attention->queries, dim_of(64 * (int64_t)c->groups)));
}

/* Beside its tiles, a thread needs this many more; the counts are what the compiler was seen to take. */
static bool fits_registers(const Choice *c) {
  const int scores = c->keys / 2 + c->terms * c->keys / 8, weights = c->keys / 4;
  const int sums = row_halves(&c->attention->value) / 2;
  const int64_t needed = c->most_steps == 1 ? max_of(scores, weights + sums) + 40
                         : c->overlaps      ? scores + sums + weights + 36
                                            : scores + sums + 44;
  /* Operands that are loaded where they are used need room as well. */
  const int loading = c->attention->only_scale > 0 || c->terms ? 0 : 16;
  return needed + loading <= min_of(512 / (c->groups * c->resident) / 8 * 8, 255);
}

static bool fit(Choice *c, const DeviceInfo *device) {
  c->most_steps = (int)ceil_div(dim_range(c->attention->keys).max, c->keys);
  c->terms = c->attention->term_count;
  if (!fits_registers(c)) c->terms = 0;
  c->stages = (int)min_of(c->most_steps, MOST_STAGES);
  if (c->stages > 2 && shared_bytes(c) > shared_budget(device, c->resident)) c->stages = 2;
  return fits_registers(c) && shared_bytes(c) <= shared_budget(device, c->resident) &&
         (!c->overlaps || c->most_steps > 1);
}

/* A warpgroup's products and softmax take turns; those of different warpgroups run side by side. */
static double estimate(const Choice *c, const Site *site) {
  const FusedAttention *a = c->attention;
  const double in_turn = turns(site, block_count(c)), together = fmin(in_turn, c->resident);
  const double seen =
      fmin((double)dim_optimum(a->keys),
           (double)dim_optimum(dim_add(a->queries, dim_times(a->lead, 2))) / 2 + 32 * c->groups);
  const double steps = ceil(seen / c->keys), scores = 64 * steps * c->keys;
  const double row_tiles = (double)ceil_div(dim_optimum(a->queries), 64);
  const double groups = row_tiles / ceil(row_tiles / c->groups), depth = a->key.size + row_halves(&a->value);
  const double multiplying = multiplying_seconds(site, 2 * scores * depth) * (1 + 16.0 / c->keys);
  const double softmax = scores * (a->only_scale > 0 ? 4.2e-11 : c->terms ? 5e-11 : 6.5e-11) + steps * 4e-8;
  const double fetching = in_turn * 2 * depth * (64 * groups + steps * c->keys) / MULTIPROCESSOR_INTAKE;
  const double alone = multiplying * (c->overlaps ? 0.6 : 1) + softmax + steps * 1.5e-7 + 1e-6;
  const double crowded = in_turn * groups * (fmax(multiplying, softmax) + 0.3 * fmin(multiplying, softmax));
  const double storing = c->staged ? 1.5e-7 : in_turn * groups * 1e-7;
  const double busy =
      pow(pow(ceil(in_turn / together) * alone, 3) + pow(crowded, 3) + pow(fetching, 3), 1.0 / 3);
  return kernel_seconds(site, a->unit_count, busy + storing);
}

static void offer(const Site *site, Choice choice, Tactics *tactics) {
  if (!fit(&choice, site->device)) return;
  const char *name = arena_format(site->arena, "%dx%d, %d stages, %d resident%s%s", 64 * choice.groups,
                                  choice.keys, choice.stages, choice.resident,
                                  choice.overlaps ? ", overlapped" : "", choice.staged ? "" : ", direct");
  PUSH(site->arena, *tactics,
       (Tactic){.unit_count = choice.attention->unit_count,
                .name = name,
                .estimate = estimate(&choice, site),
                .choice = arena_copy(site->arena, &choice, sizeof choice)});
}

static void offer_blocks(const Site *site, const FusedAttention *attention, int keys, Tactics *tactics) {
  static const struct {
    int groups, resident;
  } blocks[] = {{1, 2}, {1, 3}, {1, 4}, {2, 1}, {2, 2}, {3, 1}, {4, 1}};
  /* Results are staged where the warp's own queries were. */
  const bool can_stage = attention->result_is_mapped && attention->value.width == attention->query.width &&
                         attention->value.panels <= attention->query.panels;
  for (int i = 0; i < COUNT_OF(blocks); i++) {
    if (dim_range(attention->queries).max <= 64 * (int64_t)(blocks[i].groups - 1)) break;
    for (int overlaps = 0; overlaps <= 1; overlaps++) {
      Choice choice = {attention, keys, blocks[i].groups, blocks[i].resident, .overlaps = overlaps};
      if (!can_stage || (i == 0 && turns(site, block_count(&choice)) <= 2)) offer(site, choice, tactics);
      choice.staged = true;
      if (can_stage) offer(site, choice, tactics);
    }
  }
}

static void propose(const Site *site, Tactics *tactics) {
  FusedAttention found;
  if (!fused_attention_match(site, &found)) return;
  const FusedAttention *attention = arena_copy(site->arena, &found, sizeof found);
  static const int limits[] = {MOST_KEYS, 128, 96, 64};
  const int64_t length = dim_range(found.keys).max;
  for (int i = 0, before = 0; i < COUNT_OF(limits); i++) {
    /* As few tiles as the limit allows, evenly filled. */
    const int keys = (int)round_up(ceil_div(length, ceil_div(length, limits[i])), 16);
    if (keys != before && (i > 0 || length <= MOST_KEYS))
      offer_blocks(site, attention, before = keys, tactics);
  }
}

static void emit(const Site *site, const Tactic *tactic, Recipe *recipe) {
  const Choice *c = tactic->choice;
  Launch *launch = recipe_launch(recipe, "hopper/attention.cu");
  /* Lengths that need the ring refilled can all share a kernel. */
  const Setting settings[] = {{"KEYS", c->keys},
                              {"GROUPS", c->groups},
                              {"RESIDENT", c->resident},
                              {"STAGES", c->stages},
                              {"MOST_STEPS", c->most_steps > c->stages ? INT32_MAX : c->most_steps},
                              {"OVERLAPS", c->overlaps},
                              {"TERMS", c->terms},
                              {"GUARDED", c->attention->pattern.guarded},
                              {"STAGED", c->staged}};
  launch_settings(launch, settings, COUNT_OF(settings));
  launch_define_neighbours(launch);
  fused_attention_describe(launch, site, c->attention, c->keys, c->terms, c->staged);
  launch->step.grid[0] = block_count(c);
  launch->step.threads = 128 * c->groups;
  launch->step.shared_bytes = shared_bytes(c);
  launch->step.tensor_cores = true;
}

const Family hopper_attention = {"attention", false, propose, emit};
