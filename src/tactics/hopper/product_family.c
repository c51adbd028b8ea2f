/* Convolution and matrix product, one at a time: the tactics of kernels/hopper/product.cu. */
#include "base/integer.h"
#include "ir/layout.h"
#include "tactics/hopper/families.h"
#include "tactics/product/norm.h"

#include <math.h>

enum { BARRIER_BYTES = 512, MOST_STAGES = 16 };

typedef struct Choice {
  const Product *product;
  int rows, columns, groups; /* of a tile; warpgroups */
  int resident;              /* blocks on a multiprocessor */
  int split, sharers;
  bool one_tile, staged, in_turns;
  int stages, slots, strip_span, result_bytes;
} Choice;

static int groups_to_a_tile(const Choice *c) { return c->in_turns ? 1 : c->groups; }

static int stage_bytes(const Choice *c) {
  return (int)round_up((int64_t)(c->rows + c->columns * c->product->planes) * c->product->span, 1024);
}

/* In tiles of a whole cluster. */
static Dim tile_count(const Choice *c) {
  return dim_times(dim_ceil_div(c->product->rows, dim_of((int64_t)c->rows * c->sharers)),
                   ceil_div(c->product->columns, c->columns));
}

static Dim block_count(const Choice *c, const DeviceInfo *device) {
  const Dim room = dim_of(device->multiprocessors * c->resident / c->sharers);
  return dim_times(c->one_tile ? tile_count(c) : dim_min(tile_count(c), room),
                   (int64_t)c->split * c->sharers);
}

static bool share_out_memory(Choice *c, const DeviceInfo *device) {
  const int steps = (int)ceil_div(c->product->steps, c->split);
  if (c->staged) {
    const int row_bytes = (c->columns >> product_is_gated(c->product)) * product_result_size(c->product);
    if (row_bytes % 32) return false;
    c->strip_span = row_bytes % 128 == 0 ? 128 : row_bytes % 64 == 0 ? 64 : 32;
    const int strips = c->rows / 64 / groups_to_a_tile(c) * row_bytes / c->strip_span;
    /* A short product is all stores, and should not wait for one to start the next. */
    c->slots = c->product->residual ? strips : (int)min_of(strips, steps * c->product->depth <= 256 ? 8 : 2);
    c->result_bytes = 4 * c->groups * c->slots * 16 * c->strip_span;
  } else if (c->split > 1) {
    c->result_bytes = c->rows * c->columns * 4 / c->split * (c->split - 1);
  }
  const int fitting = (shared_budget(device, c->resident) - BARRIER_BYTES - c->result_bytes) / stage_bytes(c);
  c->stages = (int)min_of(min_of(fitting, MOST_STAGES), c->one_tile ? steps : MOST_STAGES);
  return c->stages >= min_of(c->one_tile ? steps : 3, 3);
}

static double estimate(const Choice *c, const Site *site) {
  const double in_turn = turns(site, dim_times(tile_count(c), (int64_t)c->split * c->sharers));
  const double together = fmin(in_turn, c->resident), area = (double)c->rows * c->columns;
  const double depth = product_step_work(c->product),
               steps = (double)ceil_div(c->product->steps, c->split) * in_turn;
  /* Reading the rows from shared memory slows a narrow tile. */
  const double multiplying =
      multiplying_seconds(site, 2 * c->rows * fmax(c->columns, 29 + 0.87 * c->columns) * depth);
  const double fetching = (double)stage_bytes(c) / MULTIPROCESSOR_INTAKE;
  const double waiting = steps > c->stages ? 0.94e-6 / c->stages / together : 0;
  const double finishing = area / (1 + 0.5 * product_is_gated(c->product)) / c->split / c->groups *
                               (c->staged ? 0.75e-10 : 1.36e-10) * (product_is_scaled(c->product) ? 1.5 : 1) /
                               together +
                           area * 1.6e-10 * (c->split - 1) / c->split;
  const double gathering = c->product->inputs->norm ? 0.11e-6 * c->rows / 64 / groups_to_a_tile(c) : 0;
  /* In turns, only the last tile is finished with the tensor cores idle, though by one group. */
  const double finished = c->in_turns ? 2 + 0.2 * in_turn : in_turn;
  return kernel_seconds(site, c->product->unit_count,
                        steps * (fmax(fmax(multiplying, fetching), waiting) + gathering) +
                            finished * finishing) +
         (c->split > 1 ? 0.57e-6 : 0) + (c->sharers > 1 ? 0.3e-6 : 0) +
         (!c->staged && in_turn > 1 ? 0.24e-6 : 0);
}

