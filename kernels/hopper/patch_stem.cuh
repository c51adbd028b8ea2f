// For kernels/hopper/patch.cu: the patch is not fetched but computed, by a Stem over at most four channels.
//
// One warp for each warpgroup converts the input to cells, as in kernels/product/stem.cu, but with 8 bytes
// for each pixel. The left operand holds the filter for as many pixels ABREAST as make 64 channels, so each
// column of a product is 128 bytes of the patch.
//
// Cells lie in lines that run down the image, LINE_CELLS apart, and a product's columns run on from line to
// line. The few between two lines are wasted. Since the patch has an odd pitch, neighbouring columns are
// stored to different banks. There is a sheet of lines for each plane and each row within the stem's stride.
#pragma once
#include "product/stem_weights.cuh"

typedef Stem::First StemFilter;
constexpr int ABREAST = 64 / Stem::COLUMNS, CELL_LINES = (PATCH_WIDTH + ABREAST - 1) / ABREAST;
constexpr int CELL_PIXELS = ABREAST * StemFilter::STRIDE_X;
constexpr int ROW_STEPS = STEM_STEPS / (StemFilter::TAPS_Y * CELL_PLANES);
constexpr int USED_COLUMNS = (CELL_LINES - 1) * LINE_CELLS + PATCH_ROWS,
              STEM_COLUMNS = (USED_COLUMNS + 15) / 16 * 16;
constexpr int WASTE_AT = (PATCH_ROWS * PITCH * SPAN + 127) / 128 * 128, CELLS_AT = WASTE_AT + 16 * 128;
constexpr int LAST_TURN = (STEM_COLUMNS - 1) % STEM_TURN + 1; // the columns that are left for it
static_assert(CELLS_AT + 16 * StemFilter::STRIDE_Y * CELL_PLANES * SHEET_CELLS <= PATCH_BYTES);

FN int cell_at(int row, int line, int plane) {
  return (row % StemFilter::STRIDE_Y * CELL_PLANES + plane) * SHEET_CELLS + line * LINE_CELLS +
         row / StemFilter::STRIDE_Y;
}

// The pixel of the stem's result that a strip's patch starts with.
FN Pixel corner_of(const Params &p, Pixel strip) {
  return {strip.x * Filter::STRIDE_X - Filter::pad_x(p), strip.y * Filter::STRIDE_Y - Filter::pad_y(p),
          min(strip.image, IMAGES - 1)};
}

// ---- Converting ----

// Lanes take neighbouring pixels, in bands of 8 rows.
constexpr int INPUT_ROWS = (PATCH_ROWS - 1) * StemFilter::STRIDE_Y + StemFilter::TAPS_Y;
constexpr int INPUT_PITCH = (CELL_LINES + 2 * ROW_STEPS - 1) * CELL_PIXELS;
constexpr int BANDS = (INPUT_ROWS + 7) / 8, BAND_TURNS = (INPUT_PITCH + 3) / 4;

template <class Action> FN void each_input_pixel(u32 lane, Action action) {
#pragma unroll
  for (int turn = 0; turn < BAND_TURNS; turn++) {
    const int row = (32 * turn + lane) / INPUT_PITCH, x = (32 * turn + lane) % INPUT_PITCH;
#pragma unroll
    for (int band = 0; band < BANDS; band++)
      if (const int rows = min(INPUT_ROWS - 8 * band, 8); 32 * turn < rows * INPUT_PITCH)
        action(turn * BANDS + band, 8 * band + row, x, 32 * turn + 32 <= rows * INPUT_PITCH || row < rows);
  }
}

// A strip's loads are all in flight while the warpgroup works on the strip before.
FN void convert_inputs(const Params &p, int group, int lane) {
  Patches place = patches_of(group);
  const u32 cells = patch_at(group, 0) + CELLS_AT;
  for (int i = lane; i < StemFilter::STRIDE_Y * CELL_PLANES * SHEET_CELLS; i += 32)
    in_shared<uint4>(cells + 16 * i) = make_uint4(0, 0, 0, 0);
  sync_warp();
  wait_for_inputs();
  for (u32 tile = blockIdx.x; has_tile(p, tile); tile += gridDim.x, place.advance()) {
    const Pixel corner = corner_of(p, strip_of(p, tile, group, 0));
    const int left = corner.x * StemFilter::STRIDE_X - StemFilter::pad_x(p),
              top = corner.y * StemFilter::STRIDE_Y - StemFilter::pad_y(p);
    float values[BAND_TURNS * BANDS][2][2] = {};
    each_input_pixel(lane, [&](int i, int row, int x, bool wanted) {
      const bool is_inside = wanted && (u32)(left + x) < INPUT_WIDTH && (u32)(top + row) < INPUT_HEIGHT;
#pragma unroll
      for (int k = 0; k < INPUT_CHANNELS; k++)
        if (is_inside) values[i][k / 2][k % 2] = input(p, corner.image, k, top + row, left + x);
    });
    place.wait_empty();
    each_input_pixel(lane, [&](int i, int row, int x, bool wanted) {
      const int cell = cell_at(row, x / CELL_PIXELS, x % CELL_PIXELS / 2);
      if (wanted)
        in_shared<uint2>(cells + 16 * cell + x % CELL_PIXELS % 2 * 8) =
            make_uint2(word_of<Stem::Operand>(values[i][0]), word_of<Stem::Operand>(values[i][1]));
    });
    async_fence();
    sync_warp();
    if (lane == 0) barrier_arrive(place.full(0));
  }
}

