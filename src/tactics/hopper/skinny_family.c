/* Products of few rows, one tile to a multiprocessor: the tactics of kernels/hopper/skinny.cu. */
#include "base/integer.h"
#include "ir/layout.h"
#include "tactics/hopper/attention.h"
#include "tactics/hopper/families.h"
#include "tactics/product/norm.h"

#include <stdlib.h>

enum {
  SPAN = 128,
  MOST_ROWS = 128,
  MOST_COLUMNS = 128,
  MOST_SPLIT = 8,
  MOST_STAGES = 24,
  MOST_REGISTERS = 136,
  FEWEST_CONVOLUTION_STEPS = 16,
  BARRIER_BYTES = 16 * MOST_STAGES + 8
};

typedef struct Choice {
  const Product *product;
  int columns, split;
  int rows, stages;
  double seconds;
} Choice;
typedef ARRAY(Choice) Choices;

static const Norm *norm_of(const Choice *c) { return c->product->inputs->norm; }
static bool convolves(const Product *product) { return product->inputs->node->op == OP_CONV; }
static int groups(const Choice *c) { return (int)ceil_div(c->rows, 64); }
static int steps(const Choice *c) { return (int)ceil_div(c->product->steps, c->split); }
static int owned_rows(const Choice *c) { return (int)ceil_div(c->rows, c->split); }
static int pieces(const Choice *c) { return owned_rows(c) * c->columns / 4; }
static int threads(const Choice *c) { return groups(c) > 1 || pieces(c) > 256 ? 384 : 256; }
static int64_t column_tiles(const Choice *c) { return ceil_div(c->product->columns, c->columns); }

static int row_room(const Choice *c) {
  return (int)(norm_of(c) ? round_up(c->rows + norm_of(c)->centred, 16) : round_up(c->rows, 8));
}

static int multiplied_columns(const Choice *c) { return c->columns + (norm_of(c) ? row_room(c) : 0); }

static int stage_bytes(const Choice *c) {
  return SPAN * (int)max_of(row_room(c) + c->columns, 64 * (int64_t)groups(c));
}

/* An odd number of 64 bytes keeps neighbouring rows in different banks. */
static int sums_pitch(const Choice *c) { return (4 * c->columns + (norm_of(c) ? 64 : 0)) | 64; }

static int bytes_beside_stages(const Choice *c) {
  return owned_rows(c) * c->split * sums_pitch(c) + BARRIER_BYTES;
}

/* Rows, which many blocks fetch at once, come faster than weights. */
static double estimate(const Choice *c, const Site *site) {
  const double fetching = SPAN * fmax(c->rows / 1.9e11 + c->columns / 7e10,
                                      (c->rows + c->columns) /
                                          (convolves(c->product) ? MULTIPROCESSOR_INTAKE : 1.1e11)),
               wide = multiplied_columns(c);
  const double multiplying = multiplying_seconds(site, 64.0 * SPAN * groups(c) * fmax(wide, 32 + wide / 2));
  const double finishing = c->rows * c->columns * (c->split > 2 ? 1.7e-10 : c->split > 1 ? 1.2e-10 : 0.2e-10);
  return kernel_seconds(site, c->product->unit_count, steps(c) * fmax(fetching, multiplying) + finishing) +
         (c->split > 1 ? 0.15e-6 : 0);
}

/* A cluster lies within one group of multiprocessors, and an H100's groups leave 12 over from clusters of
 * four. */
static int usable_multiprocessors(const DeviceInfo *device, int split) {
  return split > 2 ? device->multiprocessors * 10 / 11 : device->multiprocessors;
}

/* For a thread's sums, and for the places, constants and residuals of the pieces that it finishes. */
static int64_t registers(const Choice *c) {
  const Product *product = c->product;
  const int sums = multiplied_columns(c) / 2 * (product_period(product) < product->steps ? 2 : 1);
  return sums + ceil_div(pieces(c), threads(c)) *
                    (7 + 4 * product_is_scaled(product) + product_result_size(product));
}

static bool fits(const Choice *c) {
  const Product *product = c->product;
  /* Short convolutions gain more from waiting beside the kernel before, as smaller blocks can. */
  if (convolves(product) && steps(c) < FEWEST_CONVOLUTION_STEPS) return false;
  if (c->stages < min_of(steps(c), 4) || registers(c) > MOST_REGISTERS) return false;
  return !norm_of(c) || !norm_of(c)->is_stored ||
         owned_rows(c) * ceil_div(product->inputs->channels / 4, column_tiles(c)) <= threads(c);
}

/* With as many tiles above one another as there are multiprocessors for. */
static void consider(const Site *site, Choice c, Choices *choices) {
  const int64_t usual = dim_optimum(c.product->rows), most = dim_range(c.product->rows).max;
  const int64_t rows = max_of(most < 2 * usual ? most : usual, 1);
  const int64_t row_tiles = usable_multiprocessors(site->device, c.split) / (column_tiles(&c) * c.split);
  if (!row_tiles || ceil_div(rows, row_tiles) > (norm_of(&c) ? 64 : MOST_ROWS)) return;
  c.rows = (int)max_of(ceil_div(rows, row_tiles), min_of(rows, 8));
  const int fitting = (shared_budget(site->device, 1) - bytes_beside_stages(&c)) / stage_bytes(&c);
  c.stages = (int)min_of(min_of(steps(&c), MOST_STAGES), fitting);
  c.seconds = estimate(&c, site);
  if (fits(&c)) PUSH(site->arena, *choices, c);
}

