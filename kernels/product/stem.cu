// A convolution over a few channels, straight from the model's input, with the max-pooling after it if any.
//
// A block converts a patch of the input to cells of 16 bytes: cell x of a row holds the STRIDE_X pixels from
// x STRIDE_X on, with their channels, in CELL_PLANES planes. The windows of neighbouring results then lie one
// cell apart, which is just how a product reads the columns of its right operand, so no window is ever
// copied. The weights of 64 result channels are the left operand, and stay in registers.
//
// Half or a quarter as many channels are STACKed: the left operand holds the filter for several rows of the
// result, each copy a stride lower.
#include "product/shared.cuh"
#include "product/stem_weights.cuh"

typedef Product::First Filter;
typedef Product::Operand Operand;
template <class T> struct Stored { typedef T Type; };
template <> struct Stored<tf32> { typedef float Type; };
typedef Stored<Operand>::Type Element; // results are pooled in this type too
constexpr int EACH = PER_WORD<Element>, PER_CELL = 4 * EACH;
typedef u32 Row[PIXELS / 2 / EACH]; // a thread's share of a row of results
constexpr int REACH = (Filter::TAPS_X + Filter::STRIDE_X - 1) / Filter::STRIDE_X; // cells under a filter row
constexpr int CELLS = (Filter::TAPS_Y + (STACK - 1) * Filter::STRIDE_Y) * CELL_PLANES * REACH,
              STEPS = (CELLS + 1) / 2;
constexpr int PATCH_ROWS =
    ((TILE_HEIGHT - 1) * POOL_STRIDE_Y + POOL_Y - 1) * Filter::STRIDE_Y + Filter::TAPS_Y;
constexpr int PIXEL_BYTES = EACH == 2 ? 128 : 272, ROW_BYTES = PIXELS * PIXEL_BYTES; // swizzled, or padded
constexpr int COLUMN_TILES = (Product::COLUMNS + 63) / 64;

// Where a window's cell n lies from its first. An odd count is made even by repeating the last.
FN int cell_at(int n) { return min(n, CELLS - 1) / REACH * PITCH + min(n, CELLS - 1) % REACH; }

#if BY_WARPS
#include "ampere/stem.cuh"
#else
#include "hopper/stem.cuh"
#endif

struct Tile {
  int image, x, y;    // of its first stored pixel
  int conv_x, conv_y; // of the first convolution result under that
};

FN u32 operand_word(const float *values) {
  return as_operand<Operand>(word_of<Element>(*(const float(*)[EACH])values));
}

// A thread keeps to one of the PITCH cells of a row, so that it works out little but loads, and has many in
// flight.
FN void load_patch(const Params &p, const Tile &tile, uint4 *patch) {
  constexpr int SIDE_BY_SIDE = 128 / PITCH, TURNS = (PATCH_ROWS + SIDE_BY_SIDE - 1) / SIDE_BY_SIDE;
  constexpr int TOGETHER = 42 / (Filter::STRIDE_X * INPUT_CHANNELS),
                BATCHES = (TURNS + TOGETHER - 1) / TOGETHER;
  constexpr int BATCH = (TURNS + BATCHES - 1) / BATCHES;
  const int cell = threadIdx.x % PITCH, left = (tile.conv_x + cell) * Filter::STRIDE_X - Filter::pad_x(p);
#pragma unroll 1
  for (int first = threadIdx.x / PITCH; first < PATCH_ROWS; first += SIDE_BY_SIDE * BATCH) {
    float values[BATCH][PER_CELL * CELL_PLANES] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int y = tile.conv_y * Filter::STRIDE_Y - Filter::pad_y(p) + first + SIDE_BY_SIDE * i;
#pragma unroll
      for (int k = 0; k < Filter::STRIDE_X * INPUT_CHANNELS; k++) {
        const int x = left + k / INPUT_CHANNELS;
        if ((u32)x < INPUT_WIDTH && (u32)y < INPUT_HEIGHT)
          values[i][k] = input(p, tile.image, k % INPUT_CHANNELS, y, x);
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++)
#pragma unroll
      for (int plane = 0; plane < CELL_PLANES; plane++) {
        const int row = first + SIDE_BY_SIDE * i;
        const float *v = values[i] + PER_CELL * plane;
        if (row < PATCH_ROWS)
          patch[(row * CELL_PLANES + plane) * PITCH + cell] =
              make_uint4(operand_word(v), operand_word(v + EACH), operand_word(v + 2 * EACH),
                         operand_word(v + 3 * EACH));
      }
  }
}

// One row of the convolution. Outside the result it is minus infinity.
FN void convolve_row(const Params &p, Row &words, const StemWeights<STEPS> &weights, const Tile &tile,
                     u32 patch, int row, int channel) {
  const int level = threadIdx.x / (128 / STACK) % STACK,
            y = min(tile.conv_y + row + level, Product::height(p) - 1);
  if ((u32)(tile.conv_y + row) >= (u32)Product::height(p)) {
#pragma unroll
    for (int j = 0; j < PIXELS / 2 / EACH; j++)
      words[j] = is_same<Element, f16> ? 0xFC00FC00 : EACH == 2 ? 0xFF80FF80 : 0xFF800000;
    return;
  }
  float sums[PIXELS / 2];
#pragma unroll
  for (int j = 0; j < PIXELS / 2; j++) sums[j] = weights.bias_of_sum(j);
  multiply_row(sums, weights.words, patch + row * (Filter::STRIDE_Y * CELL_PLANES * PITCH * 16));
#pragma unroll
  for (int j = 0; j < PIXELS / 2 / EACH; j++) {
    float values[EACH];
#pragma unroll
    for (int e = 0; e < EACH; e++) {
      const int i = EACH * j + e, x = min(max(tile.conv_x + pixel_of_sum(i), 0), Product::width(p) - 1);
      values[e] = Product::finish(p, sums[i], 0, tile.image, y, x,
                                  min(channel + i / 2 % 2 * 8, Product::COLUMNS - 1));
    }
    words[j] = word_of<Element>(values);
  }
}

