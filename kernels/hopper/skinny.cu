// A product of so few rows that each multiprocessor gets one tile. Its time is that of fetching the tile's
// operands, plus the way from the last sum to the last store; so rows are dealt out evenly, not by 64.
// GROUPS warpgroups multiply, the next one fetches, and all finish the results.
//
// ROWS      Of a tile. Tensor cores read on within the stage to a multiple of 64; those sums are dropped.
// ROW_ROOM  Rows that lie before a stage's weights.
// SPLIT     Blocks of a cluster that share a tile's depth. Each finishes some of its rows.
#include "hopper/feed.cuh"
#include "hopper/multiply.cuh"
#include "product/sums.cuh"

typedef Product::Result Result;
typedef Ring<STAGES> Stages;
constexpr int SPAN = Product::SPAN, WARPS = 4 * GROUPS, FETCHERS = STAGES < 4 ? STAGES : 4;
constexpr int COLUMN_TILES = (SUMS_PER_RESULT * Product::COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr bool REFILLS = (Product::STEPS + SPLIT - 1) / SPLIT > STAGES;

// Sums meet in shared memory, by rank and row. A piece is the four that a thread holds of 16 columns.
constexpr int OWNED = (ROWS + SPLIT - 1) / SPLIT, PIECES = TILE_COLUMNS / 4;
constexpr int SUMS_AT = STAGES * STAGE_BYTES, BARRIERS_AT = SUMS_AT + SPLIT * OWNED * SUMS_PITCH;

FN Stages stages() { return shared_at(BARRIERS_AT); }
FN u32 sums_barrier() { return shared_at(BARRIERS_AT + Stages::BARRIER_BYTES); }

struct Tile {
  int rank, rows, first_new_row, column, first_step, steps;

  __device__ Tile(const Params &p) {
    rank = blockIdx.x % SPLIT;
    first_new_row = blockIdx.x / SPLIT / COLUMN_TILES * ROWS;
    rows = Product::rows(p);
    column = blockIdx.x / SPLIT % COLUMN_TILES * TILE_COLUMNS;
    first_step = rank * Product::STEPS / SPLIT;
    steps =
        Product::STEPS % SPLIT ? (rank + 1) * Product::STEPS / SPLIT - first_step : Product::STEPS / SPLIT;
  }
  // Tensor copies are slow to fill rows past the end, so the last tile moves up and repeats some of its
  // neighbour's. A spare tile has no new row, and so stores nothing.
  __device__ int row() const { return max(min(first_new_row, rows - ROWS), 0); }
  __device__ int first_owned_row() const { return row() + rank * OWNED; }
  __device__ int owned_rows() const { return max(min(ROWS - rank * OWNED, OWNED), 0); }
};

FN void send_piece(const Tile &tile, u32 row, int piece, float4 sums) {
  const u32 at = SUMS_AT + (tile.rank * OWNED + row % OWNED) * SUMS_PITCH + 16 * piece;
  if (SPLIT > 1)
    cluster_store(cluster_address(shared_at(at), row / OWNED), cluster_address(sums_barrier(), row / OWNED),
                  sums.x, sums.y, sums.z, sums.w);
  else
    *(float4 *)(shared_memory() + at) = sums;
}

// Ranks are added in order: the same bits on every run.
FN float4 received_piece(int owned_row, int piece) {
  const char *at = shared_memory() + SUMS_AT + owned_row * SUMS_PITCH + 16 * piece;
  float4 sum = *(const float4 *)at;
#pragma unroll
  for (int rank = 1; rank < SPLIT; rank++) {
    const float4 part = *(const float4 *)(at + rank * OWNED * SUMS_PITCH);
    sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
  }
  return sum;
}

#include "hopper/skinny_norm.cuh"

// ---- Fetching: warps take the steps in turn. Copies are served in order, so more weights before the wait
// would hold up the first rows. ----

FN void fetch_weights(const Params &p, const Tile &tile, u32 step) {
  const u32 full = stages().full(step % STAGES);
  barrier_expect(full, (ROWS + TILE_COLUMNS) * SPAN);
  load_bytes(shared_at(step % STAGES * STAGE_BYTES + ROW_ROOM * SPAN),
             weights_at<Product>(p, tile.first_step + step, tile.column), full, TILE_COLUMNS * SPAN);
}

FN void fetch_rows(const Params &p, const Tile &tile, u32 step) {
  load_rows<Product>(p, shared_at(step % STAGES * STAGE_BYTES), stages().full(step % STAGES),
                     tile.first_step + step, tile.row(), pixel_of<Product>(p, tile.row()));
}

FN void start_fetching(const Params &p, const Tile &tile, int fetcher) {
#pragma unroll
  for (int turn = 0; turn * FETCHERS < STAGES; turn++) {
    const int slot = turn * FETCHERS + fetcher;
    if (slot < STAGES) barrier_init(stages().full(slot), 1);
    if (slot < STAGES && REFILLS) barrier_init(stages().empty(slot), WARPS);
  }
  barrier_init_fence();
  if (fetcher < tile.steps) fetch_weights(p, tile, fetcher);
  wait_for_inputs();
  if (fetcher < tile.steps) fetch_rows(p, tile, fetcher);
}

FN void go_on_fetching(const Params &p, const Tile &tile, int fetcher) {
#pragma unroll 1
  for (int step = fetcher + FETCHERS; step < tile.steps; step += FETCHERS) {
    if (REFILLS && step >= STAGES)
      barrier_wait(stages().empty((u32)step % STAGES), ((u32)step / STAGES - 1) & 1);
    fetch_weights(p, tile, step);
    fetch_rows(p, tile, step);
  }
}

// Into L2, each block a share.
FN void prefetch_next_weights(const Params &p) {
  const u32 share = (p.next_bytes / 16 + gridDim.x - 1) / gridDim.x * 16, start = blockIdx.x * share;
  if (start < p.next_bytes) prefetch_bytes(p.next_weights + start, min(share, p.next_bytes - start));
}

// ---- Multiplying ----

FN void multiply(const Tile &tile, int warp, int lane) {
  Product::Sum sums[1][(MEASURED + TILE_COLUMNS) / 2] = {};
  Stages ring = stages();
  multiply_ring<Product, STAGE_BYTES, REFILLS>(sums, ring, shared_at(warp / 4 * 64 * SPAN),
                                               shared_at((ROW_ROOM - MEASURED) * SPAN), tile.steps,
                                               [](int) {});
  if (SPLIT > 1) cluster_wait();
#pragma unroll
  for (int r = 0; r < 2; r++) {
    const u32 row = 16 * warp + 8 * r + lane / 4;
    send_measures(tile, sums[0], r, warp, lane);
    if (row >= ROWS) continue;
#pragma unroll
    for (int j = 0; j < TILE_COLUMNS / 16; j++) {
      const Product::Sum *held = sums[0] + MEASURED / 2 + 8 * j + 2 * r;
      send_piece(tile, row, 4 * j + lane % 4,
                 {(float)held[0], (float)held[1], (float)held[4], (float)held[5]});
    }
  }
}

// ---- Finishing ----

template <class Product> struct Piece {
  static constexpr int WORDS = sizeof(Result);
  int owned_row, index, row, sixteen;
  bool exists;
  float constants[2][2 * CONSTANTS<Product>]; // of each pair
  u32 residuals[WORDS];

  __device__ int column(int word) const { return sixteen + column_at<Result>(word, index); }

  __device__ void locate(const Params &p, const Tile &tile, u32 number) {
    owned_row = min(number / PIECES, OWNED - 1u), index = number % PIECES;
    row = tile.first_owned_row() + owned_row, sixteen = tile.column + index / 4 * 16;
    exists = number < tile.owned_rows() * PIECES && row >= tile.first_new_row;
#pragma unroll
    for (int i = 0; i < 2 * CONSTANTS<Product>; i++) {
      const int pair = i / CONSTANTS<Product>, part = i % CONSTANTS<Product>;
      const float2 two = ((const float2 *)constants_at<Product>(p, sixteen + 8 * pair + index % 4 * 2))[part];
      constants[pair][2 * part] = two.x, constants[pair][2 * part + 1] = two.y;
    }
  }

  __device__ void load(const Params &p) {
#pragma unroll
    for (int word = 0; word < WORDS; word++)
      residuals[word] = exists ? load_residual<Product, TILE_COLUMNS>(p, row, column(word)) : 0;
  }

  __device__ void finish(const Params &p) const {
    const float4 piece = received_piece(owned_row, index);
    const float inverse = Measure(owned_row).inverse;
    float sums[6] = {piece.x, piece.y, 0, 0, piece.z, piece.w}; // as tensor cores leave a first row
#pragma unroll
    for (int i = 0; i < 4; i++) {
      float &sum = sums[i / 2 * 4 + i % 2];
      const float *own = constants[i / 2] + i % 2;
      sum = Product::IS_SCALED ? sum * own[0] + own[2 * Product::IS_SCALED] : sum * inverse + own[0];
    }
#ifdef GATES
    sums[0] = Product::gated(p, sums[0], sums[4]), sums[1] = Product::gated(p, sums[1], sums[5]);
    if (exists) store_word<Product, TILE_COLUMNS / 2>(p, sums, 0, 0, 0, row, column(0) - sixteen / 2);
#else
    if constexpr (WORDS == 2 && Product::STORES_WORDS && Product::COLUMNS % 16 == 0) {
      // Neighbours trade a word, so that each store fills whole sectors.
      const u32 first = finish_word<Product>(p, sums, 0, 0, residuals[0], row, column(0)),
                second = finish_word<Product>(p, sums, 1, 0, residuals[1], row, column(1));
      const bool odd = index % 2;
      const u32 other = shuffle_xor(odd ? first : second, 1);
      if (exists && is_inside<Product>(p, row, sixteen, TILE_COLUMNS))
        store_columns<Product>(p, odd ? uint2{other, second} : uint2{first, other}, row,
                               odd ? column(1) - 2 : column(0));
    } else if (exists) {
#pragma unroll
      for (int word = 0; word < WORDS; word++)
        store_word<Product, TILE_COLUMNS>(p, sums, word, 0, residuals[word], row, column(word));
    }
#endif
  }
};

#if SPLIT > 1
CLUSTER_KERNEL(THREADS, 1, SPLIT) {
#else
KERNEL(THREADS, 1) {
#endif
  constexpr int ROUNDS = (OWNED * PIECES + THREADS - 1) / THREADS;
  const int warp = shuffle(threadIdx.x / 32, 0), lane = threadIdx.x % 32, fetcher = warp - WARPS;
  const bool fetches = fetcher >= 0 && fetcher < FETCHERS;
  const Tile tile(p);
  start_next_kernel();
  if (fetches && elect_one()) {
    start_fetching(p, tile, fetcher);
  } else if (threadIdx.x == 0) {
    prefetch_input_maps<Product>(p);
    if (SPLIT > 1) {
      barrier_init(sums_barrier(), 1);
      barrier_init_fence();
      barrier_expect(sums_barrier(), SPLIT * tile.owned_rows() * (PIECES + (MEASURED > 0)) * 16);
    }
  }
  if (warp < WARPS) write_ones();
  sync_block();
  if (SPLIT > 1) cluster_arrive();
  wait_for_inputs();
  if (fetches && elect_one()) {
    go_on_fetching(p, tile, fetcher);
    if (fetcher == 0) prefetch_next_weights(p);
  }
  sync_warp();

  Piece<Product> pieces[ROUNDS];
#pragma unroll
  for (int i = 0; i < ROUNDS; i++) pieces[i].locate(p, tile, i * THREADS + threadIdx.x), pieces[i].load(p);
  const NormalisedShare share(p, tile);
  if (warp < WARPS)
    multiply(tile, warp, lane);
  else if (SPLIT > 1)
    cluster_wait();

  if (SPLIT > 1)
    barrier_wait(sums_barrier(), 0);
  else
    sync_block();
#pragma unroll
  for (int i = 0; i < ROUNDS; i++)
    if (i + 1 < ROUNDS || i * THREADS + 32 * warp < OWNED * PIECES) pieces[i].finish(p);
  share.store(p);
}