static int by_seconds(const void *left, const void *right) {
  const Choice *a = left, *b = right;
  if (a->seconds != b->seconds) return a->seconds < b->seconds ? -1 : 1;
  return a->columns != b->columns ? a->columns - b->columns : a->split - b->split;
}

/* Only the best few, which leaves room on the tuner's shortlist for other families. */
static void offer_all(const Site *site, const Product *found, Tactics *tactics) {
  if (found->span != SPAN || found->planes != 1 || found->inputs->group) return;
  const Product *product = arena_copy(site->arena, found, sizeof *found);
  Choices choices = {0};
  for (int columns = 16; columns <= min_of(MOST_COLUMNS, round_up(product->columns, 16)); columns += 16)
    for (int split = 1; split <= min_of(MOST_SPLIT, max_of(product->steps / 2, 1)); split *= 2)
      consider(site, (Choice){.product = product, .columns = columns, .split = split}, &choices);
  if (choices.count) qsort(choices.items, (size_t)choices.count, sizeof(Choice), by_seconds);
  for (int i = 0; i < min_of(choices.count, convolves(product) ? 2 : 4); i++) {
    const Choice *c = &choices.items[i];
    const char *split = c->split > 1 ? arena_format(site->arena, ", split %d", c->split) : "";
    const char *name =
        arena_format(site->arena, "%dx%d, %d stages%s%s%s", c->rows, c->columns, c->stages, split,
                     norm_of(c) ? ", normalising" : "", product_is_gated(product) ? ", gated" : "");
    PUSH(site->arena, *tactics,
         (Tactic){.unit_count = product->unit_count, .name = name, .estimate = c->seconds, .choice = c});
  }
}

static bool can_store_normalised(const ProductInput *input) {
  const Value *result = input->norm->result;
  Dim pitch;
  return input->channels % 4 == 0 && layout_is_matrix(result, result->shape->rank - 1, &pitch);
}

static void propose(const Site *site, Tactics *tactics) {
  Product product;
  if (site->device->sm == 90 && product_match_normalised(site, &product) &&
      (!product.inputs->norm->is_stored || can_store_normalised(product.inputs))) {
    offer_all(site, &product, tactics);
    if (product_take_gated(site, &product)) offer_all(site, &product, tactics);
  }
  for (int count = 1; count <= 2; count++) {
    if (!hopper_match(site, 0, count, &product) || !product_is_fetchable(&product)) continue;
    offer_all(site, &product, tactics);
    if (product_take_gated(site, &product) || product_take_copies(site, 0, &product))
      offer_all(site, &product, tactics);
  }
}

static void describe_rows(Launch *launch, const char *name, const Value *value, Access access) {
  Dim pitch;
  layout_is_matrix(value, value->shape->rank - 1, &pitch);
  const char *start = launch_pointer(launch, recipe_value(launch->recipe, value), value->type, access);
  text_format(&launch->code, "  FN auto %s(const Params &p, int row) { return %s + (i64)row * %s; }\n", name,
              start, launch_size(launch, pitch));
}

static void describe_normalised(Launch *launch, const ProductInput *input) {
  launch_define(launch, "STORES_NORMALISED", "1");
  text_format(&launch->code,
              "struct Normalised {\n  FN const float *affine(const Params &p) { return %s; }\n",
              launch_pointer(launch, norm_pack_affine(launch->recipe, input), KILN_FLOAT32, READ));
  describe_rows(launch, "input", input->x, READ);
  describe_rows(launch, "result", input->norm->result, WRITE);
  text_format(&launch->code, "};\n");
}

static void emit(const Site *site, const Tactic *tactic, Recipe *recipe) {
  const Choice *c = tactic->choice;
  Launch *launch = recipe_launch(recipe, "hopper/skinny.cu");
  launch_steadily(launch,
                  dim_times(dim_ceil_div(c->product->rows, dim_of(c->rows)), column_tiles(c) * c->split));
  const Setting settings[] = {{"THREADS", threads(c)},      {"ROWS", c->rows},
                              {"ROW_ROOM", row_room(c)},    {"TILE_COLUMNS", c->columns},
                              {"GROUPS", groups(c)},        {"SPLIT", c->split},
                              {"STAGES", c->stages},        {"STAGE_BYTES", stage_bytes(c)},
                              {"SUMS_PITCH", sums_pitch(c)}};
  launch_settings(launch, settings, COUNT_OF(settings));
  product_describe(launch, site, tactic->unit_count, c->product, "Product",
                   (Transport){.fetched_rows = c->rows, .second_rows = c->rows});
  if (norm_of(c)) norm_describe(launch, c->product);
  if (norm_of(c) && norm_of(c)->is_stored) describe_normalised(launch, c->product->inputs);
  launch_define_prefetch(launch);
  launch->step.threads = threads(c);
  launch->step.shared_bytes = c->stages * stage_bytes(c) + bytes_beside_stages(c);
  launch->cluster = c->split;
  launch->step.tensor_cores = true;
}

const Family hopper_skinny = {"skinny", false, propose, emit};
