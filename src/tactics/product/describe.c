/* Tells a kernel about a product: its sizes as constants, its tensors and its epilogue as functions. */
#include "tactics/product/product.h"

#include "base/integer.h"
#include "ir/layout.h"
#include "tactics/formula.h"

#include <inttypes.h>

static TensorMapRecipe matrix_map(kiln_type type, Dim rows, int64_t columns, Dim pitch, int box_rows,
                                  int box_columns) {
  const int size = (int)kiln_type_size(type);
  return (TensorMapRecipe){.type = type,
                           .rank = 2,
                           .sizes = {dim_of(columns), rows},
                           .strides = {dim_of(size), dim_times(pitch, size)},
                           .box = {box_columns, box_rows},
                           .steps = {1, 1},
                           .swizzle = size * box_columns};
}

/* Channels, X, Y, image. */
static TensorMapRecipe image_map(const Value *value, int box_channels, int box_width, int box_height) {
  const int rank = value->shape->rank, axes[] = {1, rank - 1, rank == 4 ? 2 : -1, 0};
  const int size = (int)kiln_type_size(value->type);
  TensorMapRecipe map = {.type = value->type,
                         .rank = 4,
                         .box = {box_channels, box_width, box_height, 1},
                         .steps = {1, 1, 1, 1},
                         .swizzle = size * box_channels};
  Dim spanned = dim_of(round_up(size * dim_range(value->shape->dims[1]).max, 16));
  map.sizes[0] = value->shape->dims[1];
  for (int k = 1; k < 4; k++) {
    map.sizes[k] = axes[k] < 0 ? dim_of(1) : value->shape->dims[axes[k]];
    /* A layout's stride means nothing on an axis of one element, but a map's must be legal. */
    map.strides[k] = dim_is(map.sizes[k], 1) ? spanned : dim_times(value->layout.strides[axes[k]], size);
    spanned = dim_mul(map.strides[k], map.sizes[k]);
  }
  return map;
}

static TensorMapRecipe input_map(const Launch *launch, const Product *product, const ProductInput *input,
                                 int rows) {
  if (input->is_matrix)
    return matrix_map(product->operand, launch_mapped_rows(launch, input->x, product->rows, input->pitch),
                      product_all_channels(input), input->pitch, rows, product->depth);
  TensorMapRecipe map = image_map(input->x, product->depth, rows, 0);
  map.im2col = true;
  for (int direction = X; direction <= Y; direction++) {
    map.steps[1 + direction] = input->stride[direction];
    map.lower[direction] = dim_times(input->pad[direction], -1);
    map.upper[direction] = product_last_window(product, input, direction);
  }
  return map;
}

static void describe_size(Launch *launch, const char *name, Dim size) {
  text_format(&launch->code, "  FN int %s(const Params &p) { return %s; }\n", name,
              launch_size(launch, size));
}

static void describe_map(Launch *launch, const char *name, const Value *value, TensorMapRecipe map,
                         Access access) {
  const char *field = arena_format(launch->recipe->arena, "map%d", launch->step.arguments.count);
  launch_tensor_map(launch, field, recipe_value(launch->recipe, value), &map, access);
  text_format(&launch->code, "  FN const TensorMap &%s(const Params &p) { return p.%s; }\n", name, field);
}

static void describe_constant(Launch *launch, const char *name, Address address, kiln_type type) {
  text_format(&launch->code, "  FN const %s *%s(const Params &p) { return %s; }\n", device_type(type), name,
              launch_pointer(launch, address, type, READ));
}

/* In pieces of 16 bytes. A layout's stride means nothing on an axis of one element. */
static Dim pieces_apart(const Value *x, int axis) {
  if (dim_is(x->shape->dims[axis], 1)) return dim_of(0);
  return dim_div(x->layout.strides[axis], dim_of(ROW_ALIGNMENT / (int64_t)kiln_type_size(x->type)));
}

