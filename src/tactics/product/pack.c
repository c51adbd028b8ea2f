/* A product's constants in the form that its kernels read. The form is the same for every tile size. */
#include "tactics/product/product.h"

#include "base/bulk.h"
#include "base/integer.h"
#include "tactics/product/norm.h"

#include <string.h>

int64_t product_weight_rows(const Product *product) {
  return product->stack > 1 ? 64 : round_up(product->columns, 16);
}

/* `input` has been cut to a slab of a matrix's rows, if `first` is not 0. */
static float slab_column(const ProductInput *input, int64_t first, int64_t column, float *weights) {
  const Value *from = product_column_is_second(input, column) ? input->second_weights : input->weights;
  column = product_own_column(input, column);
  const int64_t count = input->channels * input->taps[X] * input->taps[Y];
  const int64_t columns = from->shape->dims[from->shape->rank - 1].offset;
  if (input->node->op == OP_CONV) {
    const int64_t taps = count / input->channels, own = input->group ? input->group * taps : count;
    if (input->group) memset(weights, 0, (size_t)count * sizeof *weights);
    const int64_t skipped =
        input->group ? column / input->group_columns * input->group - product_first_channel(input, column)
                     : 0;
    type_convert(weights + skipped * taps, KILN_FLOAT32,
                 (const char *)from->data + (size_t)(column * own) * kiln_type_size(from->type), from->type,
                 (size_t)own);
  } else if (from->type == KILN_FLOAT32) {
    for (int64_t k = 0; k < count; k++)
      weights[k] = ((const float *)from->data)[(first + k) * columns + column];
  } else {
    for (int64_t k = 0; k < count; k++)
      weights[k] = (float)element_as_double(from->data, from->type, (size_t)((first + k) * columns + column));
  }
  return input->norm ? norm_fold(input->norm, weights, count) : 0;
}

float product_column_weights(const ProductInput *input, int64_t column, float *weights) {
  return slab_column(input, 0, column, weights);
}

Hash product_weights_key(const Product *product, const char *format) {
  Hash key = hash_integer(hash_integer(hash_string((Hash){0}, format), product->span), product->planes);
  key = hash_integer(hash_integer(key, product->operand), product->stack);
  for (int i = 0; i < product->input_count; i++)
    key = hash_integer(hash_integer(key, product->inputs[i].weights->id), product->inputs[i].node->op);
  key = hash_integer(hash_integer(key, product->inputs->group_columns), product->inputs->tile_columns);
  if (product_is_gated(product)) key = hash_integer(key, product->inputs->second_weights->id);
  return product->inputs->norm ? hash_integer(key, product->inputs->norm->result->id) : key;
}

typedef struct Packing {
  const Product *product;
  Weave weave;
} Packing;

/* The row of the packed weights that gives a column of the result. */
static int64_t packed_row(const Packing *packing, int64_t column) {
  const size_t size = kiln_type_size(packing->product->result->type);
  const int64_t k = column % 16;
  if (packing->weave == WEAVE_WORDS && size == 1) return column - k + k / 2 % 2 * 8 + k / 4 * 2 + k % 2;
  if (packing->weave == WEAVE_WORDS && size == 4) return column - k % 8 + k % 4 * 2 + k / 4 % 2;
  if (packing->weave == WEAVE_PAIRS && size == 1) return column - k + k % 2 * 8 + k / 2;
  return column;
}

/* Columns 4 and 1 together tell the orders apart. */
static Hash with_order(Hash key, const Packing *packing) {
  return hash_integer(hash_integer(key, packed_row(packing, 4)), packed_row(packing, 1));
}

static inline void copy_elements(char *row, int64_t swizzle, const char *from, int64_t apart, int64_t count,
                                 size_t size) {
  for (int64_t k = 0; k < count; k++)
    memcpy(row + ((k * (int64_t)size) ^ swizzle), from + k * apart * (int64_t)size, size);
}

static void pack_row(char *packed, const Product *product, const ProductInput *input, int64_t row,
                     const char *elements) {
  const int64_t depth = product->depth, span = product->span, size = span / depth;
  const int64_t step_bytes = product->planes * product_weight_rows(product) * span;
  const int64_t taps = (int64_t)input->taps[X] * input->taps[Y], blocks = input->steps / taps;
  /* Pieces of 16 bytes trade places by the number of the 128-byte line that they are in. */
  const int64_t swizzle = (row * span / 128 % (span / 16)) * 16;
  for (int64_t tap = 0; tap < taps; tap++)
    for (int64_t block = 0; block < blocks; block++) {
      char *to = packed + (tap * blocks + block) * step_bytes + row * span;
      const char *from = elements + (block * depth * taps + tap) * size;
      const int64_t count = min_of(depth, input->channels - block * depth);
      /* With a constant size, each copy is one instruction. */
      if (size == 1) copy_elements(to, swizzle, from, taps, count, 1);
      if (size == 2) copy_elements(to, swizzle, from, taps, count, 2);
      if (size == 4) copy_elements(to, swizzle, from, taps, count, 4);
    }
}

/* Tensor cores round a step's sums towards zero, and the loss would add up from layer to layer. So a weight's
 * low part makes up for its mean, unless the weight has so few bits that its sums may be exact. */
static float against_shrinking(float high, uint32_t whole) {
  const float MEAN_LOSS = 8e-8f; /* of wgmma; mma.sync loses about twice as much */
  return whole % 16 ? MEAN_LOSS * high : 0;
}

