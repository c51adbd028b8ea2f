// A convolution that fetches each pixel once, not once for each tap.
//
// A strip is 8 by HEIGHT pixels of the result. Its patch of the input lies in shared memory, and a tap is the
// same patch with the operand moved by whole pixels. The weights of 64 result channels are the left operand,
// so few channels still make a wide product. A warpgroup takes PARTS strips; a block has STRIP_GROUPS of
// those by COLUMN_GROUPS, and two warps that fetch. Weights that fit are fetched once and KEPT.
//
// Fewer channels than 64 are STACKed: the left operand holds the filter for several rows of the result, each
// copy a tap lower, and the right one skips as many rows of the patch. Or just FETCHED_ROWS are
// kept, and the operand runs on into other weights, for channels that nothing stores.
//
// A fetched patch serves a stride of 1. One that a stem computes (patch_stem.cuh) also serves a stride of 2:
// a row of the right operand is then two pixels long, and a tap reads one of them.
#include "hopper/feed.cuh"
#include "hopper/finish.cuh"

typedef Product::First Filter;
typedef Product::Result Result;
constexpr int SPAN = Product::SPAN, TAPS = Filter::TAPS_X * (Filter::TAPS_Y + STACK - 1),
              BLOCKS = Product::STEPS / TAPS;
constexpr int GROUPS = STRIP_GROUPS * COLUMN_GROUPS, WARPS = 4 * GROUPS, LINES = HEIGHT / STACK,
              PIXELS = 8 * LINES;
constexpr int CHANNELS = 64 / STACK, ROW_WARPS = 4 / STACK; // of a strip; warps that share a row of it
constexpr int TILE_COLUMNS = 64 * COLUMN_GROUPS,
              COLUMN_TILES = (Product::COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr int PATCH_WIDTH = 7 * Filter::STRIDE_X + (Filter::TAPS_X - 1) * Filter::DILATION_X + 1,
              PATCH_ROWS = (HEIGHT - 1) * Filter::STRIDE_Y + (Filter::TAPS_Y - 1) * Filter::DILATION_Y + 1;
constexpr int PATCH_SPAN = Filter::STRIDE_X * SPAN, WEIGHTS_BYTES = FETCHED_ROWS * SPAN;
constexpr int PIXEL_BYTES = CHANNELS * (sizeof(Result) == 1 ? 1 : 2);
constexpr int STRIP_BYTES = sizeof(Result) == 4 ? 0 : 8 * HEIGHT * PIXEL_BYTES;
constexpr bool IS_STAGED =
    Product::STORES_STRIPS || !Product::IS_STORED; // else elements leave from registers
typedef Ring<STAGES> Weights;
typedef Ring<PATCHES> Patches;

constexpr int PATCHES_AT = (STAGES - 1) * WEIGHTS_BYTES + TILE_COLUMNS * SPAN,
              RESULTS_AT = PATCHES_AT + STRIP_GROUPS * PATCHES * PARTS * PATCH_BYTES;
constexpr int BARRIERS_AT = RESULTS_AT + GROUPS * PARTS * STRIP_BYTES;

// An operand that runs on must find weights that have landed, so those come in from the end.
FN u32 weights_place(u32 slot) { return FETCHED_ROWS < TILE_COLUMNS ? STAGES - 1 - slot : slot; }
FN Patches patches_of(int group) {
  return shared_at(BARRIERS_AT + Weights::BARRIER_BYTES + group * Patches::BARRIER_BYTES);
}
FN u32 residual_barrier(int group) { return patches_of(STRIP_GROUPS).barriers + 8 * group; }
FN u32 patch_at(int group, u32 slot) {
  return shared_at(PATCHES_AT + (group * PATCHES + slot) * PARTS * PATCH_BYTES);
}

FN u32 strips_across(const Params &p) { return (Product::width(p) + 7) / 8; }
FN u32 strips_down(const Params &p) { return (Product::height(p) + HEIGHT - 1) / HEIGHT; }
FN u32 strip_tiles(const Params &p) {
  return (IMAGES * strips_down(p) * strips_across(p) + STRIP_GROUPS * PARTS - 1) / (STRIP_GROUPS * PARTS);
}
FN bool has_tile(const Params &p, u32 tile) { return tile / COLUMN_TILES < strip_tiles(p); }

// A strip past the last lies in an image past the last: it reads zeros and stores nothing.
FN Pixel strip_of(const Params &p, u32 tile, int group, int part) {
  const u32 strip =
      (in_direction(tile / COLUMN_TILES, strip_tiles(p), p.backwards) * STRIP_GROUPS + group) * PARTS + part;
  const u32 row = strip / strips_across(p);
  return {(int)(strip % strips_across(p) * 8), (int)(row % strips_down(p) * HEIGHT),
          (int)(row / strips_down(p))};
}

FN void fetch_weights(const Params &p) {
  Weights ring(shared_at(BARRIERS_AT));
  for (u32 tile = blockIdx.x; has_tile(p, tile) && (!KEPT || tile == blockIdx.x); tile += gridDim.x)
    for (u32 step = 0; step < Product::STEPS; step++, ring.advance()) {
      if (!KEPT && step == STAGES - 1 && tile == blockIdx.x) prefetch_weights<Product>(p);
      // No slot comes free any sooner, and the wait for one is bounded.
      if (!KEPT && step == STAGES && tile == blockIdx.x) wait_for_inputs();
      ring.wait_empty();
      barrier_expect(ring.full(ring.slot), WEIGHTS_BYTES);
      load_bytes(
          shared_at(weights_place(ring.slot) * WEIGHTS_BYTES),
          weights_at<Product>(p, step % TAPS * BLOCKS + step / TAPS, tile % COLUMN_TILES * TILE_COLUMNS),
          ring.full(ring.slot), WEIGHTS_BYTES);
    }
}

#ifdef STEM_STEPS
#include "hopper/patch_stem.cuh"
#else
FN void fetch_patches(const Params &p) {
  Patches place = patches_of(0);
  wait_for_inputs();
  for (u32 tile = blockIdx.x; has_tile(p, tile); tile += gridDim.x)
    for (int block = 0; block < BLOCKS; block++, place.advance())
#pragma unroll
      for (int group = 0; group < STRIP_GROUPS; group++) {
        place.barriers = patches_of(group).barriers;
        place.wait_empty();
        barrier_expect(place.full(place.slot), PARTS * PATCH_ROWS * PITCH * SPAN);
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
          const Pixel at = strip_of(p, tile, group, part);
          load_tile(patch_at(group, place.slot) + part * PATCH_BYTES, Filter::map(p), place.full(place.slot),
                    Filter::first_channel(tile % COLUMN_TILES * 64) + block * Product::DEPTH,
                    at.x - Filter::pad_x(p), at.y - Filter::pad_y(p), at.image);
        }
      }
}
#endif

