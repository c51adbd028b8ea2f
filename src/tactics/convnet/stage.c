#include "tactics/convnet/stage.h"

#include "base/integer.h"
#include "tactics/formula.h"

/* Each takes a register for every channel of a thread. The rest are loaded where they are needed. */
enum { MOST_CONSTANTS = 4 };

static bool is_channel_constant(const Stage *stage, const Value *value) {
  const int axis = stage->axes.of[CHANNEL];
  return value->data && type_computed_in(value->type) == KILN_FLOAT32 &&
         value->shape.rank == stage->result->shape.rank && !dim_is(value->shape.dims[axis], 1) &&
         dim_same(shape_elements(&value->shape), value->shape.dims[axis]);
}

static Values channel_constants(const Site *site, const Stage *stage) {
  Values constants = {0};
  if (!stage->unit) return constants;
  EACH(node, stage->unit->nodes)
    EACH(input, (*node)->inputs)
      if ((*node)->op == OP_MAP && constants.count < MOST_CONSTANTS && is_channel_constant(stage, *input))
        PUSH(site->arena, constants, *input);
  return constants;
}

int stage_constant_count(const Site *site, const Stage *stage) {
  return channel_constants(site, stage).count;
}

typedef struct Writer {
  Launch *launch;
  const Stage *stage;
  Formula *formula;
  Values constants;
  int width;
} Writer;

static void write_constants(const Writer *writer) {
  Text values = {.arena = writer->launch->recipe->arena};
  const int axis = writer->stage->axes.of[CHANNEL];
  EACH(constant, writer->constants) {
    Dim index[MAX_RANK] = {0};
    index[axis] = dim_index((*constant)->graph->dims, "channel", (*constant)->shape.dims[axis]);
    text_format(&values, "%s, ", formula_value(writer->formula, *constant, index));
  }
  text_format(&writer->launch->code,
              "struct Constants { float of[%d]; };\n"
              "FN Constants constants(const Params &p, int channel) {\n%s  return {{%s}};\n}\n",
              (int)max_of(writer->constants.count, 1), formula_take(writer->formula), text_string(&values));
}

static void bind_element(const Writer *writer, const Value *value, const char *array, int index) {
  if (value)
    formula_bind(writer->formula, value, arena_format(writer->launch->recipe->arena, "%s[%d]", array, index));
}

/* Statements that put the value's elements into `out`. */
static const char *elements(const Writer *writer, const Value *value, bool stores) {
  static const char *const names[] = {"image", "vector", "y", "x"};
  Arena *arena = writer->launch->recipe->arena;
  const Stage *stage = writer->stage;
  Text results = {.arena = arena};
  for (int lane = 0; lane < writer->width; lane++) {
    Dim index[MAX_RANK] = {0};
    for (int role = 0; role < ROLE_COUNT; role++) {
      const int axis = stage->axes.of[role], width = role == CHANNEL ? writer->width : 1;
      if (axis == NO_AXIS) continue;
      const Dim at =
          dim_index(value->graph->dims, names[role], dim_div(value->shape.dims[axis], dim_of(width)));
      index[axis] = dim_plus(dim_times(at, width), lane % width);
    }
    bind_element(writer, stage->first, "first", lane);
    bind_element(writer, stage->second, "second", lane);
    for (int k = 0; k < writer->constants.count; k++)
      bind_element(writer, writer->constants.items[k], arena_format(arena, "constants[%d].of", lane), k);
    const char *element = formula_value(writer->formula, value, index);
    if (stores) formula_store(writer->formula, value, index, element);
    text_format(&results, "  out[%d] = %s;\n", lane, element);
  }
  return arena_format(arena, "%s%s", formula_take(writer->formula), text_string(&results));
}

void stage_describe(Launch *launch, const Site *site, const Stage *stage, const char *name, int width) {
  static const char parameters[] = "float *out, const Constants *constants, const float *first, "
                                   "const float *second, int image, int vector, int y, int x";
  Site own = *site;
  if (stage->unit) own.units = stage->unit;
  const Writer writer = {launch, stage, formula_create(launch, &own, stage->unit != NULL),
                         channel_constants(site, stage), width};
  text_format(&launch->code, "struct %s {\n", name);
  write_constants(&writer);
  text_format(&launch->code, "FN void terms(const Params &p, int which, %s) {\n", parameters);
  for (int i = 0, sums = 0; stage->unit && i < stage->unit->nodes.count; i++) {
    const Node *node = stage->unit->nodes.items[i];
    if (node->op != OP_REDUCE) continue;
    text_format(&launch->code, "if (which == %d) {\n%s}\n", sums,
                elements(&writer, node_input(node, 0), false));
    bind_element(&writer, node_output(node), "second", sums++);
  }
  text_format(&launch->code, "}\nFN void finish(const Params &p, %s) {\n%s}\n};\n", parameters,
              elements(&writer, stage->result, stage->stores));
}
