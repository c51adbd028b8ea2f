/* Recognises the units of attention, and tells the kernel about their tensors and formulas. */
#include "tactics/hopper/attention.h"

#include "base/integer.h"
#include "ir/layout.h"
#include "tactics/formula.h"
#include "tactics/indexing.h"

enum { MOST_MASK_UNITS = 4, MOST_HEAD_SIZE = 128, ALIGNED_HALVES = ROW_ALIGNMENT / 2 };

/* ---- Matching ---- */

static bool is_legal_stride(Dim stride) {
  return dim_divisible(stride, ALIGNED_HALVES) && dim_range(stride).min > 0;
}

/* The leading axes that are not broadcast, merged where their strides allow. */
static bool match_heads(const FusedAttention *attention, HeadTensor *tensor) {
  const Value *value = tensor->value;
  int last = 1;
  for (int axis = value->shape.rank - 3; axis >= 0; axis--) {
    const Dim size = dim_settle(value->shape.dims[axis]), stride = dim_settle(value->layout.strides[axis]);
    if (dim_is(size, 1) || dim_is(stride, 0)) continue;
    if (last == 1 || !dim_same(stride, dim_mul(tensor->sizes[last], tensor->strides[last]))) {
      if (++last == 4) return false;
      tensor->strides[last] = stride;
    }
    tensor->at[last - 2] =
        dim_add(tensor->at[last - 2], dim_mul(attention->head_index[axis], tensor->sizes[last]));
    tensor->sizes[last] = dim_mul(tensor->sizes[last], size);
  }
  return true;
}

static bool match_tensor(const FusedAttention *attention, const Value *value, bool transposed,
                         HeadTensor *tensor) {
  const int features = value->shape.rank - 1 - transposed, tokens = value->shape.rank - 2 + transposed;
  const Dim size = dim_settle(value->shape.dims[features]);
  *tensor = (HeadTensor){value,
                         {size, dim_settle(value->shape.dims[tokens]), dim_of(1), dim_of(1)},
                         .strides = {dim_of(1), dim_settle(value->layout.strides[tokens])}};
  if (value->type != KILN_FLOAT16 || !dim_is_constant(size) || size.offset > MOST_HEAD_SIZE ||
      size.offset % 2 || dim_range(shape_elements(&value->shape)).min < 1 ||
      !dim_is(value->layout.strides[features], 1) || !dim_divisible(value->layout.offset, ALIGNED_HALVES) ||
      !match_heads(attention, tensor))
    return false;
  tensor->size = (int)size.offset;
  tensor->width = round_up(tensor->size, 32) % 64 ? 32 : 64;
  tensor->panels = (int)ceil_div(tensor->size, tensor->width);
  for (int k = 1; k < 4; k++) {
    /* A layout's stride means nothing on an axis of one element, but a map's must be legal. */
    if (dim_is(tensor->sizes[k], 1)) tensor->strides[k] = dim_of(MOST_HEAD_SIZE);
    if (!is_legal_stride(tensor->strides[k])) return false;
  }
  return true;
}

/* Whether the value, or the memory that it lies in, comes from the units `first` to `end`. */
static bool is_made_by(const Site *site, int first, int end, const Value *value) {
  for (int u = first; u < end; u++)
    EACH(output, site->units[u].outputs)
      if ((*output)->layout.owner == value->layout.owner) return true;
  return false;
}

/* Nothing but the result is stored, so nothing else may be needed from memory. */
static bool stays_on_chip(const Site *site, const AttentionPattern *pattern, int count) {
  const int last = count - 1;
  for (int u = 0; u < last; u++)
    EACH(output, site->units[u].outputs)
      if (!site_keeps(site, count, *output)) return false;
  return !is_made_by(site, 0, last, node_input(pattern->scoring, 0)) &&
         !is_made_by(site, 0, last, node_input(pattern->scoring, 1)) &&
         !is_made_by(site, 0, last, node_input(pattern->mixing, 1));
}

static void add_term(const Site *site, FusedAttention *attention, const Value *operand) {
  const int rank = operand->shape.rank;
  if (attention->term_count == MOST_KEY_TERMS || !dim_is(operand->shape.dims[rank - 2], 1) ||
      dim_is(operand->shape.dims[rank - 1], 1) ||
      site_holds(site, attention->unit_count, operand->producer) ||
      (operand->type != KILN_BOOL && type_computed_in(operand->type) != KILN_FLOAT32))
    return;
  if (!attention->term_count || attention->terms[0] != operand)
    attention->terms[attention->term_count++] = operand;
}