/* `pitch` is that of a matrix's rows, or of images. */
static void describe_pointer(Launch *launch, const ProductInput *input) {
  const Value *x = input->x;
  const int64_t size = (int64_t)kiln_type_size(x->type);
  text_format(&launch->code, "  static constexpr int ROW_BYTES = %" PRId64 ";\n",
              product_all_channels(input) * size);
  describe_constant(launch, "start", recipe_value(launch->recipe, x), x->type);
  describe_size(launch, "pitch",
                input->is_matrix ? dim_div(input->pitch, dim_of(ROW_ALIGNMENT / size)) : pieces_apart(x, 0));
  if (input->is_matrix) return;
  describe_size(launch, "pitch_y", x->shape->rank == 4 ? pieces_apart(x, 2) : dim_of(0));
  describe_size(launch, "pitch_x", pieces_apart(x, x->shape->rank - 1));
  describe_size(launch, "width", image_size(x, X));
  describe_size(launch, "height", image_size(x, Y));
}

static void describe_input(Launch *launch, const char *name, const Product *product,
                           const ProductInput *input, int rows, int strip_height, bool by_pointer) {
  text_format(&launch->code,
              "  struct %s {\n  static constexpr int STEPS = %d, IS_MATRIX = %d, IS_GROUPED = %d, TAPS_X = "
              "%d, TAPS_Y = %d,\n"
              "    STRIDE_X = %d, STRIDE_Y = %d, DILATION_X = %d, DILATION_Y = %d;\n",
              name, input->steps, input->is_matrix, input->group != 0, input->taps[X], input->taps[Y],
              input->stride[X], input->stride[Y], input->dilation[X], input->dilation[Y]);
  const int unit = ROW_ALIGNMENT / (int)kiln_type_size(input->x->type);
  text_format(&launch->code, "  FN int first_channel(u32 column) { return column / %d * %d / %d * %d; }\n",
              (int)max_of(input->group_columns, 1), (int)input->group, unit, unit);
  describe_size(launch, "pad_x", input->pad[X]);
  describe_size(launch, "pad_y", input->pad[Y]);
  if (by_pointer) describe_pointer(launch, input);
  if (rows || strip_height) {
    TensorMapRecipe map = strip_height ? image_map(input->x, product->depth, 8 + product_reach(input, X),
                                                   strip_height + product_reach(input, Y))
                                       : input_map(launch, product, input, rows);
    map.tf32 = product->operand == KILN_FLOAT32 && product->planes == 1;
    describe_map(launch, "map", input->x, map, READ);
  }
  text_format(&launch->code, "  };\n");
}

/* The result or the residual: by tensor map `name`_map, or by pointer `name`. */
static void describe_matrix(Launch *launch, const char *name, const Product *product, const Value *value,
                            Dim pitch, Transport transport, Access access) {
  if (transport.strip_width) {
    describe_map(launch, arena_format(launch->recipe->arena, "%s_map", name), value,
                 transport.strip_height
                     ? image_map(value, transport.strip_width, 8, transport.strip_height)
                     : matrix_map(value->type, launch_mapped_rows(launch, value, product->rows, pitch),
                                  product_result_columns(product), pitch, 16, transport.strip_width),
                 access);
    return;
  }
  const char *pointer = launch_pointer(launch, recipe_value(launch->recipe, value), value->type, access);
  text_format(&launch->code,
              "  FN auto %s(const Params &p, int row, int column) { return %s + (i64)row * %s + column; }\n",
              name, pointer, launch_size(launch, pitch));
}

/* Where generated functions are in the result, by their parameters. */
typedef struct Position {
  const char *parameters;
  Dim in_result[MAX_RANK], in_stored[MAX_RANK];
} Position;