template <class Action>
FN void multiply(Product::Sum (&sums)[PARTS][PIXELS / 2], Weights &weights, Patches &patches, int group,
                 int lane, Action meanwhile) {
  const u64 left = operand<SPAN>(shared_at(group % COLUMN_GROUPS * 64 * SPAN));
  pin(sums);
#pragma unroll 1
  for (int block = 0; block < BLOCKS; block++) {
    const u64 right = operand<PATCH_SPAN>(patch_at(group / COLUMN_GROUPS, patches.slot),
                                          STACK * Filter::STRIDE_Y * PITCH * SPAN);
    patches.wait_full();
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
      const int moved =
          tap / Filter::TAPS_X * Filter::DILATION_Y * PITCH + tap % Filter::TAPS_X * Filter::DILATION_X;
      const u32 slot = KEPT ? block * TAPS + tap : weights.slot;
      barrier_wait(weights.full(slot), weights.parity);
      mma_fence();
#pragma unroll
      for (int k = 0; k < SPAN / 32; k++)
#pragma unroll
        for (int part = 0; part < PARTS; part++)
          mma<Product::Operand>(sums[part], left + weights_place(slot) * (WEIGHTS_BYTES / 16) + 2 * k,
                                right + part * (PATCH_BYTES / 16) + moved * (SPAN / 16) + 2 * k);
      mma_commit();
      if (tap == 1 && block == 0) meanwhile();
      if (!KEPT || tap == 0) mma_wait<1>();
      if (!KEPT && (tap || block)) weights.release_last(lane);
      if (PATCHES > 1 && tap == 0 && block) patches.release_last(lane);
      if (!KEPT) weights.advance();
    }
    patches.advance();
  }
  mma_wait<0>();
  pin(sums);
  patches.release_last(lane);
  if (!KEPT) weights.release_last(lane);
}

// The constants of a thread's two channels.
struct Terms {
  float scale[2], bias[2];

  __device__ Terms(const Params &p, int first) {
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const float *at = constants_at<Product>(p, first / 2 * 2 + 8 * which) + first % 2;
      scale[which] = at[0], bias[which] = at[2 * Product::IS_SCALED];
    }
  }
};

