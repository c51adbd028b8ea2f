#include "tactics/product/stem.h"

#include "base/integer.h"
#include "tactics/ampere/families.h"
#include "tactics/formula.h"

/* The weights take 4 registers a step. */
enum { MOST_STEPS = 16, MOST_TF32_STEPS = 28, MOST_PLACES = 16, MOST_REACH = 16 };

static int cell_elements(const Stem *stem) { return stem_is_wide(stem) ? 4 : 8; }

/* Of all the filter's copies together. */
static int64_t stacked_taps(const Stem *stem, int direction) {
  const ProductInput *input = &stem->product.inputs[0];
  return input->taps[direction] + (direction == stem->along ? stem->stack - 1 : 0) * input->stride[direction];
}

bool stem_stack(Stem *stem, int stack, int along) {
  stem->stack = stack;
  stem->along = along;
  stem->planes = (int)ceil_div((int64_t)stem_cell_pixels(stem) * stem->places, cell_elements(stem));
  stem->reach = (int)round_up(ceil_div(stacked_taps(stem, X), stem_cell_pixels(stem)), along == X ? 2 : 1);
  stem->steps = (int)ceil_div(stacked_taps(stem, Y) * stem->planes * stem->reach, 2);
  return stem->steps <= (stem_is_wide(stem) ? MOST_TF32_STEPS : MOST_STEPS) && stem->reach <= MOST_REACH;
}

bool stem_match(const Site *site, bool converts, Stem *stem) {
  *stem = (Stem){.unit_count = converts + 1};
  const ProductInput *input = &stem->product.inputs[0];
  if (!product_match(site, converts, 1, &stem->product) || !mma_takes(site->device, stem->product.operand) ||
      type_is_byte(stem->product.operand) || stem->product.planes > 1 || input->node->op != OP_CONV ||
      input->node->window->rank != 2 || input->group || input->dilation[X] != 1 || input->dilation[Y] != 1 ||
      stem->product.columns % 8 || input->stride[X] * input->channels > MOST_PLACES)
    return false;
  const Unit *first = &site->units[0];
  if (converts && (first->anchor || first->outputs.count != 1 || first->outputs.items[0] != input->x ||
                   value_only_user(input->x) != input->node))
    return false;
  stem->product.residual = NULL; /* the epilogue loads it like any operand */
  stem->places = (int)input->channels;
  return stem_stack(stem, 1, Y);
}

/* For each 64 columns and step, the 16 bytes that each thread gives to a product. */
static void fill_weights(void *memory, const void *state) {
  const Stem *stem = state;
  const ProductInput *input = &stem->product.inputs[0];
  const int64_t taps = (int64_t)input->taps[X] * input->taps[Y];
  const int64_t each = cell_elements(stem), size = 16 / each, pixels = stem_cell_pixels(stem);
  float *weights = NEW(input->weights->graph->arena, float, input->channels *taps);
  for (int64_t copy = 0; copy < stem->product.columns * stem->stack; copy++) {
    const int64_t level = copy % stem->stack, column = copy / stem->stack + level * 64 / stem->stack;
    product_column_weights(input, copy / stem->stack, weights);
    for (int64_t i = 0; i < input->channels * taps; i++) {
      int64_t tap[2] = {i % input->taps[X], i % taps / input->taps[X]};
      tap[stem->along] += level * input->stride[stem->along];
      const int64_t place = tap[X] % pixels * stem->places + i / taps, k = place % each * size;
      const int64_t cell = (tap[Y] * stem->planes + place / each) * stem->reach + tap[X] / pixels;
      const int64_t thread = column % 64 / 16 * 32 + column % 8 * 4 + k / 4;
      const int64_t at = ((column / 64 * stem->steps + cell / 2) * 128 + thread) * 16 + cell % 2 * 8 +
                         column / 8 % 2 * 4 + k % 4;
      product_narrow_weights(&stem->product, 0, (char *)memory + at, &weights[i], 1);
    }
  }
}

static Address pack_weights(Recipe *recipe, const Stem *stem) {
  const int *stride = stem->product.inputs[0].stride;
  const int form[] = {stride[X], stride[Y], stem->stack, stem->along, stem->places};
  const Hash key = hash_bytes(product_weights_key(&stem->product, "stem"), form, sizeof form);
  return recipe_packed(recipe, key, ceil_div(stem->product.columns, 64) * stem->steps * 2048, fill_weights,
                       stem);
}

static void describe_input(Launch *launch, const Site *site, int unit_count, const Value *x) {
  static const char *const names[] = {"image", "channel", "y", "x"};
  Dim index[4];
  for (int axis = 0; axis < 4; axis++)
    index[axis] = dim_index(x->graph->dims, names[axis], x->shape->dims[axis]);
  Formula *formula = formula_create(launch, site, unit_count);
  const char *value = formula_value(formula, x, index), *statements = formula_take(formula);
  text_format(&launch->code,
              "FN float input(const Params &p, int image, int channel, int y, int x) {\n%s  return %s;\n}\n",
              statements, value);
  launch_define_size(launch, "INPUT_HEIGHT", x->shape->dims[2]);
  launch_define_size(launch, "INPUT_WIDTH", x->shape->dims[3]);
}

void stem_describe(Launch *launch, const Site *site, int unit_count, const Stem *stem, const char *name) {
  const ProductInput *input = &stem->product.inputs[0];
  const Setting settings[] = {{"INPUT_CHANNELS", (int)input->channels}, {"CELL_PLANES", stem->planes}};
  launch_settings(launch, settings, COUNT_OF(settings));
  product_describe(launch, site, unit_count, &stem->product, name,
                   (Transport){.unstored = true, .by_pixel = true, .own_weights = true, .weave = WEAVE_NONE});
  describe_input(launch, site, unit_count, input->x);
  launch_define(launch, "WEIGHTS", "%s",
                launch_pointer(launch, pack_weights(launch->recipe, stem), KILN_FLOAT16, READ));
}