static bool study_scores(const Site *site, FusedAttention *attention) {
  attention->only_scale = 1;
  for (int i = 0; i < attention->pattern.step_count; i++) {
    const Node *step = attention->pattern.steps[i];
    if (step->op != OP_MAP) return false;
    if (!scaled_operand(step, &attention->only_scale)) attention->only_scale = 0;
    EACH(input, step->inputs) add_term(site, attention, *input);
  }
  return true;
}

bool fused_attention_match(const Site *site, FusedAttention *attention) {
  int masks = 0;
  while (masks < min_of(site->unit_count, MOST_MASK_UNITS) && !site->units[masks].anchor) masks++;
  *attention = (FusedAttention){.unit_count = masks + 3};
  AttentionPattern *pattern = &attention->pattern;
  if (site->device->sm != 90 || attention->unit_count > site->unit_count ||
      !attention_match(site->units[masks + 2].anchor, pattern) ||
      pattern->scoring != site->units[masks].anchor ||
      !site_holds(site, masks + 2, node_input(pattern->mixing, 0)->producer) ||
      !stays_on_chip(site, pattern, attention->unit_count) || !study_scores(site, attention))
    return false;

  const Value *result = site->units[masks + 2].outputs.items[0];
  Shape heads = shape_settle(&node_output(pattern->scoring)->shape);
  if (heads.rank != result->shape.rank || type_computed_in(result->type) != KILN_FLOAT32) return false;
  attention->keys = heads.dims[--heads.rank];
  attention->queries = heads.dims[--heads.rank];
  attention->heads = shape_elements(&heads);
  if (!shape_same(&node_output(pattern->scoring)->shape, &node_input(pattern->mixing, 0)->shape) ||
      dim_range(dim_mul(attention->heads, attention->queries)).max > INT32_MAX / 2 ||
      dim_range(attention->keys).max > INT32_MAX / 2)
    return false;
  index_unflatten(&heads, dim_index(result->graph->dims, "head", attention->heads), attention->head_index);
  attention->lead = attention_lead(site, attention);
  attention->result_is_mapped = match_tensor(attention, result, false, &attention->result) &&
                                layout_has_room_after_rows(result, result->shape.rank - 1);
  return match_tensor(attention, node_input(pattern->scoring, 0), false, &attention->query) &&
         match_tensor(attention, node_input(pattern->scoring, 1), true, &attention->key) &&
         match_tensor(attention, node_input(pattern->mixing, 1), false, &attention->value);
}

/* ---- Device source ---- */

typedef struct Writer {
  Launch *launch;
  Formula *formula;
  const FusedAttention *attention;
} Writer;

static void describe_tensor(const Writer *writer, const char *name, const HeadTensor *tensor, int rows,
                            Access access) {
  Launch *launch = writer->launch;
  TensorMapRecipe map = {.type = KILN_FLOAT16,
                         .rank = 4,
                         .box = {tensor->width, rows, 1, 1},
                         .steps = {1, 1, 1, 1},
                         .swizzle = 2 * tensor->width};
  for (int k = 0; k < 4; k++)
    map.sizes[k] = tensor->sizes[k], map.strides[k] = dim_times(tensor->strides[k], 2);
  launch_tensor_map(launch, arena_format(launch->recipe->arena, "map_of_%s", name),
                    recipe_value(launch->recipe, tensor->value), &map, access);
  const char *inner = formula_integer(writer->formula, tensor->at[0]),
             *outer = formula_integer(writer->formula, tensor->at[1]),
             *statements = formula_take(writer->formula);
  text_format(&launch->code,
              "struct %s {\n  static constexpr int SIZE = %d, WIDTH = %d, PANELS = %d;\n"
              "  FN const TensorMap &map(const Params &p) { return p.map_of_%s; }\n"
              "  FN int2 locate(const Params &p, int head) {\n%s  return {(int)(%s), (int)(%s)};\n  }\n};\n",
              name, tensor->size, tensor->width, tensor->panels, name, statements, inner, outer);
}