// A thread's sums are two channels of every fourth pair of pixels; matrices turn them to channels-last. Two
// channels of bytes are neighbours, and move as a half does.
template <class P, bool INSIDE>
FN void finish(const Params &p, const Product::Sum (&sums)[PIXELS / 2], const Terms &terms, Pixel at,
               u32 strip, int first_channel, int warp, int lane) {
  constexpr bool BYTES = sizeof(Result) == 1;
  constexpr int ROWS = BYTES ? 4 : 2, ACROSS = 4 / ROWS; // of pixels in four matrices; matrices in a row
  const int level = STACK > 1 ? warp / ROW_WARPS : 0;
#pragma unroll
  for (int j = 0; j < LINES / ROWS; j++) {
    const u32 address =
        swizzled<PIXEL_BYTES>(strip + ((lane / 8 / ACROSS * STACK + level) * 8 + lane % 8) * PIXEL_BYTES +
                              (warp % ROW_WARPS * ACROSS + lane / 8 % ACROSS) * 16) +
        j * 2048;
    u32 words[4] = {0, 0, 0, 0};
    if (P::HAS_RESIDUAL) load_matrices_transposed(words, address);
#pragma unroll
    for (int e = 0; e < 4; e++) {
      float values[ROWS];
#pragma unroll
      for (int i = 0; i < ROWS; i++) {
        const int row = ROWS * j + e / ACROSS, which = BYTES ? i % 2 : e % 2, pixel = BYTES ? i / 2 : i;
        const int y = at.y + row * STACK + level, x = at.x + lane % 4 * 2 + pixel;
        const int column = first_channel + (BYTES ? lane / 4 * 2 + which : lane / 4 + 8 * which);
        const float sum = sums[4 * row + 2 * which + pixel];
        values[i] = P::finish(p, P::IS_SCALED ? fmaf(sum, terms.scale[which], terms.bias[which]) : sum,
                              word_element<typename P::Residual>(words[e], i), min(at.image, IMAGES - 1),
                              min(y, P::height(p) - 1), min(x, P::width(p) - 1), min(column, P::COLUMNS - 1));
        if constexpr (!IS_STAGED)
          if (INSIDE || (at.image < IMAGES && y < P::height(p) && x < P::width(p) && column < P::COLUMNS))
            P::store(p, values[i], at.image, y, x, column);
      }
      if constexpr (IS_STAGED) words[e] = word_of<typename P::Result>(values);
    }
    if (IS_STAGED) store_matrices_transposed(address, words);
  }
}

#ifdef HAS_TAIL
#include "hopper/patch_tail.cuh"
#endif

#ifdef POOL_X
// Windows of 2 by 2, which lie whole inside the result.
FN void pool(const Params &p, Pixel at, u32 strip, int column) {
  constexpr int VECTORS = PIXEL_BYTES / 16, TOGETHER = 32 / VECTORS; // in a pixel; pooled rows in a turn
#pragma unroll
  for (int turn = 0; turn < (HEIGHT / 2 + TOGETHER - 1) / TOGETHER; turn++) {
    const int x = threadIdx.x / VECTORS % 4, y = TOGETHER * turn + threadIdx.x / (4 * VECTORS) % TOGETHER;
    const int vector = threadIdx.x % VECTORS, channel = column + vector * (CHANNELS / VECTORS);
    if (2 * y >= HEIGHT || at.image >= IMAGES || at.y / 2 + y >= POOLED_HEIGHT ||
        at.x / 2 + x >= POOLED_WIDTH || channel >= Product::COLUMNS)
      break;
    const auto tap = [&](int down, int right) {
      right ^= threadIdx.x / 4 % 2; // so that neighbours read other banks
      return shared_vector(swizzled<PIXEL_BYTES>(strip + (2 * x + right) * PIXEL_BYTES + 16 * vector) +
                           (2 * y + down) * 8 * PIXEL_BYTES);
    };
    store_pooled(p,
                 max_vector<Result>(max_vector<Result>(tap(0, 0), tap(0, 1)),
                                    max_vector<Result>(tap(1, 0), tap(1, 1))),
                 at.image, at.y / 2 + y, at.x / 2 + x, channel);
  }
}
#elif defined HAS_COPIES
FN void copy_strip(const Params &p, Pixel at, u32 strip, int column) {
  constexpr int VECTORS = PIXEL_BYTES / 16;
#pragma unroll 2
  for (int item = threadIdx.x % 128; item < 8 * HEIGHT * VECTORS; item += 128) {
    const int x = at.x + item / VECTORS % 8, y = at.y + item / (8 * VECTORS);
    const int channel = column + item % VECTORS * (CHANNELS / VECTORS);
    if (at.image < IMAGES && y < Product::height(p) && x < Product::width(p) && channel < Product::COLUMNS)
      store_copies(p, shared_vector(swizzled<PIXEL_BYTES>(strip + 16 * item)), at.image, y, x, channel);
  }
}
#endif

