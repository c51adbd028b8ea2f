/* A convolution over a few channels, with the conversion before it and the max-pooling after it: the tactics
 * of kernels/product/stem.cu. */
#include "base/integer.h"
#include "ir/layout.h"
#include "tactics/ampere/families.h"
#include "tactics/hopper/families.h"
#include "tactics/product/pool.h"
#include "tactics/product/stem.h"

#include <math.h>

/* A stem with what follows it in the kernel. */
typedef struct Run {
  Stem stem;
  bool by_warps; /* by mma.sync, not wgmma */
  int unit_count;
  Pool pool;
} Run;

typedef struct Choice {
  const Run *run;
  const Stem *stem;
  int pixels;  /* of the convolution, in a tile's row */
  int pitch;   /* cells in a row of the patch */
  int tile[2]; /* of the result */
  int resident;
} Choice;

static int convolution_rows(const Choice *c) {
  return (c->tile[Y] - 1) * c->run->pool.stride[Y] + c->run->pool.size[Y];
}

static int patch_cells(const Choice *c) {
  const ProductInput *input = &c->stem->product.inputs[0];
  return ((convolution_rows(c) - 1) * input->stride[Y] + input->taps[Y]) * c->stem->planes * c->pitch;
}

/* Products read a few cells past the patch, and compute-sanitizer takes their two halves to lie apart.
 */
static int shared_bytes(const Choice *c) {
  return (stem_is_wide(c->stem) ? 272 : 128) * c->pixels + 16 * patch_cells(c) + 32 * c->pixels;
}

static Dim tile_count(const Choice *c) {
  Dim count = c->run->pool.result->shape->dims[0];
  for (int direction = X; direction <= Y; direction++)
    count =
        dim_mul(count, dim_ceil_div(image_size(c->run->pool.result, direction), dim_of(c->tile[direction])));
  return count;
}

static double estimate(const Choice *c, const Site *site) {
  const double in_turn = turns(site, dim_times(tile_count(c), ceil_div(c->stem->product.columns, 64)));
  const double products = (double)convolution_rows(c) / c->stem->stack;
  const double flops = products * 2048.0 * c->stem->steps * c->pixels;
  /* Each warp reads all the pixels for itself, as fast as shared memory gives them. */
  const double multiplying = c->run->by_warps
                                 ? fmax(mma_clocks(site->device, flops), flops / 2048) / site->device->hertz
                                 : multiplying_seconds(site, flops);
  const double waiting = 0.8e-6 * ceil(patch_cells(c) / 896.0) + products * (0.1e-6 + 2e-9 * c->pixels);
  return kernel_seconds(site, c->run->unit_count,
                        in_turn * (multiplying + waiting / fmin(in_turn, c->resident))) *
         (c->run->by_warps ? rival_handicap(site->device) : 1);
}

static void offer(const Site *site, const Run *found, Tactics *tactics) {
  const bool saturates = product_saturates(&found->stem.product) && !stem_is_wide(&found->stem);
  if ((found->pool.result->type != found->stem.product.operand && !saturates) ||
      !layout_has_aligned_rows(found->pool.result, 1))
    return;
  const Run *run = arena_copy(site->arena, found, sizeof *found);
  const Stem *stem = &run->stem;
  const int64_t width = max_of(dim_optimum(image_size(run->pool.result, X)), 1);
  for (int pitch = 32; pitch <= 128; pitch *= 2)
    for (int height = stem->stack; height <= (stem->stack > 1 ? 16 : 8); height *= 2) {
      const int64_t across =
          ceil_div(width, (pitch - (stem->reach - 1) - run->pool.size[X]) / run->pool.stride[X] + 1);
      Choice choice = {run, stem, 0, pitch, {(int)ceil_div(width, across), height}, 0};
      choice.pixels = (int)round_up((choice.tile[X] - 1) * run->pool.stride[X] + run->pool.size[X], 16);
      if (pitch > 32 && choice.pixels + stem->reach - 1 <= pitch / 2) continue;
      const int registers =
          4 * stem->steps + choice.pixels * (stem_is_wide(stem) ? 6 : 3) / 4 + (run->by_warps ? 70 : 50);
      choice.resident = (int)min_of(min_of(512 / registers, 5),
                                    site->device->shared_per_multiprocessor / (shared_bytes(&choice) + 1024));
      if (choice.resident < 2) continue;
      PUSH(site->arena, *tactics,
           (Tactic){.unit_count = run->unit_count,
                    .name = arena_format(site->arena, "%dx%d, %d resident%s", choice.tile[Y], choice.tile[X],
                                         choice.resident, stem->stack > 1 ? ", stacked" : ""),
                    .estimate = estimate(&choice, site),
                    .choice = arena_copy(site->arena, &choice, sizeof choice)});
    }
}

static void offer_with_copies(const Site *site, Run run, Tactics *tactics) {
  do offer(site, &run, tactics);
  while (pool_take_copies(site, run.unit_count++, &run.pool));
}

static void propose(const Site *site, bool by_warps, Tactics *tactics) {
  for (int converts = 0; converts <= 1; converts++) {
    Stem stem;
    if (!stem_match(site, converts, &stem)) continue;
    Run run = {stem, by_warps, stem.unit_count, {stem.product.result, .size = {1, 1}, .stride = {1, 1}}};
    Run stacked = run;
    int stack = stem.product.columns <= 16 ? 4 : stem.product.columns <= 32 ? 2 : 1;
    while (!stem_stack(&stacked.stem, stack, Y)) stack /= 2;
    offer_with_copies(site, stacked, tactics);
    if (value_only_user(stem.product.result) && pool_match(site, run.unit_count++, &stem.product, &run.pool))
      offer_with_copies(site, run, tactics);
  }
}

static void propose_wgmma(const Site *site, Tactics *tactics) {
  if (site->device->sm == 90) propose(site, false, tactics);
}

static void propose_mma(const Site *site, Tactics *tactics) { propose(site, true, tactics); }

static void emit(const Site *site, const Tactic *tactic, Recipe *recipe) {
  const Choice *c = tactic->choice;
  const Stem *stem = c->stem;
  const int64_t column_tiles = ceil_div(stem->product.columns, 64);
  Launch *launch = recipe_launch(recipe, "product/stem.cu");
  const Setting settings[] = {
      {"BY_WARPS", c->run->by_warps}, {"STACK", stem->stack},
      {"PIXELS", c->pixels},          {"PITCH", c->pitch},
      {"TILE_WIDTH", c->tile[X]},     {"TILE_HEIGHT", c->tile[Y]},
      {"RESIDENT", c->resident},
  };
  launch_settings(launch, settings, COUNT_OF(settings));
  launch_define_size(launch, "IMAGES", stem->product.result->shape->dims[0]);
  stem_describe(launch, site, tactic->unit_count, stem, "Product");
  pool_describe(launch, site, &c->run->pool);

  const int64_t room = max_of((int64_t)site->device->multiprocessors * c->resident / column_tiles, 1);
  launch->step.grid[0] = dim_times(dim_min(tile_count(c), dim_of(room)), column_tiles);
  launch->step.threads = 128;
  launch->step.shared_bytes = shared_bytes(c);
  launch->step.tensor_cores = true;
}

const Family hopper_stem = {"stem", false, propose_wgmma, emit};
const Family ampere_stem = {"mma_stem", false, propose_mma, emit};