template <class T> FN Words<8> piece_of(T, uint4 halves) {
  const auto bytes = [](u32 a, u32 b) {
    return pack_saturated<T>(word_element<Element>(a, 0), word_element<Element>(a, 1),
                             word_element<Element>(b, 0), word_element<Element>(b, 1));
  };
  return {{bytes(halves.x, halves.y), bytes(halves.z, halves.w)}};
}
FN uint4 piece_of(Element, uint4 piece) { return piece; }

FN u32 in_row(int pixel, int byte) {
  const u32 address = shared_at(pixel * PIXEL_BYTES + byte);
  return EACH == 2 ? swizzled<128>(address) : address;
}

// Turns the row to channels-last in shared memory, pools along it, and stores 16 bytes of that a thread.
FN void store_row(const Params &p, const Row &words, const Tile &tile, int y, int column) {
  constexpr int PIECES = 64 / PER_CELL, ABREAST = 128 / PIECES;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, piece = threadIdx.x % PIECES;
  y += piece / (PIECES / STACK), column += piece % (PIECES / STACK) * PER_CELL;
  sync_block();
  if constexpr (EACH == 2) {
#pragma unroll
    for (int j = 0; j < PIXELS / 16; j++)
      store_matrices_transposed(in_row(16 * j + lane / 16 * 8 + lane % 8, warp * 32 + lane / 8 % 2 * 16),
                                {words[4 * j], words[4 * j + 1], words[4 * j + 2], words[4 * j + 3]});
  } else {
#pragma unroll
    for (int i = 0; i < PIXELS / 2; i++)
      in_shared<u32>(in_row(pixel_of_sum(i), 4 * (16 * warp + i / 2 % 2 * 8 + lane / 4))) = words[i];
  }
  sync_block();
#pragma unroll
  for (int turn = 0; turn < (TILE_WIDTH + ABREAST - 1) / ABREAST; turn++) {
    const int x = ABREAST * turn + threadIdx.x / PIECES;
    if (x >= TILE_WIDTH || tile.x + x >= POOLED_WIDTH || column >= Product::COLUMNS ||
        (STACK > 1 && y >= POOLED_HEIGHT))
      break;
    uint4 most;
#pragma unroll
    for (int tap = 0; tap < POOL_X; tap++) {
      // A tap outside the row repeats the nearest one inside, which changes no maximum.
      const int pixel = min(max(x * POOL_STRIDE_X + tap, -tile.conv_x), Product::width(p) - 1 - tile.conv_x);
      const uint4 v = shared_vector(in_row(pixel, 16 * piece));
      most = tap ? max_vector<Element>(most, v) : v;
    }
    store_pooled(p, piece_of(Product::Result{}, most), tile.image, y, tile.x + x, column);
  }
}

KERNEL(128, RESIDENT) {
  start_next_kernel();
  const int column = blockIdx.x % COLUMN_TILES * 64,
            channel = column + threadIdx.x / 32 * 16 % (64 / STACK) + threadIdx.x % 32 / 4;
  const StemWeights<STEPS> weights(p, Product::constants(p) + channel, column, threadIdx.x);
  // The last columns of a product are not used, and read on past the patch.
  uint4 *cells = (uint4 *)(shared_memory() + ROW_BYTES);
  if (threadIdx.x < REACH) cells[PATCH_ROWS * CELL_PLANES * PITCH + threadIdx.x] = make_uint4(0, 0, 0, 0);
  wait_for_inputs();

  const u32 across = (POOLED_WIDTH + TILE_WIDTH - 1) / TILE_WIDTH,
            down = (POOLED_HEIGHT + TILE_HEIGHT - 1) / TILE_HEIGHT;
  const u32 patch = shared_address(shared_memory()) + ROW_BYTES;
  for (u32 index = blockIdx.x / COLUMN_TILES; index < IMAGES * down * across;
       index += gridDim.x / COLUMN_TILES) {
    const int x = index % across * TILE_WIDTH, y = index / across % down * TILE_HEIGHT;
    const Tile tile = {(int)(index / across / down), x, y, x * POOL_STRIDE_X - POOL_PAD_X,
                       y * POOL_STRIDE_Y - POOL_PAD_Y};
    load_patch(p, tile, cells);
    publish_patch();
    // Windows that overlap share one row, which is kept for the next.
    constexpr int SHARED_ROWS = POOL_Y - POOL_STRIDE_Y;
    const int rows = min(TILE_HEIGHT, POOLED_HEIGHT - y) * POOL_STRIDE_Y + SHARED_ROWS;
    Row most = {};
#pragma unroll 1
    for (int row = 0; row < rows; row += STACK) {
      Row latest;
      convolve_row(p, latest, weights, tile, patch, row, channel);
      const bool opens = row % POOL_STRIDE_Y == 0,
                 closes = row >= SHARED_ROWS && (row + 1 - SHARED_ROWS) % POOL_STRIDE_Y == 0;
#pragma unroll
      for (int j = 0; j < PIXELS / 2 / EACH; j++)
        most[j] = opens && !SHARED_ROWS ? latest[j] : max_word<Element>(most[j], latest[j]);
      if (closes) store_row(p, most, tile, y + (row - SHARED_ROWS) / POOL_STRIDE_Y, column);
#pragma unroll
      for (int j = 0; j < PIXELS / 2 / EACH; j++) most[j] = opens ? latest[j] : most[j];
    }
  }
}
