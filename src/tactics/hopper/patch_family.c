/* Convolutions whose taps slide over a patch in shared memory: the tactics of kernels/hopper/patch.cu. */
#include "base/integer.h"
#include "ir/layout.h"
#include "tactics/hopper/families.h"
#include "tactics/product/pool.h"
#include "tactics/product/stem.h"

enum { BARRIER_BYTES = 1024, MOST_STAGES = 32, MOST_TAPS = 49, MOST_REACH = 16, MOST_TAIL_COLUMNS = 32 };

/* What shares the kernel. At most one of the last two reads the result while it is in shared memory. */
typedef struct Company {
  const Stem *stem; /* computes the patches */
  const Pool *pool;
  const Product *tail;
} Company;

typedef struct Choice {
  const Product *product;
  Company with;
  int height, parts, strip_groups, column_groups, resident;
  int patches, stages;
  bool kept;
} Choice;

static int unit_count(const Choice *c) {
  return (c->with.stem ? c->with.stem->unit_count : 0) + c->product->unit_count +
         (c->with.pool ? pool_unit_count(c->with.pool) : c->with.tail != NULL);
}

static int threads(const Choice *c) {
  return 128 * c->strip_groups * c->column_groups + 32 * (c->with.stem ? c->strip_groups : 2);
}

/* In one product. */
static int strip_pixels(const Choice *c) { return 8 * c->height / c->product->stack; }

/* The pixels that a strip reads. */
static int patch_size(const Choice *c, int direction) {
  const ProductInput *input = c->product->inputs;
  return ((direction == X ? 8 : c->height) - 1) * input->stride[direction] + product_reach(input, direction) +
         1;
}

/* ---- A patch that a stem computes, as kernels/hopper/patch_stem.cuh lays it out ---- */

static int cell_lines(const Choice *c) { return (int)ceil_div(patch_size(c, X), c->with.stem->stack); }

/* How many cells further down the last tap lies. */
static int cells_below(const Stem *stem) {
  return product_reach(stem->product.inputs, Y) / stem->product.inputs->stride[Y];
}

/* Odd, so that a row of cells is stored to different banks. */
static int line_cells(const Choice *c) { return (patch_size(c, Y) + cells_below(c->with.stem)) | 1; }

static int stem_columns(const Choice *c) {
  return (int)round_up((cell_lines(c) - 1) * line_cells(c) + patch_size(c, Y), 16);
}

static int registers(const Choice *c) { return 512 / (int)ceil_div(threads(c), 128) / 8 * 8; }

/* The columns of a product whose sums fit beside the stem's weights. Open sizes take registers too. */
static int most_columns(const Choice *c) {
  const int others =
      c->with.pool && !dim_is_constant(dim_mul(c->product->size[X], c->product->size[Y])) ? 52 : 36;
  return (int)min_of((registers(c) - 4 * c->with.stem->steps - others) / 8 * 16, 256);
}

/* The columns of one product. Given as many as the strip's, the assembler holds both sets of sums at once. */
static int stem_turn(const Choice *c) {
  const int most = most_columns(c) * 7 / 8 / 16 * 16; /* addresses take the rest */
  const int64_t count = ceil_div(stem_columns(c), most);
  const int columns = (int)round_up(ceil_div(stem_columns(c), count), 16);
  return columns != strip_pixels(c) ? columns : columns + (columns < most_columns(c) ? 16 : -16);
}

static int sheet_cells(const Choice *c) {
  return (int)round_up(stem_columns(c), stem_turn(c)) + (c->with.stem->reach - 1) * line_cells(c) +
         cells_below(c->with.stem);
}

/* What follows the pixels: room for 16 wasted columns, and the cells. */
static int stem_bytes(const Choice *c) {
  const Stem *stem = c->with.stem;
  return 16 * 128 + 16 * stem->product.inputs->stride[Y] * stem->planes * sheet_cells(c);
}

static int input_pitch(const Choice *c) {
  return (cell_lines(c) + c->with.stem->reach - 1) * stem_cell_pixels(c->with.stem);
}