// ---- Computing ----

// The quotient, in two instructions. Both numbers are small.
FN u32 line_of(u32 column) { return column * ((1 << 20) / LINE_CELLS + 1) >> 20; }
static_assert((STEM_COLUMNS + STEM_TURN) * LINE_CELLS < 1 << 20);

// Of a column's 128 bytes, each warp gives 32: sixteen channels of one pixel.
struct StemWarp {
  int warp, lane;
  StemWeights<STEM_STEPS> weights;

  __device__ StemWarp(const Params &p, int warp_, int lane_)
      : warp(warp_), lane(lane_), weights(p, Stem::constants(p) + channel(), 0, 32 * warp + lane) {}

  __device__ int channel() const { return 16 * warp % Stem::COLUMNS + lane / 4; }
  __device__ Pixel pixel(Pixel corner, u32 column) const {
    return {corner.x + (int)line_of(column) * ABREAST + 16 * warp / Stem::COLUMNS,
            corner.y + (int)(column - line_of(column) * LINE_CELLS), corner.image};
  }
  __device__ u32 address(u32 patch, u32 column, int half) const {
    const u32 line = line_of(column), row = column - line * LINE_CELLS;
    const u32 offset = row < PATCH_ROWS && column < USED_COLUMNS ? row * (PITCH * SPAN) + 128 * line
                                                                 : WASTE_AT + column % 16 * 128;
    return swizzled<PATCH_SPAN>(patch + 32 * warp + 16 * half + offset);
  }

  // STEM_TURN columns.
  __device__ void compute(const Params &p, Pixel corner, u32 patch, int first) const {
    const u64 cells = plain_operand(patch + CELLS_AT + 16 * first) + (LINE_CELLS << 16);
    float sums[STEM_TURN / 2];
    mma_fence();
#pragma unroll
    for (int step = 0; step < STEM_STEPS; step++)
      mma<Stem::Operand>(sums, weights.words[step],
                         cells + cell_at(step / ROW_STEPS / CELL_PLANES, step % ROW_STEPS * 2,
                                         step / ROW_STEPS % CELL_PLANES),
                         step > 0);
    mma_commit();
    mma_wait<0>();
    pin(sums);
#pragma unroll
    for (int j = 0; j < STEM_TURN / 16; j++) {
      if (16 * j >= LAST_TURN && first == STEM_COLUMNS - LAST_TURN) break;
      u32 words[4];
#pragma unroll
      for (int e = 0; e < 4; e++) {
        float values[2];
#pragma unroll
        for (int k = 0; k < 2; k++) {
          const int i = 8 * j + 2 * e + k;
          const Pixel at = pixel(corner, first + pixel_of_sum(i));
          values[k] = Stem::finish(p, sums[i] + weights.bias_of_sum(i), 0, at.image,
                                   min(max(at.y, 0), Stem::height(p) - 1),
                                   min(max(at.x, 0), Stem::width(p) - 1), channel() + e % 2 * 8);
        }
        words[e] = word_of<Stem::Result>(values);
      }
      store_matrices_transposed(address(patch, first + 16 * j + lane / 16 * 8 + lane % 8, lane / 8 % 2),
                                words);
    }
  }

  // The padding is zeros, not what the stem gives there.
  __device__ void clear_padding(const Params &p, Pixel corner, u32 patch) const {
    if (corner.x >= 0 && corner.x + PATCH_WIDTH <= Stem::width(p) && corner.y >= 0 &&
        corner.y + PATCH_ROWS <= Stem::height(p))
      return;
    sync_warp();
#pragma unroll 1
    for (int column = lane; column < USED_COLUMNS; column += 32) {
      const Pixel at = pixel(corner, column);
      if ((u32)at.x >= (u32)Stem::width(p) || (u32)at.y >= (u32)Stem::height(p))
        in_shared<uint4>(address(patch, column, 0)) = in_shared<uint4>(address(patch, column, 1)) =
            make_uint4(0, 0, 0, 0);
    }
  }

  __device__ void compute_patch(const Params &p, u32 tile, int group, const Patches &patches) const {
    const Pixel corner = corner_of(p, strip_of(p, tile, group, 0));
    const u32 patch = patch_at(group, patches.slot);
    patches.wait_full();
#pragma unroll 1
    for (int first = 0; first < STEM_COLUMNS; first += STEM_TURN) compute(p, corner, patch, first);
    clear_padding(p, corner, patch);
    async_fence();
    sync_threads(1 + group, 128);
  }
};
