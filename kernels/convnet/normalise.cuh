// Sums over the channels of each pixel and the maps around them, such as a layer normalisation, on the
// results that a block has left in shared memory. A team of NORM_TEAM lanes takes a pixel, in pieces of
// NORM_WIDTH.
#pragma once

constexpr int PIXELS = STRIPS * ROWS * COLUMNS, PIECES = (CHANNELS / NORM_WIDTH + NORM_TEAM - 1) / NORM_TEAM;

struct Normaliser {
  alignas(16) RESULT_TYPE results[PIXELS][CHANNELS];
  alignas(16) Norm::Constants constants[CHANNELS];
};

FN void normaliser_fetch(const Params &p, Normaliser &shared) {
#pragma unroll
  for (int first = 0; first < CHANNELS; first += THREADS) {
    const int channel = first + threadIdx.x;
    if (channel < CHANNELS) shared.constants[channel] = Norm::constants(p, channel);
  }
}

template <class... Floats>
FN void normaliser_keep(RESULT_TYPE *to, const float (&results)[WIDTH], Floats... later) {
  if constexpr (sizeof...(later) == WIDTH)
    store_vector(to, true, later...);
  else
    normaliser_keep(to, results, results[WIDTH - 1 - sizeof...(later)], later...);
}

FN int piece_index(int piece) { return piece * NORM_TEAM + threadIdx.x % NORM_TEAM; }
FN bool piece_exists(int piece) {
  return (piece + 1) * NORM_TEAM <= CHANNELS / NORM_WIDTH || piece_index(piece) < CHANNELS / NORM_WIDTH;
}

FN void normalise(const Params &p, const Normaliser &shared, int image, u32 first_strip) {
  sync_block();
  Norm::Constants constants[PIECES][NORM_WIDTH];
#pragma unroll
  for (int i = 0; i < PIECES * NORM_WIDTH; i++) {
    const int piece = i / NORM_WIDTH, e = i % NORM_WIDTH;
    constants[piece][e] = shared.constants[(piece_exists(piece) ? piece_index(piece) : 0) * NORM_WIDTH + e];
  }
#pragma unroll 1
  for (u32 first = threadIdx.x / 32 * (32 / NORM_TEAM); first < PIXELS; first += THREADS / NORM_TEAM) {
    const u32 pixel = first + threadIdx.x % 32 / NORM_TEAM;
    const Strip strip = strip_at(p, first_strip + pixel / (ROWS * COLUMNS));
    const int y = strip.y + pixel / COLUMNS % ROWS * DILATION_Y, x = strip.x + pixel % COLUMNS * DILATION_X;
    const bool exists = pixel < PIXELS && strip.exists && y < RESULT_HEIGHT && x < RESULT_WIDTH;
    // All lanes take part in the sums, even those of a team without a pixel.
    float values[PIECES][NORM_WIDTH], totals[NORM_SUMS] = {};
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      const auto vector =
          load_vector<NORM_WIDTH>(shared.results[0] + pixel * CHANNELS + piece_index(piece) * NORM_WIDTH,
                                  exists && piece_exists(piece));
#pragma unroll
      for (int e = 0; e < NORM_WIDTH; e++) values[piece][e] = vector[e];
    }
#pragma unroll
    for (int sum = 0; sum < NORM_SUMS; sum++) {
      float parts[2] = {};
#pragma unroll
      for (int piece = 0; piece < PIECES; piece++) {
        if (!piece_exists(piece)) continue;
        float terms[NORM_WIDTH];
        Norm::terms(p, sum, terms, constants[piece], values[piece], totals, image, piece_index(piece),
                    exists ? y : 0, exists ? x : 0);
#pragma unroll
        for (int e = 0; e < NORM_WIDTH; e++) parts[e % 2] += terms[e];
      }
      totals[sum] = sum_of_lanes(parts[0] + parts[1], NORM_TEAM);
    }
#pragma unroll
    for (int piece = 0; piece < PIECES; piece++) {
      float results[NORM_WIDTH];
      if (exists && piece_exists(piece))
        Norm::finish(p, results, constants[piece], values[piece], totals, image, piece_index(piece), y, x);
    }
  }
}
