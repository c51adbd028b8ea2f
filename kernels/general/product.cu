// A batch of matrix products on plain arithmetic. A block takes ROWS x COLUMNS of one, DEPTH terms a step:
// while it multiplies one step from shared memory, the next is on its way to registers.
//
// Generated: load_left and load_right give four neighbouring elements of a factor, or zeros past its end;
// finish takes 4 x 4 sums.

struct alignas(16) Quad {
  NUMBER at[4];
};

// One step of a factor, WIDTH rows or columns wide. The padding spreads transposing writes over the banks.
template <int WIDTH> struct Panel { Quad quads[DEPTH][WIDTH / 4 + 1]; };

struct Stage {
  Panel<ROWS> left;
  Panel<COLUMNS> right;
};

// A thread's share of a panel, between global and shared memory.
template <int WIDTH, bool ALONG_DEPTH> struct Courier {
  static constexpr int QUADS = WIDTH * DEPTH / 4, TURNS = (QUADS + THREADS - 1) / THREADS;
  Quad held[TURNS];

  template <class Visit> __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const u32 quad = turn * THREADS + threadIdx.x;
      if (QUADS % THREADS && quad >= QUADS) break;
      if (ALONG_DEPTH)
        visit(quad / (DEPTH / 4), quad % (DEPTH / 4), held[turn]);
      else
        visit(quad % (WIDTH / 4), quad / (WIDTH / 4), held[turn]);
    }
  }

  __device__ __forceinline__ void deliver(Panel<WIDTH> &panel) {
    each([&](u32 i, u32 k, const Quad &quad) {
      if (!ALONG_DEPTH) panel.quads[k][i] = quad;
#pragma unroll
      for (int lane = 0; ALONG_DEPTH && lane < 4; lane++)
        panel.quads[4 * k + lane][i / 4].at[i % 4] = quad.at[lane];
    });
  }
};

// A thread's quads lie DOWN and ACROSS quads apart, so that a warp reads neighbouring ones.
constexpr int DOWN = ROWS / THREAD_ROWS, ACROSS = COLUMNS / THREAD_COLUMNS;
constexpr int ROW_QUADS = THREAD_ROWS / 4, COLUMN_QUADS = THREAD_COLUMNS / 4;
typedef NUMBER Sums[ROW_QUADS * COLUMN_QUADS][4][4];

FN void multiply(const Stage &stage, int row, int column, Sums &sums) {
#pragma unroll 8
  for (int k = 0; k < DEPTH; k++) {
    Quad left[ROW_QUADS], right[COLUMN_QUADS];
#pragma unroll
    for (int r = 0; r < ROW_QUADS; r++) left[r] = stage.left.quads[k][row + r * DOWN];
#pragma unroll
    for (int c = 0; c < COLUMN_QUADS; c++) right[c] = stage.right.quads[k][column + c * ACROSS];
#pragma unroll
    for (int n = 0; n < THREAD_ROWS * THREAD_COLUMNS; n++) {
      const int r = n / THREAD_COLUMNS, c = n % THREAD_COLUMNS;
      NUMBER &sum = sums[r / 4 * COLUMN_QUADS + c / 4][r % 4][c % 4];
      sum = op_add(sum, op_mul(left[r / 4].at[r % 4], right[c / 4].at[c % 4]));
    }
  }
}

KERNEL(THREADS, 2) {
  start_next_kernel();
  const u32 column_tile = blockIdx.x % COLUMN_TILES, row_tile = blockIdx.x / COLUMN_TILES % ROW_TILES;
  const u32 matrix = blockIdx.x / COLUMN_TILES / ROW_TILES, split = matrix % SPLITS, batch = matrix / SPLITS;
  const int row = threadIdx.x / ACROSS, column = threadIdx.x % ACROSS;
  Stage *stages = (Stage *)shared_memory();
  Courier<ROWS, LEFT_ALONG_DEPTH> left;
  Courier<COLUMNS, RIGHT_ALONG_DEPTH> right;
  Sums sums = {};
  wait_for_inputs();

#pragma unroll 1
  for (int step = 0; step <= STEPS; step++) {
    const int next = split * STEPS + step;
    if (step < STEPS) {
      left.each([&](u32 i, u32 k, Quad &quad) { load_left(p, batch, row_tile, next, i, k, quad.at); });
      right.each([&](u32 i, u32 k, Quad &quad) { load_right(p, batch, column_tile, next, i, k, quad.at); });
    }
    if (step > 0) multiply(stages[~step & 1], row, column, sums);
    if (step < STEPS) {
      left.deliver(stages[step & 1].left);
      right.deliver(stages[step & 1].right);
      sync_block();
    }
  }

#pragma unroll
  for (int n = 0; n < ROW_QUADS * COLUMN_QUADS; n++)
    finish(p, batch, split, (i64)row_tile * (ROWS / 4) + row + n / COLUMN_QUADS * DOWN,
           (i64)column_tile * (COLUMNS / 4) + column + n % COLUMN_QUADS * ACROSS, sums[n]);
}