template <class P> FN void send(const Params &p, u32 tile, int group, u32 strips, int column, int warp) {
  async_fence();
  sync_threads(1 + group, 128);
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    const Pixel at = strip_of(p, tile, group / COLUMN_GROUPS, part);
    if constexpr (P::STORES_STRIPS)
      if (warp == 0 && elect_one())
        store_tile(P::result_map(p), strips + part * STRIP_BYTES, column, at.x, at.y, at.image),
            store_commit();
    sync_warp();
#ifdef POOL_X
    pool(p, at, strips + part * STRIP_BYTES, column);
#elif defined HAS_COPIES
    copy_strip(p, at, strips + part * STRIP_BYTES, column);
#endif
#ifdef HAS_TAIL
    run_tail(p, at, strips + part * STRIP_BYTES, warp, threadIdx.x % 32);
#endif
  }
#if defined(POOL_X) || defined(HAS_TAIL) || defined(HAS_COPIES)
  if (P::HAS_RESIDUAL) async_fence(); // the strips are refilled once the first warp goes on
  sync_threads(1 + group, 128);
#endif
}

template <class P> FN void fetch_residual(const Params &p, u32 tile, int group, u32 strips, int column) {
  store_wait_read<0>();
  if constexpr (P::HAS_RESIDUAL) {
    barrier_expect(residual_barrier(group), PARTS * STRIP_BYTES);
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      const Pixel at = strip_of(p, tile, group / COLUMN_GROUPS, part);
      load_tile(strips + part * STRIP_BYTES, P::residual_map(p), residual_barrier(group), column, at.x, at.y,
                at.image);
    }
  } else {
    barrier_arrive(residual_barrier(group));
  }
}

FN void consume(const Params &p, int group, int warp, int lane) {
  Weights weights(shared_at(BARRIERS_AT));
  Patches patches = patches_of(group / COLUMN_GROUPS);
#ifdef STEM_STEPS
  const StemWarp stem(p, warp, lane);
#endif
  for (u32 tile = blockIdx.x, parity = 0; has_tile(p, tile); tile += gridDim.x, parity ^= 1) {
    const int column = tile % COLUMN_TILES * TILE_COLUMNS + group % COLUMN_GROUPS * 64;
    const int channel = column + warp % ROW_WARPS * 16;
    const Terms terms(p, channel + lane / 4);
#ifdef STEM_STEPS
    wait_for_inputs();
    // Or the addresses of all operands and strips would be worked out before this loop, and spill.
    group = shuffle(group, 0);
    stem.compute_patch(p, tile, group, patches);
#endif
    const u32 strips = shared_at(RESULTS_AT + group * PARTS * STRIP_BYTES);
    Product::Sum sums[PARTS][PIXELS / 2];
#pragma unroll
    for (int j = 0; j < PARTS * PIXELS / 2; j++)
      sums[j / (PIXELS / 2)][j % (PIXELS / 2)] = Product::IS_SCALED ? 0 : terms.bias[j / 2 % 2];
    wait_for_inputs();
    multiply(sums, weights, patches, group, lane, [&] {
      if (warp == 0 && elect_one()) fetch_residual<Product>(p, tile, group, strips, column);
      sync_warp();
    });
    barrier_wait(residual_barrier(group), parity);
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      const Pixel at = strip_of(p, tile, group / COLUMN_GROUPS, part);
      const u32 strip = strips + part * STRIP_BYTES;
      // Away from the edges, elements that leave from registers need no test each.
      if (!IS_STAGED && at.image < IMAGES && at.y + HEIGHT <= Product::height(p) &&
          at.x + 8 <= Product::width(p) && channel + 16 <= Product::COLUMNS)
        finish<Product, !IS_STAGED>(p, sums[part], terms, at, strip, channel, warp, lane);
      else if (IS_STAGED || channel < Product::COLUMNS)
        finish<Product, false>(p, sums[part], terms, at, strip, channel, warp, lane);
    }
    send<Product>(p, tile, group, strips, column, warp);
  }
  if (warp == 0 && elect_one()) store_wait_read<0>();
}

KERNEL(THREADS, RESIDENT) {
  const int warp = shuffle(threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  start_next_kernel();
  if (warp == WARPS && elect_one()) Weights(shared_at(BARRIERS_AT)).init(WARPS);
  if (warp < STRIP_GROUPS && elect_one()) patches_of(warp).init(4 * COLUMN_GROUPS);
  if (warp < GROUPS && elect_one()) barrier_init(residual_barrier(warp), 1);
  if (warp == 3 && lane == 0) prefetch_output_maps<Product>(p);
#ifndef STEM_STEPS
  if (warp == 3 && lane == 0) prefetch_map(Filter::map(p));
#endif
  barrier_init_fence();
  sync_block();
  if (warp < WARPS) return consume(p, warp / 4, warp % 4, lane);
#ifdef STEM_STEPS
  if (warp == WARPS && elect_one()) fetch_weights(p);
  convert_inputs(p, warp - WARPS, lane);
#else
  if (elect_one()) warp == WARPS ? fetch_weights(p) : fetch_patches(p);
#endif
}