static bool is_promoted(const Product *product) {
  return product->planes == 2 || product_period(product) < product->steps;
}

/* Promoted sums are held twice, and split rows pass through registers. */
static int registers(const Choice *c) {
  const int statistics = c->product->inputs->norm ? 8 : 0;
  const int sums = c->rows / 64 / groups_to_a_tile(c) * c->columns / 2;
  return sums * (1 + is_promoted(c->product)) + (c->product->planes - 1) * c->product->span / 4 + statistics +
         36;
}

/* A whole warpgroup fetches where the others need its registers. */
static int threads(const Choice *c) {
  const bool lends =
      c->resident == 1 && c->groups > 1 && (c->in_turns || registers(c) > (c->groups == 2 ? 168 : 128));
  return 128 * c->groups + (lends ? 128 : 32);
}

static bool has_registers(const Choice *c) {
  const int lent = c->groups == 2 ? 232 : 160,
            warps = (int)ceil_div((4 * c->groups + 1) * (int64_t)c->resident, 4);
  return registers(c) <= (threads(c) % 128 ? min_of(512 / warps / 8 * 8, 255) : lent);
}

static void offer(const Site *site, Choice choice, Tactics *tactics) {
  if (is_promoted(choice.product) && (!has_registers(&choice) || choice.in_turns)) return;
  if (choice.product->planes == 2 && choice.rows > 64 * choice.groups) return;
  const int64_t columns = choice.product->columns;
  if (choice.columns > 16 && !choice.product->inputs[0].group &&
      ceil_div(columns, choice.columns) * choice.columns * 3 > round_up(columns, 16) * 4)
    return;
  if (choice.product->inputs[0].group && choice.columns != choice.product->inputs->tile_columns) return;
  const bool normalises = choice.product->inputs->norm;
  if (!share_out_memory(&choice, site->device)) return;
  const char *name =
      arena_format(site->arena, "%dx%d/%d, %d stages, %d resident%s%s%s%s%s%s", choice.rows, choice.columns,
                   choice.groups, choice.stages, choice.resident,
                   choice.split > 1 ? arena_format(site->arena, ", split %d", choice.split) : "",
                   choice.sharers > 1 ? ", multicast" : "", choice.in_turns ? ", in turns" : "",
                   choice.staged ? "" : ", direct", normalises ? ", normalising" : "",
                   product_is_gated(choice.product) ? ", gated" : "");
  PUSH(site->arena, *tactics,
       (Tactic){.unit_count = choice.product->unit_count,
                .name = name,
                .estimate = estimate(&choice, site),
                .choice = arena_copy(site->arena, &choice, sizeof choice)});
}

/* Two blocks fit a multiprocessor, so that the next layer's can wait beside this one's. */
static void offer_small_tiles(const Site *site, const Product *product, Tactics *tactics) {
  for (int groups = 1; groups <= 2; groups++)
    for (int columns = (int)max_of(16 * (int64_t)groups, product->inputs->tile_columns);
         columns <= 128 / groups; columns *= 2)
      for (int split = 1; split <= 8 && columns / (product_result_size(product) == 1 ? 16 : 8) % split == 0;
           split *= 2) {
        Choice choice = {product, 64 * groups, columns, groups, 2, split, 1, .one_tile = true};
        const int64_t blocks = dim_optimum(block_count(&choice, site->device));
        if (split > 1 && product->steps < 2 * split) break;
        if (blocks > 2 * (int64_t)site->device->multiprocessors &&
            (split > 1 || product->result_is_matrix || product->stores_vectors))
          break;
        offer(site, choice, tactics);
      }
}

