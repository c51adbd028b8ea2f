#include "runtime/board.h"

struct Board {
  Arena *arena;
  ARRAY(Dim) sizes;
  int64_t *values;
  CUdeviceptr start;
  bool is_posted;    /* the device will hold `values` when the queued work is done */
  bool was_captured; /* then a replay may post other values at any time */
};

static int place_of(const Board *board, Dim size) {
  int place = 0;
  while (place < board->sizes.count && !dim_same(board->sizes.items[place], size)) place++;
  return place;
}

static void collect(Board *board, const Steps *steps) {
  EACH(step, *steps) {
    EACH(argument, step->arguments)
      if (argument->kind == ARGUMENT_POSTED && place_of(board, argument->number) == board->sizes.count)
        PUSH(board->arena, board->sizes, argument->number);
    for (int i = 0; i < step_body_count(step); i++) collect(board, &step->bodies[i]);
  }
}

static size_t bytes_of(const Board *board) { return (size_t)board->sizes.count * sizeof(int64_t); }

Board *board_create(Arena *arena, const Gpu *gpu, const Steps *steps) {
  Board *board = NEW(arena, Board, 1);
  board->arena = arena;
  collect(board, steps);
  if (!board->sizes.count) return board;
  board->values = NEW(arena, int64_t, board->sizes.count);
  board->start = gpu_alloc(arena, gpu, bytes_of(board));
  return board;
}

CUdeviceptr board_address(const Board *board, Dim size) {
  return board->start + (size_t)place_of(board, size) * sizeof(int64_t);
}

void board_post(Board *board, DimValues *sizes, bool capturing, CUstream stream) {
  board->was_captured |= capturing;
  for (int i = 0; i < board->sizes.count; i++) {
    const int64_t value = dim_evaluate(sizes, board->sizes.items[i]);
    board->is_posted &= board->values[i] == value;
    board->values[i] = value;
  }
  if (!board->start || (board->is_posted && !board->was_captured)) return;
  /* The driver reads pageable memory before the call returns, but a captured copy does so at each replay. */
  const void *source = capturing ? arena_copy(board->arena, board->values, bytes_of(board)) : board->values;
  CU(cuMemcpyAsync(board->start, gpu_address(source), bytes_of(board), stream));
  board->is_posted = true;
}
