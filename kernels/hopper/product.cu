// Convolution and matrix product on tensor cores. One warp fetches; GROUPS warpgroups multiply and finish.
//
// ONE_TILE  A block takes one tile, and SPLIT blocks of a cluster share its depth: for small layers, where
//           only the time from the last kernel's end counts. Otherwise blocks walk over the tiles.
// SHARERS   Blocks of a cluster that take tiles above one another, and fetch their weights once.
// TURNS     Two warpgroups take whole tiles in turn, so that one finishes while the other multiplies.
// THREADS   If there is a whole warpgroup for fetching, it lends its registers to the others.
// SLOTS     Strips in shared memory for each warp's results; with none they leave from registers.
#include "hopper/feed.cuh"
#include "hopper/finish.cuh"
#include "hopper/multiply.cuh"
#include "hopper/norm.cuh"

constexpr int SPAN = Product::SPAN, WARPS = 4 * GROUPS, TILE_WARPS = TURNS ? 4 : WARPS;
constexpr int PARTS = TILE_ROWS / 16 / TILE_WARPS;
constexpr int CLUSTER = SPLIT * SHARERS,
              COLUMN_TILES = (SUMS_PER_RESULT * Product::COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr int ROWS_BYTES = TILE_ROWS * SPAN, PLANE_BYTES = TILE_COLUMNS * SPAN,
              WEIGHTS_BYTES = Product::PLANES * PLANE_BYTES;
constexpr int STAGE_BYTES = (ROWS_BYTES + WEIGHTS_BYTES + 1023) / 1024 * 1024;
constexpr int FEWEST_STEPS = Product::STEPS / SPLIT, EARLY = FEWEST_STEPS < STAGES ? FEWEST_STEPS : STAGES;
constexpr int OWNED = TILE_COLUMNS / 8 / SPLIT; // eights of columns that a block finishes
typedef Ring<STAGES, SHARERS> Stages;
typedef Product::Sum Sums[PARTS][TILE_COLUMNS / 2];
typedef float Settled[PARTS][TILE_COLUMNS / 2];
#ifdef NORMALISES
static_assert(SLOTS, "only staged results are normalised");
typedef Normaliser<Product, Norm, PARTS, TILE_COLUMNS> Rows;
#else
typedef PlainRows Rows;
#endif

struct Block {
  u32 stages, results, barriers; // in shared memory
  u32 rank, first_step, end_step;
  int rows;
  bool backwards;

  __device__ Block(const Params &p) {
    stages = shared_address(shared_memory());
    results = stages + STAGES * STAGE_BYTES;
    barriers = results + RESULT_BYTES;
    rank = blockIdx.x % CLUSTER;
    first_step = SPLIT > 1 ? rank * Product::STEPS / SPLIT : 0;
    end_step = SPLIT > 1 ? (rank + 1) * Product::STEPS / SPLIT : Product::STEPS;
    rows = Product::rows(p);
    backwards = !ONE_TILE && p.backwards;
  }
  __device__ u32 row_tiles() const { return (rows + TILE_ROWS * SHARERS - 1) / (TILE_ROWS * SHARERS); }
  __device__ u32 first_tile() const { return blockIdx.x / CLUSTER; }
  __device__ bool next_tile(u32 &tile) const {
    return !ONE_TILE && (tile += gridDim.x / CLUSTER) < row_tiles() * COLUMN_TILES;
  }
  __device__ int row(u32 tile) const {
    return (in_direction(tile / COLUMN_TILES, row_tiles(), backwards) * SHARERS + rank % SHARERS) * TILE_ROWS;
  }
  __device__ int column(u32 tile) const { return tile % COLUMN_TILES * TILE_COLUMNS; }
  __device__ u32 warp_barrier(int warp) const { return barriers + Stages::BARRIER_BYTES + 8 * warp; }
};

FN void fetch_weights(const Params &p, const Block &block, u32 slot, u32 step, u32 tile) {
  const u32 full = Stages(block.barriers).full(slot);
  barrier_expect(full, ROWS_BYTES + WEIGHTS_BYTES);
#pragma unroll
  for (int plane = 0; plane < Product::PLANES; plane++)
    load_weights<SHARERS>(block.stages + slot * STAGE_BYTES + ROWS_BYTES + plane * PLANE_BYTES,
                          weights_at<Product>(p, step, block.column(tile), plane), full, PLANE_BYTES,
                          block.rank);
}

// Weights do not depend on the kernel before, so they are fetched while it runs. Then every warp fetches a
// share of the first rows, since one thread would take longer over it than the products do.
FN void fill_stages(const Params &p, const Block &block, int warp) {
  const u32 tile = block.first_tile();
  const Pixel pixel = pixel_of<Product>(p, block.row(tile));
  if (warp == WARPS && elect_one()) {
    for (int slot = 0; slot < EARLY; slot++) fetch_weights(p, block, slot, block.first_step + slot, tile);
    if (ONE_TILE)
      for (u32 step = block.first_step + EARLY; step < block.end_step; step++)
        for (int plane = 0; plane < Product::PLANES; plane++)
          prefetch_bytes(weights_at<Product>(p, step, block.column(tile), plane), PLANE_BYTES);
  }
  sync_warp();
  wait_for_inputs();
  if (elect_one())
#pragma unroll
    for (int turn = 0; turn <= (EARLY - 1) / (WARPS + 1); turn++) {
      const int slot = turn * (WARPS + 1) + WARPS - warp;
      if (slot < EARLY)
        load_rows<Product>(p, block.stages + slot * STAGE_BYTES, Stages(block.barriers).full(slot),
                           block.first_step + slot, block.row(tile), pixel, block.column(tile));
    }
  sync_warp();
}

FN void produce(const Params &p, const Block &block) {
  Stages ring(block.barriers);
  for (int slot = 0; slot < EARLY; slot++) ring.advance();
  u32 tile = block.first_tile(), step = block.first_step + EARLY;
  do {
    const Pixel pixel = pixel_of<Product>(p, block.row(tile));
    for (; step < block.end_step; step++, ring.advance()) {
      ring.wait_empty();
      fetch_weights(p, block, ring.slot, step, tile);
      load_rows<Product>(p, block.stages + ring.slot * STAGE_BYTES, ring.full(ring.slot), step,
                         block.row(tile), pixel, block.column(tile));
    }
    step = 0;
  } while (block.next_tile(tile));
}

template <class Action>
FN void multiply(Settled &settled, Sums &sums, Rows &rows, const Params &p, const Block &block, Stages &ring,
                 int warp, u32 tile, Action at_first) {
  constexpr bool REFILLS = !ONE_TILE || (Product::STEPS + SPLIT - 1) / SPLIT > STAGES;
  const float *constants = constants_at<Product>(p, block.column(tile));
  const u32 left = block.stages + warp % TILE_WARPS / 4 * (ROWS_BYTES / GROUPS);
  multiply_ring<Product, STAGE_BYTES, REFILLS>(
      sums, ring, left, block.stages + ROWS_BYTES, block.end_step - block.first_step, [&](int step) {
        if (TURNS && step == Product::STEPS - 1 && block.next_tile(tile)) arrive_threads(2 - warp / 4, 256);
        if (step == 0) at_first();
        rows.gather(left + ring.slot * STAGE_BYTES + warp % 4 * 16 * SPAN, threadIdx.x % 32);
      });
  if (!ONE_TILE) ring.release_last(threadIdx.x % 32);
#pragma unroll
  for (int part = 0; part < PARTS; part++)
    settle_sums<Product>(settled[part], sums[part], constants, threadIdx.x % 32, SPLIT == 1 || !block.rank);
}

// Each block receives its columns from the others, warp from warp, and adds them in a fixed order: the same
// bits on every run.
FN void gather_split_sums(float (&sums)[TILE_COLUMNS / 2], const Block &block, int warp) {
  constexpr int OWNERS = 32 * WARPS;
  const u32 barrier = block.warp_barrier(warp);
#pragma unroll
  for (int j = 0; j < TILE_COLUMNS / 8; j++) {
    const u32 owner = j / OWNED, place = (block.rank - owner - 1) % SPLIT * OWNED + j % OWNED;
    if (owner != block.rank)
      cluster_store(cluster_address(block.results + (place * OWNERS + threadIdx.x) * 16, owner),
                    cluster_address(barrier, owner), sums[4 * j], sums[4 * j + 1], sums[4 * j + 2],
                    sums[4 * j + 3]);
  }
#pragma unroll
  for (int i = 4 * OWNED; i < TILE_COLUMNS / 2; i++)
    sums[i % (4 * OWNED)] = i / (4 * OWNED) == block.rank ? sums[i] : sums[i % (4 * OWNED)];
  barrier_wait(barrier, 0);
  const float4 *received = (const float4 *)(shared_memory() + STAGES * STAGE_BYTES) + threadIdx.x;
#pragma unroll
  for (int place = 0; place < (SPLIT - 1) * OWNED; place++) {
    const float4 part = received[place * OWNERS];
    const int at = 4 * (place % OWNED);
    sums[at] += part.x, sums[at + 1] += part.y, sums[at + 2] += part.z, sums[at + 3] += part.w;
  }
}

FN void start_tile(Sums &sums, Rows &rows, const Params &p, const Block &block, u32 tile, int lane) {
  // The bias ends in a tile's width of zeros, which is where the other ranks start from.
  const int column = (SPLIT > 1 && block.rank) || Rows::ADDS_BIAS ? Product::WEIGHT_ROWS : block.column(tile);
  if (Product::IS_SCALED)
    for (int at = 4 * lane; at < TILE_COLUMNS; at += 128)
      prefetch_near(constants_at<Product>(p, block.column(tile) + at));
  rows.start();
#pragma unroll
  for (int part = 0; part < PARTS; part++)
    start_sums<Product>(sums[part], constants_at<Product>(p, column), lane);
}

// Leaves a tile to the other group. Returns whether there is one after it.
FN bool pass_over(const Block &block, Stages &ring, u32 &tile) {
  ring.parity ^= (ring.slot + Product::STEPS) / STAGES & 1;
  ring.slot = (ring.slot + Product::STEPS) % STAGES;
  return block.next_tile(tile);
}

FN void consume(const Params &p, const Block &block, int warp, int lane) {
  Stages ring(block.barriers);
  Sums sums;
  Rows rows;
  u32 tile = block.first_tile();
  const bool idle = TURNS && warp >= 4 && !pass_over(block, ring, tile);
  start_tile(sums, rows, p, block, idle ? 0 : tile, lane);
  fill_stages(p, block, warp);
  if (idle) return;
#if SLOTS
  typedef Outlet<Product, PARTS, TILE_COLUMNS / SUMS_PER_RESULT, STRIP_SPAN, SLOTS> Strips;
  Strips outlet(block.results + warp * Strips::BYTES, block.warp_barrier(warp));
#endif
  for (;;) {
    // This also keeps a group from mistaking an earlier phase of the ring's barriers for its own.
    if (TURNS && tile != block.first_tile()) sync_threads(1 + warp / 4, 256);
    const int first_row = block.row(tile) + warp % TILE_WARPS / 4 * 64 * PARTS + warp % 4 * 16;
    Settled settled;
#if SLOTS
    multiply(settled, sums, rows, p, block, ring, warp, tile,
             [&] { outlet.fetch_residual(p, first_row, block.column(tile)); });
    rows.apply(p, settled, block.column(tile), lane);
#ifdef GATES
    float results[PARTS][TILE_COLUMNS / 4];
#pragma unroll
    for (int part = 0; part < PARTS; part++) gate_sums<Product>(p, results[part], settled[part]);
    outlet.store(p, results, first_row, block.column(tile) / 2, lane);
#else
    outlet.store(p, settled, first_row, block.column(tile), lane);
#endif
#else
    constexpr int WORDS = 4 * OWNED / PER_WORD<Product::Result>; // of both rows
    const int row = first_row + lane / 4, column = block.column(tile) + block.rank % SPLIT * OWNED * 8;
    u32 residuals[WORDS];
#pragma unroll
    for (int j = 0; j < WORDS; j++)
      residuals[j] = load_residual<Product, TILE_COLUMNS>(p, row + j % 2 * 8,
                                                          column + column_at<Product::Result>(j / 2, lane));
    multiply(settled, sums, rows, p, block, ring, warp, tile, [] {});
    if (SPLIT > 1) gather_split_sums(settled[0], block, warp);
#pragma unroll
    for (int j = 0; j < WORDS; j++)
      store_word<Product, TILE_COLUMNS>(p, settled[0], j / 2, j % 2, residuals[j], row + j % 2 * 8,
                                        column + column_at<Product::Result>(j / 2, lane));
#endif
    if (!block.next_tile(tile) || (TURNS && !pass_over(block, ring, tile))) break;
    start_tile(sums, rows, p, block, tile, lane);
  }
#if SLOTS
  outlet.close();
#endif
}

#if SPLIT * SHARERS > 1
CLUSTER_KERNEL(THREADS, RESIDENT, CLUSTER) {
#else
KERNEL(THREADS, RESIDENT) {
#endif
  const int warp = shuffle(threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const Block block(p);
  start_next_kernel();
  if (warp == WARPS && elect_one()) {
    Stages(block.barriers).init(TILE_WARPS);
    for (int i = 0; i < ((Product::HAS_RESIDUAL && SLOTS) || SPLIT > 1 ? WARPS : 0); i++)
      barrier_init(block.warp_barrier(i), 1);
    barrier_init_fence();
  } else if (threadIdx.x == 0) {
    prefetch_input_maps<Product>(p);
#if SLOTS
    prefetch_output_maps<Product>(p);
#endif
  }
  sync_block();
#ifdef BLOCKS_NEEDED
  if (blockIdx.x >= BLOCKS_NEEDED) return wait_for_inputs();
#endif
  if (SPLIT > 1 && warp < WARPS && lane == 0) barrier_expect(block.warp_barrier(warp), RESULT_BYTES / WARPS);
  if (CLUSTER > 1) cluster_arrive(), cluster_wait();

  constexpr bool LENDS = THREADS > 32 * WARPS + 32;
  if (warp >= WARPS) {
    if (LENDS) release_registers<GROUPS == 3 ? 32 : 40>();
    if (LENDS && warp > WARPS) return;
    fill_stages(p, block, warp);
    if (elect_one()) produce(p, block);
    sync_warp();
  } else {
    if (LENDS) claim_registers<GROUPS == 3 ? 160 : 232>();
    consume(p, block, warp, lane);
  }
  // A sharer's barriers must outlive the arrivals of the others.
  if (SHARERS > 1) cluster_arrive(), cluster_wait();
}