static Position position_of(const Product *product, bool by_pixel) {
  static const char *const pixel_names[] = {"image", "", "y", "x"};
  const Shape *shape = product->result->shape, *stored = product->stored->shape;
  const int added = stored->rank - shape->rank, columns = product->column_axis;
  DimPool *dims = product->result->graph->dims;
  Position at = {.parameters = by_pixel ? "int image, int y, int x, int column" : "int row, int column"};
  Dim row = dim_index(dims, "row", product->rows), column = dim_index(dims, "column", shape->dims[columns]);
  at.in_result[columns] = column;
  for (int axis = shape->rank - 1; axis >= 0; axis--) {
    if (axis == columns) continue;
    at.in_result[axis] =
        by_pixel ? dim_index(dims, pixel_names[axis], shape->dims[axis]) : dim_mod(row, shape->dims[axis]);
    at.in_stored[axis < columns ? axis : axis + added] = at.in_result[axis];
    row = dim_div(row, shape->dims[axis]);
  }
  for (int axis = columns + added; axis >= columns; axis--) {
    at.in_stored[axis] = dim_mod(column, stored->dims[axis]);
    column = dim_div(column, stored->dims[axis]);
  }
  return at;
}

/* Kernels saturate by themselves, several elements at once. */
static const Value *unrounded(const Product *product) {
  return product_saturates(product) ? node_input(product->result->producer, 0) : product->result;
}

static void describe_finish(Launch *launch, Formula *formula, const Product *product, const Position *at) {
  formula_bind(formula, product->sum, "sum");
  if (product->residual) formula_bind(formula, product->residual_read, "residual");
  const char *value = formula_value(formula, unrounded(product), at->in_result),
             *statements = formula_take(formula);
  text_format(&launch->code,
              "  FN float finish(const Params &p, float sum, float residual, %s) {\n%s  return %s;\n  }\n",
              at->parameters, statements, value);
}

static void describe_gate(Launch *launch, Formula *formula, const Product *product, const Position *at) {
  formula_bind(formula, product->gating.first, "first");
  formula_bind(formula, product->gating.second, "second");
  const char *value = formula_value(formula, product->result, at->in_result),
             *statements = formula_take(formula);
  launch_define(launch, "GATES", "1");
  text_format(&launch->code,
              "  FN float gated(const Params &p, float first, float second) {\n%s  return %s;\n  }\n",
              statements, value);
}

static void describe_store(Launch *launch, Formula *formula, const Product *product, const Position *at) {
  formula_bind(formula, unrounded(product), "value");
  formula_store(formula, product->stored, at->in_stored,
                formula_value(formula, product->result, at->in_result));
  const char *statements = formula_take(formula);
  text_format(&launch->code, "  FN void store(const Params &p, float value, %s) {\n%s  }\n", at->parameters,
              statements);
}

static void describe_spread_result(Launch *launch, Formula *formula, const Product *product,
                                   const Position *at) {
  const Value *stored = product->stored;
  Dim offset = dim_of(0);
  for (int axis = 0; axis < stored->shape->rank; axis++)
    offset = dim_add(offset, dim_mul(at->in_stored[axis], stored->layout.strides[axis]));
  const char *pointer = launch_pointer(launch, recipe_value(launch->recipe, stored), stored->type, WRITE);
  const char *text = formula_integer(formula, offset), *statements = formula_take(formula);
  text_format(&launch->code, "  FN auto result(const Params &p, %s) {\n%s  return %s + %s;\n  }\n",
              at->parameters, statements, pointer, text);
}

static void describe_types(Launch *launch, const Product *product, Transport transport) {
  const char *operand = product->operand == KILN_FLOAT32 ? "tf32" : device_type(product->operand);
  if (product->operand == KILN_UINT8 && transport.weave == WEAVE_PAIRS) operand = "by_u8";
  launch_define(launch, arena_format(launch->recipe->arena, "MULTIPLIES_%s", operand), "1");
  text_format(&launch->code, "  typedef %s Operand;\n", operand);
  text_format(&launch->code, "  typedef %s Sum;\n  typedef %s Result;\n  typedef %s Residual;\n",
              type_is_float(product->operand) ? "float" : "int", device_type(product->result->type),
              device_type((product->residual ? product->residual : product->result)->type));
}