/* The index into `value` of one of the two columns of `pair`, in `row` of `head`. */
static void index_of(const Writer *writer, const Value *value, int which, Dim *index) {
  const Shape shape = shape_settle(&value->shape);
  const Dim columns = shape.dims[shape.rank - 1];
  DimPool *dims = value->graph->dims;
  Dim whole[MAX_RANK];
  for (int axis = 0; axis < shape.rank - 2; axis++) whole[axis] = writer->attention->head_index[axis];
  whole[shape.rank - 2] = dim_index(dims, "row", writer->attention->queries);
  Dim column = dim_plus(dim_times(dim_index(dims, "pair", dim_ceil_div(columns, dim_of(2))), 2), which);
  if (which && !dim_divisible(columns, 2)) column = dim_min(column, dim_plus(columns, -1));
  whole[shape.rank - 1] = column;
  index_broadcast(&shape, whole, index);
}

static const char *element(const Writer *writer, const Value *value, int which) {
  Dim index[MAX_RANK];
  index_of(writer, value, which, index);
  return formula_value(writer->formula, value, index);
}

static void describe_terms(const Writer *writer, int count) {
  Text assignments = {.arena = writer->launch->recipe->arena};
  for (int i = 0; i < 2 * count; i++)
    text_format(&assignments, "  terms[%d] = %s;\n", i,
                element(writer, writer->attention->terms[i / 2], i % 2));
  const char *statements = formula_take(writer->formula);
  text_format(&writer->launch->code,
              "FN void key_terms(const Params &p, float *terms, int head, int pair) {\n%s%s}\n", statements,
              text_string(&assignments));
}

/* The body of a function that takes `a` and `b` from two elements of `from` to those of `to`. */
static void describe_pair(const Writer *writer, const Value *from, const Value *to, int term_count) {
  const char *results[2];
  for (int which = 0; which < 2; which++) {
    formula_bind(writer->formula, from, which ? "b" : "a");
    for (int i = 0; i < term_count; i++) {
      const Value *term = writer->attention->terms[i];
      formula_bind(writer->formula, term,
                   arena_format(writer->launch->recipe->arena, "(terms[%d]%s)", 2 * i + which,
                                term->type == KILN_BOOL ? " != 0" : ""));
    }
    results[which] = element(writer, to, which);
  }
  const char *statements = formula_take(writer->formula);
  text_format(&writer->launch->code, "int head, int row, int pair) {\n%s  a = %s, b = %s;\n}\n", statements,
              results[0], results[1]);
}

static void describe_store(const Writer *writer) {
  const Value *result = writer->attention->result.value;
  for (int which = 0; which < 2; which++) {
    Dim index[MAX_RANK];
    index_of(writer, result, which, index);
    formula_store(writer->formula, result, index, which ? "b" : "a");
  }
  const char *statements = formula_take(writer->formula);
  text_format(&writer->launch->code,
              "FN void store_pair(const Params &p, float a, float b, int head, int row, int pair) {\n%s}\n",
              statements);
}

void fused_attention_describe(Launch *launch, const Site *site, const FusedAttention *attention, int keys,
                              int term_count, bool staged) {
  const Writer writer = {launch, formula_create(launch, site, attention->unit_count), attention};
  const AttentionPattern *pattern = &attention->pattern;
  describe_tensor(&writer, "Query", &attention->query, 64, READ);
  describe_tensor(&writer, "Key", &attention->key, keys, READ);
  describe_tensor(&writer, "Value", &attention->value, keys, READ);
  if (staged)
    describe_tensor(&writer, "Result", &attention->result, 16, WRITE);
  else
    describe_store(&writer);
  text_format(&launch->code, "FN int query_count(const Params &p) { return %s; }\n",
              launch_size(launch, attention->queries));
  text_format(&launch->code, "FN int key_count(const Params &p) { return %s; }\n",
              launch_size(launch, attention->keys));
  if (!dim_same(attention->lead, attention->keys)) launch_define_size(launch, "LEAD", attention->lead);
  text_format(&launch->code, "FN void finish_results(const Params &p, float &a, float &b, ");
  describe_pair(&writer, node_output(pattern->mixing), attention->result.value, 0);
  describe_terms(&writer, term_count);
  if (attention->only_scale > 0) {
    launch_define(launch, "ONLY_SCALE", "(float)%a", attention->only_scale);
    return;
  }
  text_format(&launch->code,
              "FN void finish_scores(const Params &p, float &a, float &b, const float *terms, ");
  describe_pair(&writer, node_output(pattern->scoring), pattern->logits, term_count);
}
