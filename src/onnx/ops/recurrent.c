/* RNN, GRU and LSTM: one product for all inputs, then a loop over time. */
#include "onnx/operators.h"

/* The number of gates. */
typedef enum CellKind { RNN = 1, GRU = 3, LSTM = 4 } CellKind;

typedef struct Activation {
  const char *name;
  Numbers alphas, betas;
} Activation;

/* One direction of a layer. */
typedef struct Cell {
  const Call *call;
  CellKind kind;
  bool quantised; /* LSTM: what meets the weights is rounded to bytes first */
  Dim hidden;
  Activation activations[3];
  Value *recurrence; /* [hidden, gates * hidden] */
  Value *extra;      /* LSTM: the peepholes. GRU: the bias that the reset gate scales. Or NULL */
} Cell;

static Value *gates(const Cell *cell, Value *x, int first, int count) {
  return narrow(x, rank_of(x) - 1, dim_times(cell->hidden, first), dim_times(cell->hidden, count));
}

static Value *fire_unclipped(const Cell *cell, int which, Value *x) {
  Activation activation = cell->activations[which];
  return activate(x, activation.name, &activation.alphas, &activation.betas);
}

static Value *fire(const Cell *cell, int which, Value *x) {
  double clip = number_attribute(cell->call, "clip", INFINITY);
  return fire_unclipped(cell, which, isinf(clip) ? x : clamp(x, number(x, -clip), number(x, clip)));
}

static Value *lstm_gate(const Cell *cell, Value *sums, int gate, Value *memory) {
  Value *sum = gates(cell, sums, gate, 1);
  return fire(cell, 0, cell->extra ? add(sum, multiply(gates(cell, cell->extra, gate, 1), memory)) : sum);
}

static void step_lstm(const Cell *cell, Value *input, Value **state) {
  enum { INPUT, OUTPUT, FORGET, CANDIDATE };
  Value *recalled = cell->quantised ? rounded_to_bytes(state[0]) : state[0];
  Value *sums = add(input, op_matmul(recalled, cell->recurrence)),
        *admit = lstm_gate(cell, sums, INPUT, state[1]);
  Value *keep = flag_attribute(cell->call, "input_forget", false) ? subtract(number(admit, 1), admit)
                                                                  : lstm_gate(cell, sums, FORGET, state[1]);
  state[1] = add(multiply(keep, state[1]), multiply(admit, fire(cell, 1, gates(cell, sums, CANDIDATE, 1))));
  state[0] = multiply(lstm_gate(cell, sums, OUTPUT, state[1]), fire_unclipped(cell, 2, state[1]));
}

static bool resets_after_product(const Call *call) {
  return flag_attribute(call, "linear_before_reset", false);
}

static void step_gru(const Cell *cell, Value *input, Value **state) {
  bool after = resets_after_product(cell->call);
  Value *product = op_matmul(state[0], gates(cell, cell->recurrence, 0, after ? 3 : 2));
  Value *opened = fire(cell, 0, add(gates(cell, input, 0, 2), gates(cell, product, 0, 2)));
  Value *update = gates(cell, opened, 0, 1), *reset = gates(cell, opened, 1, 1);
  Value *recalled = after ? multiply(reset, add_optional(gates(cell, product, 2, 1), cell->extra))
                          : op_matmul(multiply(reset, state[0]), gates(cell, cell->recurrence, 2, 1));
  Value *candidate = fire(cell, 1, add(gates(cell, input, 2, 1), recalled));
  state[0] = add(multiply(subtract(number(update, 1), update), candidate), multiply(update, state[0]));
}

static void step(const Cell *cell, Value *input, Value **state) {
  switch (cell->kind) {
  case LSTM: step_lstm(cell, input, state); break;
  case GRU: step_gru(cell, input, state); break;
  default: state[0] = fire(cell, 0, add(input, op_matmul(state[0], cell->recurrence)));
  }
}

/* Parameters go, in order, to the activations that take them. */
static void read_activations(Cell *cell, int direction, Value *sample) {
  const Call *call = cell->call;
  CellKind kind = cell->kind;
  int each = kind == RNN ? 1 : (int)kind - 1;
  Names names = texts_attribute(call, "activations");
  expect(!names.count || names.count >= each * (direction + 1), "it has too few activations");
  Numbers alphas = numbers_attribute(call, "activation_alpha"),
          betas = numbers_attribute(call, "activation_beta");
  for (int i = 0; i < each * (direction + 1); i++) {
    const char *name = names.count ? names.items[i] : i % each || kind == RNN ? "Tanh" : "Sigmoid";
    cell->activations[i % each] = (Activation){name, alphas, betas};
    activate(sample, name, &alphas, &betas);
  }
}

typedef struct Layer {
  const Call *call;
  CellKind kind;
  bool quantised;
  Value *weights[2]; /* for the input and for the state: [directions, gates * hidden, their width] */
  Value *x;          /* [time, batch, features] */
  Dim directions, hidden;
  bool batch_first;
} Layer;

/* One direction's part of an optional operand, whose shape is [directions, rows, columns], or lacks the rows.
 */
static Value *weights_of(const Layer *layer, int index, int direction, const Shape *shape) {
  Value *all = index <= 2 ? layer->weights[index - 1] : optional_operand(layer->call, index);
  if (!all) return NULL;
  if (layer->batch_first && (index == 5 || index == 6))
    all = move_axis(ranked_operand(layer->call, index, 3), 1, 0);
  require_shape(all, shape, arena_format(all->graph->arena, "input %d", index));
  return pick(all, 0, dim_of(direction));
}