/* The pixels of a strip's input that each lane of the converting warp holds. */
static int held_pixels(const Choice *c) {
  const ProductInput *input = c->with.stem->product.inputs;
  const int64_t rows = (patch_size(c, Y) - 1) * input->stride[Y] + input->taps[Y];
  return (int)ceil_div(rows * input_pitch(c), 32);
}

static bool stem_fits_registers(const Choice *c) {
  const int64_t converting =
      held_pixels(c) * max_of(c->with.stem->product.inputs->channels, 2) + input_pitch(c) + 30;
  return converting <= registers(c) && max_of(strip_pixels(c), 32) <= most_columns(c);
}

/* ---- Any patch ---- */

static int patch_pitch(const Choice *c) {
  const int stride = c->product->inputs->stride[X];
  return c->with.stem ? (cell_lines(c) * c->with.stem->stack / stride | 1) * stride : patch_size(c, X);
}

static int patch_bytes(const Choice *c) {
  const int64_t pixels = round_up((int64_t)patch_pitch(c) * patch_size(c, Y) * c->product->span, 128);
  return (int)round_up(pixels + (c->with.stem ? stem_bytes(c) : 0), 1024);
}

static int fetched_rows(const Choice *c) {
  const Product *product = c->product;
  const bool narrow =
      c->kept && product->columns <= 32 && product->stack == 1 && !c->with.stem && !product->inputs->group;
  return narrow ? 32 : 64 * c->column_groups;
}

static int weights_bytes(const Choice *c) { return fetched_rows(c) * c->product->span; }

/* Results of FP32 leave from registers. */
static int strip_bytes(const Choice *c) {
  const int size = product_result_size(c->product);
  return size == 4 ? 0 : c->height * 512 * size / c->product->stack;
}

static int bytes_beside_weights(const Choice *c) {
  return c->strip_groups * c->parts * (c->patches * patch_bytes(c) + c->column_groups * strip_bytes(c)) +
         (64 * c->column_groups - fetched_rows(c)) * c->product->span + BARRIER_BYTES;
}

static int64_t column_tiles(const Choice *c) {
  return ceil_div(c->product->columns, 64 * (int64_t)c->column_groups);
}

static Dim tile_count(const Choice *c) {
  const Dim in_image = dim_mul(dim_ceil_div(c->product->size[X], dim_of(8)),
                               dim_ceil_div(c->product->size[Y], dim_of(c->height)));
  const Dim strips = dim_mul(c->product->result->shape->dims[0], in_image);
  return dim_times(dim_ceil_div(strips, dim_of((int64_t)c->strip_groups * c->parts)), column_tiles(c));
}

/* One patch is enough if it covers all channels and another warpgroup multiplies while it is refilled. A stem
 * has just one, and leaves no warp to keep fetching weights. */
static bool share_out_memory(Choice *c, const DeviceInfo *device) {
  const Product *product = c->product;
  const bool computes = c->with.stem;
  const bool one_will_do = product->inputs[0].channels <= product->depth && c->strip_groups * c->resident > 1;
  for (int keeping = product->steps <= MOST_STAGES; keeping >= computes; keeping--)
    for (c->patches = 2 - computes; c->patches >= 2 - one_will_do; c->patches--) {
      c->kept = keeping;
      const int fitting = (shared_budget(device, c->resident) - bytes_beside_weights(c)) / weights_bytes(c);
      c->stages = (int)min_of(fitting, min_of(product->steps, MOST_STAGES));
      if (c->stages >= (keeping ? product->steps : 4)) return true;
    }
  return false;
}

/* Counted, not fitted: its products, the clocks that each column takes to store, and an epilogue. */
static double stem_seconds(const Choice *c, const Site *site, double together) {
  const double columns = stem_columns(c);
  return c->strip_groups * columns *
             (multiplying_seconds(site, 2048.0 * c->with.stem->steps) + 1.5 / site->device->hertz) +
         (0.38e-6 + columns * 2e-9) / together;
}

