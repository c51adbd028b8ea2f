/* Units whose elements each stand alone: maps, views, pads, gathers and concatenations.
 *
 * Threads follow the result's layout, a vector each. An operand that lies crosswise is transposed in
 * registers: a thread takes a tile that is a vector both ways. */
#include "tactics/general/space.h"

#include <string.h>

enum { THREADS = 128, BYTES_IN_FLIGHT = 16, MAX_REPEATS = 8 };

/* A box of the result, which one launch stores. */
typedef struct Piece {
  Shape shape;
  int axis;
  Dim start;
  Preparer prepare;
  const void *state;
} Piece;

static const char *compute(const Site *site, Formula *formula, const Piece *piece, Dim *index) {
  if (piece->shape.rank) index[piece->axis] = dim_add(index[piece->axis], piece->start);
  if (piece->prepare) piece->prepare(formula, index, piece->state);
  return formula_value(formula, site_result(site), index);
}

static Streams streams_of(const Site *site, const Piece *piece) {
  Probe probe = probe_create(site);
  Dim index[MAX_RANK];
  memcpy(index, probe_add_axes(&probe, &piece->shape), (size_t)piece->shape.rank * sizeof *index);
  Streams streams = {0};
  if (!piece->prepare) {
    compute(site, probe.formula, piece, index);
    streams = probe_streams(&probe);
  }
  Stream result = stream_of_value(site_result(site));
  result.bytes = (double)dim_optimum(shape_elements(&piece->shape)) * result.element_bytes;
  PUSH(site->arena, streams, result);
  return streams;
}

static Space choose_space(const Streams *streams, const Shape *shape) {
  const Stream *result = &streams->items[streams->count - 1], *crosswise = NULL;
  Space space = space_create(shape, result->strides);
  if (!space.run_count) return space;
  const int inner = space.runs->axes[0];
  int cross = NO_AXIS;
  EACH(stream, *streams) {
    const int axis = shortest_stride(stream->strides, shape->rank);
    if (axis == NO_AXIS || stream->strides[axis] != 1 || stream->strides[inner] <= 1) continue;
    if (stream->bytes * 8 < result->bytes || (crosswise && crosswise->bytes >= stream->bytes)) continue;
    crosswise = stream;
    cross = axis;
  }
  const int width = crosswise ? 16 / result->element_bytes : vector_width(streams);
  space_vectorise(&space, 0, (int)min_of(width, crosswise ? 8 : 16), result->strides, cross);
  if (crosswise)
    space_cross(&space, cross, (int)min_of(16 / crosswise->element_bytes, 8), crosswise->strides);
  return space;
}

static void emit_piece(const Site *site, Recipe *recipe, const Piece *piece) {
  const Streams streams = streams_of(site, piece);
  const Space space = choose_space(&streams, &piece->shape);
  const Dim items = space_items(&space);
  const int lanes = space_lanes(&space);
  /* Where vectors are short, a thread takes several items so that as many bytes are on their way. */
  const int64_t wanted = ceil_div(BYTES_IN_FLIGHT, (int64_t)lanes * heaviest_stream(&streams)->element_bytes);
  const int64_t repeats =
      max_of(min_of(min_of(wanted, MAX_REPEATS), dim_optimum(items) / busy_threads(site)), 1);
  Kernel kernel = kernel_begin_body(site, recipe, dim_ceil_div(items, dim_of(THREADS * repeats)), THREADS);
  for (int repeat = 0; repeat < repeats; repeat++) {
    const Dim first = dim_times(dim_plus(dim_times(kernel.block, repeats), repeat), THREADS);
    const Dim item = kernel_guard_item(&kernel, dim_add(first, kernel.thread), items);
    for (int lane = 0; lane < lanes; lane++) {
      Dim index[MAX_RANK];
      const Dim before = formula_guard(kernel.formula, space_index(&space, item, lane, index));
      const char *element = compute(site, kernel.formula, piece, index);
      formula_store(kernel.formula, site_result(site), index, element);
      formula_unguard(kernel.formula, before);
    }
    formula_unguard(kernel.formula, dim_of(1));
  }
  kernel_end_body(&kernel);
}

void emit_elementwise(const Site *site, Recipe *recipe, Preparer prepare, const void *state) {
  emit_piece(site, recipe, &(Piece){.shape = site_result(site)->shape, .prepare = prepare, .state = state});
}

static int launch_count(const Node *root) {
  return root->op == OP_CONCAT ? (int)ceil_div(root->inputs.count, MAX_FUSED_PARTS) : 1;
}

static void propose(const Site *site, Tactics *tactics) {
  if (site->units->anchor) return;
  offer(site, tactics, "vectors", estimate_seconds(site, launch_count(site_result(site)->producer), 0.85),
        NULL, 0);
}

static void emit(const Site *site, const Tactic *tactic, Recipe *recipe) {
  (void)tactic;
  const Node *root = site_result(site)->producer;
  if (launch_count(root) == 1) {
    emit_elementwise(site, recipe, NULL, NULL);
    return;
  }
  Piece piece = {.shape = site_result(site)->shape, .axis = root->axis};
  for (int first = 0; first < root->inputs.count; first += MAX_FUSED_PARTS) {
    Dim *size = &piece.shape.dims[root->axis];
    *size = dim_of(0);
    for (int k = first; k < min_of(first + MAX_FUSED_PARTS, root->inputs.count); k++)
      *size = dim_add(*size, node_input(root, k)->shape.dims[root->axis]);
    emit_piece(site, recipe, &piece);
    piece.start = dim_add(piece.start, *size);
  }
}

const Family elementwise_family = {"elementwise", true, propose, emit};