/* Everything in the gates that does not depend on the state. */
static Value *input_sums(const Layer *layer, Cell *cell, int direction) {
  CellKind kind = layer->kind;
  Dim width = dim_times(layer->hidden, kind);
  Value *weights = weights_of(layer, 1, direction, SHAPE(layer->directions, width, size_at(layer->x, 2)));
  Value *sums = matrix_product(layer->x, swap_last_axes(weights));
  Value *biases = weights_of(layer, 3, direction, SHAPE(layer->directions, dim_times(width, 2)));
  if (!biases) return sums;
  Value *second = gates(cell, biases, kind, kind);
  if (kind == GRU && resets_after_product(layer->call)) {
    cell->extra = gates(cell, second, 2, 1);
    second = pad_axis(gates(cell, second, 0, 2), 0, ZERO, layer->hidden, 0);
  }
  return add(sums, add(gates(cell, biases, 0, kind), second));
}

/* Gives the outputs at every time, then the last states. */
static void run_direction(const Layer *layer, int direction, bool backwards, Value **results) {
  const Call *call = layer->call;
  CellKind kind = layer->kind;
  Dim steps = size_at(layer->x, 0), batch = size_at(layer->x, 1), hidden = layer->hidden;
  Cell cell = {call, kind, layer->quantised, hidden,
               .extra = weights_of(layer, 7, direction, SHAPE(layer->directions, dim_times(hidden, 3)))};
  read_activations(&cell, direction, number(layer->x, 0));
  Value *sums = input_sums(layer, &cell, direction), *state[3];
  cell.recurrence = swap_last_axes(
      weights_of(layer, 2, direction, SHAPE(layer->directions, dim_times(hidden, kind), hidden)));
  int count = kind == LSTM ? 2 : 1;
  for (int i = 0; i < count; i++) {
    state[i] = weights_of(layer, 5 + i, direction, SHAPE(layer->directions, batch, hidden));
    if (!state[i]) state[i] = filled(sums, SHAPE(batch, hidden), 0);
  }
  Value *lengths = has_operand(call, 4) ? insert_axis(ranked_operand(call, 4, 1), 1) : NULL;

  Loop loop = loop_begin(call, steps, NULL, state, count);
  cell.recurrence = loop_use(&loop, cell.recurrence);
  cell.extra = loop_use(&loop, cell.extra);
  lengths = loop_use(&loop, lengths);
  Dim time = backwards ? dim_sub(dim_plus(steps, -1), loop.counter) : loop.counter;
  Value *before[] = {state[0], state[count - 1]},
        *live = lengths ? less(size_like(lengths, time), lengths) : NULL;
  step(&cell, pick(loop_use(&loop, sums), 0, time), state);
  state[count] = live ? zero_unless(live, state[0]) : state[0];
  for (int i = 0; live && i < count; i++) state[i] = where(live, state[i], before[i]);
  loop_end(&loop, NULL, state, count + 1);

  results[0] = backwards ? flip(state[count], 0) : state[count];
  for (int i = 0; i < count; i++) results[1 + i] = state[i];
}

static void run_layer(Layer layer) {
  const Call *call = layer.call;
  enum { FORWARD, REVERSE, BIDIRECTIONAL };
  int way = choice_attribute(call, "direction", "forward reverse bidirectional"),
      directions = way == BIDIRECTIONAL ? 2 : 1;
  layer.directions = dim_of(directions);
  layer.hidden = size_at(layer.weights[1], 2);
  layer.batch_first = flag_attribute(call, "layout", false);
  if (layer.batch_first) layer.x = move_axis(layer.x, 1, 0);
  Value *results[2][3] = {0};
  for (int direction = 0; direction < directions; direction++)
    run_direction(&layer, direction, way == REVERSE || direction == 1, results[direction]);
  for (int i = 0; i < 3 && results[0][i]; i++) {
    int axis = i == 0;
    Value *y = insert_axis(results[0][i], axis);
    if (results[1][i]) y = join(y, insert_axis(results[1][i], axis), axis);
    set_result(call, i, layer.batch_first ? move_axis(y, axis + 1, 0) : y);
  }
}

static Value *lower_recurrent(Call *call) {
  run_layer((Layer){call, call->row->variant,
                    .weights = {ranked_operand(call, 1, 3), ranked_operand(call, 2, 3)},
                    .x = ranked_operand(call, 0, 3)});
  return NULL;
}

/* Its weights are transposed, with a scale and zero point for each direction or each of its columns. */
Value *lower_quantised_lstm(Call *call) {
  Layer layer = {call, LSTM, true, .x = rounded_to_bytes(ranked_operand(call, 0, 3))};
  for (int i = 0; i < 2; i++)
    layer.weights[i] =
        dequantised(swap_last_axes(ranked_operand(call, 1 + i, 3)), place_at(operand(call, 8 + 2 * i), 0, 3),
                    place_at(operand(call, 9 + 2 * i), 0, 3));
  run_layer(layer);
  return NULL;
}

const Operator recurrent_operators[] = {
    ROW("GRU", 6, lower_recurrent, GRU, .widens = true),
    ROW("LSTM", 8, lower_recurrent, LSTM, .widens = true),
    ROW("RNN", 6, lower_recurrent, RNN, .widens = true),
    {0},
};