/* Whether each element of the residual is read only to give the same element of the result. */
static bool can_overwrite_residual(const Site *site, int unit_count, const Product *product) {
  const Value *residual = product->residual, *result = product->result;
  if (!residual || residual->layout.owner != residual || result->layout.owner != result ||
      !dim_same(product->residual_pitch, product->result_pitch) ||
      !dim_same(residual->layout.elements, result->layout.elements))
    return false;
  for (const Unit *unit = site->units; unit < site->units + unit_count; unit++) {
    bool reads = false, only_maps = true;
    EACH(node, unit->nodes) {
      only_maps &= (*node)->op == OP_MAP || *node == unit->anchor;
      EACH(input, (*node)->inputs) {
        if ((*input)->layout.owner != residual) continue;
        if (*input != residual || (*node)->op != OP_MAP) return false;
        reads = true;
      }
    }
    if (reads && (!only_maps || unit->outputs.items[0] != result)) return false;
  }
  return true;
}

void product_describe(Launch *launch, const Site *site, int unit_count, const Product *product,
                      const char *name, Transport transport) {
  if (product->copies.result) {
    copies_describe_store(launch, site, &product->copies);
    transport.unstored |= !product->copies.source_is_needed;
  }
  const bool stores_strips = !transport.unstored && transport.strip_width && product->result_is_matrix;
  const bool stores_words =
      !transport.by_pixel &&
      (product->stores_vectors ||
       (product->result_is_matrix && product->columns * product_result_size(product) % 4 == 0));
  text_format(&launch->code,
              "struct %s {\n  static constexpr int COLUMNS = %" PRId64 ", WEIGHT_ROWS = %" PRId64
              ", DEPTH = %d, SPAN = %d, STEPS = %d,\n    PLANES = %d, PERIOD = %d, IS_SCALED = %d,\n"
              "    HAS_RESIDUAL = %d, IS_STORED = %d, STORES_STRIPS = %d, STORES_WORDS = %d;\n",
              name, product_result_columns(product), product_weight_rows(product), product->depth,
              product->span, product->steps, product->planes, product_period(product),
              product_is_scaled(product), product->residual != NULL, !transport.unstored, stores_strips,
              stores_words);
  describe_types(launch, product, transport);
  describe_size(launch, "rows", product->rows);
  describe_size(launch, "width", product->size[X]);
  describe_size(launch, "height", product->size[Y]);
  describe_input(launch, "First", product, &product->inputs[0], transport.fetched_rows,
                 transport.own_patches ? 0 : transport.strip_height, transport.by_pointer);
  if (product->input_count == 2)
    describe_input(launch, "Second", product, &product->inputs[1], transport.second_rows, 0,
                   transport.by_pointer);
  else
    text_format(&launch->code, "  typedef First Second;\n");

  if (!transport.own_weights)
    describe_constant(launch, "weights", product_pack_weights(launch->recipe, product, transport.weave),
                      KILN_UINT8);
  describe_constant(launch, "constants", product_pack_constants(launch->recipe, product, transport.weave),
                    KILN_FLOAT32);
  if (product->residual)
    describe_matrix(launch, "residual", product, product->residual, product->residual_pitch, transport, READ);

  Formula *formula = formula_create(launch, site, unit_count);
  const Position at = position_of(product, transport.by_pixel);
  if (product_is_gated(product))
    describe_gate(launch, formula_create(launch, site, unit_count), product, &at);
  describe_finish(launch, formula, product, &at);
  if (!transport.unstored) {
    if (!stores_strips && !stores_words)
      describe_store(launch, formula, product, &at);
    else if (!product->result_is_matrix)
      describe_spread_result(launch, formula, product, &at);
    else
      describe_matrix(launch, "result", product, product->result, product->result_pitch, transport, WRITE);
  }
  if (!transport.unstored && product->result_is_matrix && can_overwrite_residual(site, unit_count, product)) {
    const int memory = recipe_value(launch->recipe, product->result).buffer;
    launch->recipe->memories.items[memory].replaces = product->residual;
  }
  text_format(&launch->code, "};\n");
}