static double estimate(const Choice *c, const Site *site) {
  const double in_turn = turns(site, tile_count(c)), pixels = strip_pixels(c);
  const double together = fmin(in_turn, c->resident) * fmax(0.7 * c->strip_groups, 1);
  const double products = c->strip_groups * c->parts * c->column_groups * c->product->steps;
  const double multiplying = multiplying_seconds(site, products * 128 * product_step_work(c->product) *
                                                           fmax(0.95 * pixels, 32 + 0.44 * pixels));
  const double patches = (double)(c->strip_groups * c->parts * patch_bytes(c)) *
                         (double)ceil_div(c->product->inputs[0].channels, c->product->depth);
  const double fetching =
      (patches + (c->kept ? 0 : c->product->steps * weights_bytes(c))) / MULTIPROCESSOR_INTAKE;
  const double tail =
      c->with.tail ? 0.2e-6 + c->parts * c->height * 8e-9 * (double)ceil_div(c->with.tail->columns, 8) : 0;
  const double finishing =
      0.38e-6 + c->parts * pixels * (c->product->result_is_matrix ? 1.5e-9 : 8e-9) + tail;
  const double converting = c->with.stem ? 1.2e-6 + held_pixels(c) * 30e-9 : 0; /* one trip to memory */
  const double busy =
      c->with.stem ? multiplying + stem_seconds(c, site, together) : fmax(multiplying, fetching);
  return kernel_seconds(site, unit_count(c), in_turn * fmax(busy + finishing / together, converting));
}

/* Once the card is at its power limit, kept weights and two patches are 4% faster than the higher strips that
 * leave no room for them. A trial is too short to show that. */
static bool loses_in_the_long_run(const Site *site, const Choice *c) {
  Choice roomy = {c->product,         c->with,      .height = 20, .parts = 1, .strip_groups = 2,
                  .column_groups = 1, .resident = 1};
  return (c->patches == 1 || !c->kept) && c->product->stack == 1 && c->product->span == 128 &&
         turns(site, tile_count(&roomy)) >= 8 && share_out_memory(&roomy, site->device) && roomy.kept &&
         roomy.patches == 2;
}

static bool offer(const Site *site, Choice choice, Tactics *tactics) {
  if ((choice.with.stem && !stem_fits_registers(&choice)) || !share_out_memory(&choice, site->device) ||
      (!choice.with.stem && loses_in_the_long_run(site, &choice)))
    return false;
  const char *name = arena_format(
      site->arena, "%dx8x%d by %dx%d, %d stages%s, %d resident%s%s", choice.parts, choice.height,
      choice.strip_groups, choice.column_groups, choice.stages, choice.kept ? " kept" : "", choice.resident,
      choice.product->stack > 1 ? ", stacked" : "", choice.with.stem ? ", with stem" : "");
  PUSH(site->arena, *tactics,
       (Tactic){.unit_count = unit_count(&choice),
                .name = name,
                .estimate = estimate(&choice, site),
                .choice = arena_copy(site->arena, &choice, sizeof choice)});
  return true;
}

static bool suits(const Product *product, int most_stride) {
  const ProductInput *input = &product->inputs[0];
  const int taps = input->taps[X] * input->taps[Y];
  return product->planes == 1 && product_period(product) == product->steps && input->node->op == OP_CONV &&
         input->node->window->rank == 2 && taps > 1 && taps <= MOST_TAPS && input->stride[X] <= most_stride &&
         input->stride[Y] <= most_stride && product_reach(input, X) <= MOST_REACH &&
         product_reach(input, Y) <= MOST_REACH && layout_has_aligned_rows(input->x, 1);
}

/* The height, in rows of a product, that cuts the image evenly into strips of `most` or fewer. */
static int even_height(const Product *product, int most) {
  const int64_t image_height = ceil_div(max_of(dim_optimum(product->size[Y]), 1), product->stack);
  return (int)round_up(ceil_div(image_height, ceil_div(image_height, most)),
                       product_result_size(product) == 1 ? 4 : 2);
}

/* A warpgroup computes, multiplies and finishes in turn, so it takes several to keep the tensor cores busy.
 * Each count gets the highest few strips that fit. */