/* Takes the nearest TF32 number from each weight, and leaves the rest. A `high` part is always finite, as in
 * kernels/product/words.cuh. */
static void take_tf32(float *parts, float *weights, int64_t count, bool high) {
  for (int64_t k = 0; k < count; k++) {
    uint32_t whole;
    memcpy(&whole, &weights[k], sizeof whole);
    uint32_t bits = whole;
    if ((bits & 0x7FFFFFFF) < 0x7F7FF000)
      bits = (bits + 0x1000) & 0xFFFFE000;
    else if (high)
      bits = (bits & 0x80000000) | 0x7F7FE000;
    memcpy(&parts[k], &bits, sizeof bits);
    weights[k] = weights[k] - parts[k] + against_shrinking(parts[k], whole);
  }
}

void product_narrow_weights(const Product *product, int plane, void *elements, float *weights,
                            int64_t count) {
  if (product->operand == KILN_FLOAT32)
    take_tf32(elements, weights, count, plane + 1 < product->planes);
  else
    type_convert(elements, product->operand == KILN_UINT8 ? KILN_INT8 : product->operand, weights,
                 KILN_FLOAT32, (size_t)count);
}

/* Returns where the next steps go. */
static char *pack_slab(char *packed, const Packing *packing, const ProductInput *slab, int64_t first) {
  const Product *product = packing->product;
  const int64_t plane_bytes = product_weight_rows(product) * product->span;
  const int64_t count = slab->channels * slab->taps[X] * slab->taps[Y];
  const int64_t bytes = slab->steps * plane_bytes * product->planes;
  bulk_touch((size_t)bytes + (size_t)(count * product->columns) * kiln_type_size(slab->weights->type));
  Arena *arena = arena_create(slab->weights->graph->arena);
  float *weights = NEW(arena, float, count);
  void *elements = NEW(arena, float, count);
  for (int64_t column = 0; column < product->columns; column++) {
    slab_column(slab, first, column, weights);
    for (int plane = 0; plane < product->planes; plane++) {
      product_narrow_weights(product, plane, elements, weights, count);
      for (int level = 0; level < product->stack; level++)
        pack_row(packed + (plane + level * slab->steps / slab->taps[Y]) * plane_bytes, product, slab,
                 packed_row(packing, column) + level * 64 / product->stack, elements);
    }
  }
  arena_destroy(arena);
  return packed + bytes;
}

/* A matrix goes a few steps at a time, so that neither form of it need be resident as a whole. A
 * normalisation needs whole columns. */
static void fill_weights(void *memory, const void *state) {
  enum { SLAB_STEPS = 8 };
  const Packing *packing = state;
  const Product *product = packing->product;
  char *packed = memory;
  for (const ProductInput *input = product->inputs; input < product->inputs + product->input_count; input++) {
    if (input->node->op == OP_CONV || input->norm) {
      packed = pack_slab(packed, packing, input, 0);
      continue;
    }
    for (int64_t step = 0; step < input->steps; step += SLAB_STEPS) {
      ProductInput slab = *input;
      slab.steps = (int)min_of(SLAB_STEPS, input->steps - step);
      slab.channels = min_of(slab.steps * (int64_t)product->depth, input->channels - step * product->depth);
      packed = pack_slab(packed, packing, &slab, step * product->depth);
    }
  }
}

Address product_pack_weights(Recipe *recipe, const Product *product, Weave weave) {
  const Packing packing = {product, weave};
  const int64_t rows = product_weight_rows(product) * product->steps * product->planes + MOST_TILE_COLUMNS;
  return recipe_packed(recipe, with_order(product_weights_key(product, "swizzled steps"), &packing),
                       rows * product->span, fill_weights, &packing);
}

static void fill_constants(void *memory, const void *state) {
  const Packing *packing = state;
  const Product *product = packing->product;
  const ProductInput *input = product->inputs;
  float *weights = input->norm ? NEW(input->x->graph->arena, float, input->channels) : NULL;
  for (int64_t column = 0; column < product->columns; column++) {
    double scale = 1, bias = weights ? product_column_weights(input, column, weights) : 0;
    EACH(term, product->terms) {
      if (term->is_second != product_column_is_second(input, column)) continue;
      const bool repeats = dim_is(term->constant->shape->dims[product->column_axis], 1);
      const double number = element_as_double(term->constant->data, term->constant->type,
                                              repeats ? 0 : (size_t)product_own_column(input, column));
      if (term->multiplies) scale *= number;
      bias = term->multiplies ? bias * number : bias + number;
    }
    const int64_t row = packed_row(packing, column);
    float *constants = memory;
    if (product_is_scaled(product)) {
      constants[row / 2 * 4 + row % 2] = (float)scale;
      constants[row / 2 * 4 + row % 2 + 2] = (float)bias;
    } else {
      constants[row] = (float)bias;
    }
  }
}

Address product_pack_constants(Recipe *recipe, const Product *product, Weave weave) {
  const Packing packing = {product, weave};
  const int64_t bytes = product_is_scaled(product) ? 8 : 4;
  Hash key = hash_integer(hash_integer(hash_string((Hash){0}, "constants"), product->columns), bytes);
  EACH(term, product->terms) key = hash_integer(hash_integer(key, term->constant->id), term->multiplies);
  if (product->inputs->norm || product_is_gated(product))
    key = hash_integer(key, (int64_t)product_weights_key(product, "shift").low);
  return recipe_packed(recipe, with_order(key, &packing),
                       (product_weight_rows(product) + MOST_TILE_COLUMNS) * bytes, fill_constants, &packing);
}
