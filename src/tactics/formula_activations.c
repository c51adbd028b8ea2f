/* Recognises activations that take fewer instructions as a whole: GELU half of what its five nodes take, and
 * a leaky ReLU two for three. */
#include "tactics/formula_state.h"

#include <math.h>

static const Node *inner_map(const Formula *formula, const Value *value, ScalarOp op) {
  const Node *node = value ? value->producer : NULL;
  return node_is_map(node, op) && table_find(&formula->inside, &node, sizeof(Node *)) ? node : NULL;
}

static bool is_about(const Value *value, double wanted) {
  double number;
  return value_is_scalar(value, &number) && fabs(number - wanted) < 1e-6;
}

/* The x of `op`(x, number), in either order where that commutes. */
static const Value *beside(const Formula *formula, const Value *value, ScalarOp op, double number) {
  const Node *node = inner_map(formula, value, op);
  if (node && is_about(node_input(node, 1), number)) return node_input(node, 0);
  return node && op != SCALAR_DIV && is_about(node_input(node, 0), number) ? node_input(node, 1) : NULL;
}

/* Whether `gate` is 1 + erf(x / sqrt(2)). */
static bool is_gate(const Formula *formula, const Value *gate, const Value *x) {
  const Node *erf = inner_map(formula, beside(formula, gate, SCALAR_ADD, 1), SCALAR_ERF);
  return erf && (beside(formula, node_input(erf, 0), SCALAR_MUL, M_SQRT1_2) == x ||
                 beside(formula, node_input(erf, 0), SCALAR_DIV, M_SQRT2) == x);
}

const Value *formula_gelu_operand(const Formula *formula, const Node *node) {
  for (int k = 0; k < 2 && node->scalar == SCALAR_MUL; k++) {
    const Node *first = inner_map(formula, node_input(node, k), SCALAR_MUL);
    if (!first) continue;
    const Value *factors[] = {node_input(first, 0), node_input(first, 1), node_input(node, !k)};
    for (int half = 0; half < 3; half++)
      for (int turn = 1; turn <= 2; turn++) {
        const Value *x = factors[(half + turn) % 3], *gate = factors[(half + 3 - turn) % 3];
        if (is_about(factors[half], 0.5) && is_gate(formula, gate, x)) return x;
      }
  }
  return NULL;
}

bool formula_selects_larger(const Formula *formula, const Node *node) {
  if (node->scalar != SCALAR_SELECT) return false;
  const Value *x = node_input(node, 2);
  const Node *test = inner_map(formula, node_input(node, 0), SCALAR_LESS),
             *scaled = inner_map(formula, node_input(node, 1), SCALAR_MUL);
  double bound, slope;
  return test && scaled && node_input(test, 0) == x && node_input(scaled, 0) == x &&
         value_is_scalar(node_input(test, 1), &bound) && bound == 0 &&
         value_is_scalar(node_input(scaled, 1), &slope) && slope > 0 && slope <= 1;
}