static void offer_stem_shapes(const Site *site, const Product *product, Company with, Tactics *tactics) {
  for (int groups = 2; groups <= 4; groups++)
    for (int most = 32, last = 0, offered = 0; most >= 4 && offered < 3; most -= 2) {
      const int height = even_height(product, most);
      if (height != last)
        offered += offer(site, (Choice){product, with, height * product->stack, 1, groups, 1, .resident = 1},
                         tactics);
      last = height;
    }
}

static void offer_shapes(const Site *site, const Product *found, Company with, Tactics *tactics) {
  static const struct {
    int strip_groups, column_groups, resident;
  } blocks[] = {{1, 1, 2}, {2, 1, 1}, {1, 2, 1}};
  const Product *product = arena_copy(site->arena, found, sizeof *found);
  if (with.stem) {
    offer_stem_shapes(site, product, with, tactics);
    return;
  }
  for (int most = 32, last = 0; most >= 8; most -= most > 16 ? 4 : 8) {
    const int height = even_height(product, most);
    for (int parts = 1; height != last && parts <= 2 && parts * height <= 32; parts++)
      for (int i = 0; i < COUNT_OF(blocks); i++)
        if (blocks[i].column_groups == 1 || (product->columns > 64 && !product->inputs[0].group))
          offer(site,
                (Choice){product, with, height * product->stack, parts, blocks[i].strip_groups,
                         blocks[i].column_groups, .resident = blocks[i].resident},
                tactics);
    last = height;
  }
}

/* A row of a strip is at least 32 bytes. */
static void offer_all(const Site *site, Product product, Company with, Tactics *tactics) {
  const ProductInput *input = product.inputs;
  const bool stacks = !input->group && input->stride[Y] == 1 && input->dilation[Y] == 1 && input->taps[Y] > 1;
  offer_shapes(site, &product, with, tactics);
  for (product.stack = 2; stacks && product.stack <= (product_result_size(&product) == 1 ? 2 : 4);
       product.stack *= 2) {
    product.steps = input->steps / input->taps[Y] * (input->taps[Y] + product.stack - 1);
    if (product.columns * product.stack <= 64) offer_shapes(site, &product, with, tactics);
  }
}

/* Whole windows of 2 by 2 never cross a strip's edge. */
static bool pools_in_strips(const Product *product, const Pool *pool) {
  for (int direction = X; direction <= Y; direction++)
    if (pool->size[direction] != 2 || pool->stride[direction] != 2 || pool->pad[direction] ||
        !dim_at_most(dim_times(image_size(pool->result, direction), 2), product->size[direction]))
      return false;
  return product->result_is_matrix;
}

/* A strip must hold all that a pixel of the tail reads. */
static bool match_tail(const Site *site, int index, const Product *product, Product *tail) {
  if (!product->result_is_matrix || product_result_size(product) != 2 || product->columns > 64 ||
      product->columns % 16 || !product_match(site, index, 1, tail))
    return false;
  const ProductInput *input = tail->inputs;
  tail->result_is_matrix = false; /* it leaves element by element */
  tail->residual = NULL;
  product_cut_depth(tail, 32);
  return value_only_user(product->result) == input->node && input->x == product->result &&
         input->node->op == OP_CONV && input->is_matrix && !input->group &&
         tail->columns <= MOST_TAIL_COLUMNS;
}

/* Whether the stem's result is just one block of channels, for this product alone. If so, stacks it to 64. */
static bool computes_patches(Stem *stem, const Product *product) {
  const ProductInput *input = product->inputs;
  const Product *first = &stem->product;
  stem->places = 4;
  return input->x == first->result && value_only_user(first->result) == input->node && !input->group &&
         !stem_is_wide(stem) && kiln_type_size(product->operand) == 2 &&
         first->inputs->channels <= stem->places && first->columns == product->depth &&
         input->stride[X] * product->span <= 128 && product->columns <= 64 &&
         stem_stack(stem, 64 / product->depth, X);
}

