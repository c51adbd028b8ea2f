/* A product's constants in the form that its kernels read. The form is the same for every tile size. */
#include "tactics/hopper/product.h"

#include "base/integer.h"
#include "tactics/hopper/norm.h"

#include <string.h>

int64_t product_weight_rows(const Product *product) { return round_up(product->columns, 8); }

float product_column_weights(const ProductInput *input, int64_t column, float *weights) {
  const Value *from = input->weights;
  const int64_t count = input->channels * input->taps[X] * input->taps[Y];
  const int64_t columns = from->shape.dims[from->shape.rank - 1].offset;
  if (input->node->op == OP_CONV) {
    const int64_t own = input->group ? count / GROUPED_COLUMNS * input->group : count;
    if (input->group) memset(weights, 0, (size_t)count * sizeof *weights);
    type_convert(weights + (input->group ? column % GROUPED_COLUMNS / input->group * own : 0), KILN_FLOAT32,
                 (const char *)from->data + (size_t)(column * own) * kiln_type_size(from->type), from->type,
                 (size_t)own);
  } else if (from->type == KILN_FLOAT32) {
    for (int64_t k = 0; k < count; k++) weights[k] = ((const float *)from->data)[k * columns + column];
  } else {
    for (int64_t k = 0; k < count; k++)
      weights[k] = (float)element_as_double(from->data, from->type, (size_t)(k * columns + column));
  }
  return input->norm ? norm_fold(input->norm, weights, count) : 0;
}

Hash product_weights_key(const Product *product, const char *format) {
  Hash key = hash_integer(hash_string((Hash){0}, format), product->depth);
  for (int i = 0; i < product->input_count; i++)
    key = hash_integer(hash_integer(key, product->inputs[i].weights->id), product->inputs[i].node->op);
  return product->inputs->norm ? hash_integer(key, product->inputs->norm->result->id) : key;
}

static void pack_column(uint16_t *packed, const Product *product, const ProductInput *input, int64_t column,
                        const uint16_t *halves) {
  const int64_t depth = product->depth, step_halves = product_weight_rows(product) * depth;
  const int64_t taps = (int64_t)input->taps[X] * input->taps[Y], blocks = input->steps / taps;
  /* Pieces of 16 bytes trade places by the number of the 128-byte line that they are in. */
  const int64_t swizzle = (column * depth / 64 % (depth / 8)) * 8;
  for (int64_t tap = 0; tap < taps; tap++)
    for (int64_t block = 0; block < blocks; block++) {
      uint16_t *row = packed + (tap * blocks + block) * step_halves + column * depth;
      const int64_t count = min_of(depth, input->channels - block * depth);
      for (int64_t k = 0; k < count; k++) row[k ^ swizzle] = halves[(block * depth + k) * taps + tap];
    }
}

static void fill_weights(void *memory, const void *state) {
  const Product *product = state;
  uint16_t *packed = memory;
  for (const ProductInput *input = product->inputs; input < product->inputs + product->input_count; input++) {
    const int64_t count = input->channels * input->taps[X] * input->taps[Y];
    Arena *arena = input->weights->graph->arena;
    float *weights = NEW(arena, float, count);
    uint16_t *halves = NEW(arena, uint16_t, count);
    for (int64_t column = 0; column < product->columns; column++) {
      product_column_weights(input, column, weights);
      type_convert(halves, KILN_FLOAT16, weights, KILN_FLOAT32, (size_t)count);
      pack_column(packed, product, input, column, halves);
    }
    packed += input->steps * product_weight_rows(product) * product->depth;
  }
}

Address product_pack_weights(Recipe *recipe, const Product *product) {
  const int64_t rows = product->steps * product_weight_rows(product) + MOST_TILE_COLUMNS;
  return recipe_packed(recipe, product_weights_key(product, "swizzled steps"), rows * product->depth * 2,
                       fill_weights, product);
}

static void fill_bias(void *memory, const void *state) {
  const Product *product = state;
  const ProductInput *input = product->inputs;
  float *weights = input->norm ? NEW(input->x->graph->arena, float, input->channels) : NULL;
  for (int64_t column = 0; weights && column < product->columns; column++)
    ((float *)memory)[column] = product_column_weights(input, column, weights);
  EACH(at, product->biases) {
    const Value *bias = *at;
    const bool repeats = dim_is(bias->shape.dims[product->column_axis], 1);
    for (int64_t column = 0; column < product->columns; column++)
      ((float *)memory)[column] +=
          (float)element_as_double(bias->data, bias->type, repeats ? 0 : (size_t)column);
  }
}

Address product_pack_bias(Recipe *recipe, const Product *product) {
  Hash key = hash_integer(hash_string((Hash){0}, "bias"), product->columns);
  EACH(bias, product->biases) key = hash_integer(key, (*bias)->id);
  if (product->inputs->norm) key = hash_integer(key, (int64_t)product_weights_key(product, "shift").low);
  return recipe_packed(recipe, key, (product_weight_rows(product) + MOST_TILE_COLUMNS) * 4, fill_bias,
                       product);
}