static void offer_walking_tiles(const Site *site, const Product *product, Tactics *tactics) {
  static const struct {
    int rows, columns, groups, resident;
  } tiles[] = {{128, 256, 2, 1}, {256, 128, 2, 1}, {128, 192, 2, 1}, {192, 128, 3, 1}, {192, 192, 3, 1},
               {128, 128, 2, 1}, {128, 128, 1, 2}, {256, 96, 2, 1},  {256, 64, 2, 1},  {128, 64, 1, 2},
               {128, 64, 1, 3},  {64, 256, 1, 1},  {64, 128, 1, 2},  {64, 128, 1, 3},  {64, 96, 1, 3},
               {64, 64, 1, 2},   {64, 64, 1, 4},   {128, 32, 1, 3},  {128, 16, 1, 4}};

  for (int i = 0; i < COUNT_OF(tiles); i++)
    for (int sharers = 1; sharers <= 2; sharers++) {
      Choice choice = {product, tiles[i].rows, tiles[i].columns, tiles[i].groups, tiles[i].resident,
                       1,       sharers,       .staged = true};
      if (sharers == 1 || (product->steps >= 4 && choice.columns == MOST_TILE_COLUMNS && choice.groups > 1))
        offer(site, choice, tactics);
    }
  if (product->inputs->group && product->inputs->tile_columns != GROUPED_COLUMNS)
    offer(site, (Choice){product, 256, product->inputs->tile_columns, 2, 1, 1, 1, .staged = true}, tactics);
  for (int columns = 32; columns <= 96 && product->planes == 2; columns += 32)
    for (int groups = 2; groups <= 3; groups++)
      offer(site, (Choice){product, 64 * groups, columns, groups, 1, 1, 1, .staged = true}, tactics);
  /* Tiles small enough for one group strain the L2 cache, so in a long run it pays to share their weights. */
  for (int columns = 128; columns <= 192; columns += 64)
    for (int sharers = 1; sharers <= (product->steps >= 4 ? 2 : 1); sharers++) {
      const Choice choice = {product, 128, columns, 2, 1, 1, sharers, .staged = true, .in_turns = true};
      if (turns(site, tile_count(&choice)) > 1) offer(site, choice, tactics);
    }
}

static void offer_all(const Site *site, const Product *found, Tactics *tactics) {
  Product *product = arena_copy(site->arena, found, sizeof *found);
  /* Rows need not be evenly spaced, as when each image's follow a class token. */
  product->stores_vectors |= product->stored == product->result && product_fills_vectors(product) &&
                             layout_has_aligned_rows(product->result, product->column_axis);
  if (!product->inputs->norm && !product_is_gated(product)) offer_small_tiles(site, product, tactics);
  if (product->result_is_matrix || product->stores_vectors) offer_walking_tiles(site, product, tactics);
}

static void propose(const Site *site, Tactics *tactics) {
  Product product;
  if (site->device->sm == 90 && product_match_normalised(site, &product)) {
    if (product.inputs->norm->is_stored) product_take_gated(site, &product);
    if (!product.inputs->norm->is_stored) offer_all(site, &product, tactics);
  }
  for (int unit_count = 1; unit_count <= 2; unit_count++) {
    if (!hopper_match(site, 0, unit_count, &product) || !product_is_fetchable(&product)) continue;
    offer_all(site, &product, tactics);
    if (product_fit_tiles_to_groups(&product)) offer_all(site, &product, tactics);
    if (product_take_gated(site, &product) || product_take_shuffle(site, 0, &product) ||
        product_take_copies(site, 0, &product))
      offer_all(site, &product, tactics);
  }
}

static void emit(const Site *site, const Tactic *tactic, Recipe *recipe) {
  const Choice *c = tactic->choice;
  Launch *launch = recipe_launch(recipe, "hopper/product.cu");
  launch_steadily(launch, block_count(c, site->device));
  launch->step.threads = threads(c);
  const Setting settings[] = {{"THREADS", launch->step.threads},
                              {"TILE_ROWS", c->rows},
                              {"TILE_COLUMNS", c->columns},
                              {"GROUPS", c->groups},
                              {"RESIDENT", c->resident},
                              {"SPLIT", c->split},
                              {"SHARERS", c->sharers},
                              {"ONE_TILE", c->one_tile},
                              {"TURNS", c->in_turns},
                              {"STAGES", c->stages},
                              {"SLOTS", c->slots},
                              {"STRIP_SPAN", c->strip_span},
                              {"RESULT_BYTES", c->result_bytes}};
  launch_settings(launch, settings, COUNT_OF(settings));
  product_describe(
      launch, site, tactic->unit_count, c->product, "Product",
      (Transport){c->rows, c->rows, .strip_width = c->strip_span / product_result_size(c->product)});
  if (c->product->inputs->norm) norm_describe(launch, c->product);
  launch->cluster = c->split * c->sharers;
  launch_define_direction(launch);
  launch->step.shared_bytes = c->stages * stage_bytes(c) + c->result_bytes + BARRIER_BYTES;
  launch->step.tensor_cores = true;
}

const Family hopper_product = {"wgmma", false, propose, emit};