static void propose_after(const Site *site, Stem *stem, Tactics *tactics) {
  const int first = stem ? stem->unit_count : 0;
  Product product, tail;
  Pool pool;
  if (!hopper_match(site, first, 1, &product) || !suits(&product, stem ? 2 : 1) ||
      (stem && !computes_patches(stem, &product)))
    return;
  if (product_result_size(&product) == 4) product.result_is_matrix = false, product.residual = NULL;
  offer_all(site, product, (Company){.stem = stem}, tactics);
  for (bool found = pool_match(site, first + 1, &product, &pool) && pools_in_strips(&product, &pool); found;
       found = pool_take_copies(site, first + 2, &pool))
    offer_all(site, product, (Company){stem, .pool = arena_copy(site->arena, &pool, sizeof pool)}, tactics);
  if (match_tail(site, first + 1, &product, &tail))
    offer_all(site, product, (Company){stem, .tail = arena_copy(site->arena, &tail, sizeof tail)}, tactics);
  if (product_take_shuffle(site, first, &product) ||
      (product.result_is_matrix && product_take_copies(site, first, &product)))
    offer_all(site, product, (Company){.stem = stem}, tactics);
}

static void propose(const Site *site, Tactics *tactics) {
  propose_after(site, NULL, tactics);
  for (int converts = 0; converts <= 1; converts++) {
    Stem stem;
    if (stem_match(site, converts, &stem))
      propose_after(site, arena_copy(site->arena, &stem, sizeof stem), tactics);
  }
}

static void emit(const Site *site, const Tactic *tactic, Recipe *recipe) {
  const Choice *c = tactic->choice;
  const Product *product = c->product;
  Launch *launch = recipe_launch(recipe, "hopper/patch.cu");
  const Setting settings[] = {{"HEIGHT", c->height},
                              {"STACK", product->stack},
                              {"PARTS", c->parts},
                              {"STRIP_GROUPS", c->strip_groups},
                              {"COLUMN_GROUPS", c->column_groups},
                              {"RESIDENT", c->resident},
                              {"PATCHES", c->patches},
                              {"STAGES", c->stages},
                              {"KEPT", c->kept},
                              {"FETCHED_ROWS", fetched_rows(c)},
                              {"PITCH", patch_pitch(c)},
                              {"PATCH_BYTES", patch_bytes(c)},
                              {"THREADS", threads(c)}};
  launch_settings(launch, settings, COUNT_OF(settings));
  launch_define_size(launch, "IMAGES", product->result->shape->dims[0]);
  product_describe(launch, site, tactic->unit_count, product, "Product",
                   (Transport){.strip_width = 64 / product->stack,
                               .strip_height = c->height,
                               .by_pixel = true,
                               .weave = WEAVE_PAIRS,
                               .own_patches = c->with.stem,
                               .unstored = site_keeps(site, tactic->unit_count, product->stored)});
  if (c->with.stem) {
    const Setting cells[] = {{"STEM_STEPS", c->with.stem->steps},
                             {"STEM_TURN", stem_turn(c)},
                             {"LINE_CELLS", line_cells(c)},
                             {"SHEET_CELLS", sheet_cells(c)}};
    launch_settings(launch, cells, COUNT_OF(cells));
    stem_describe(launch, site, tactic->unit_count, c->with.stem, "Stem");
  }
  if (c->with.pool) pool_describe(launch, site, c->with.pool);
  if (c->with.tail) {
    launch_define(launch, "HAS_TAIL", "1");
    product_describe(launch, site, tactic->unit_count, c->with.tail, "Tail",
                     (Transport){.by_pixel = true, .weave = WEAVE_NONE});
  }
  /* A multiple of the column tiles, so that a block stays with its weights. */
  const int64_t room =
      max_of((int64_t)site->device->multiprocessors * c->resident / column_tiles(c), 1) * column_tiles(c);
  launch->step.grid[0] = dim_min(tile_count(c), dim_of(room));
  launch_define_direction(launch);
  launch->step.threads = threads(c);
  launch->step.shared_bytes = c->stages * weights_bytes(c) + bytes_beside_weights(c);
  launch->step.tensor_cores = true;
}

const Family hopper_patch = {"patch", false, propose, emit};
