// A stem's left operand, which stays in registers. It is packed by src/tactics/product/stem.c.
#pragma once

template <int STEPS> struct StemWeights {
  u32 words[STEPS][4];
  float2 bias; // of a thread's two channels

  // For a thread of a warpgroup that computes the 64 columns from `column` on.
  __device__ StemWeights(const Params &p, const float *biases, int column, int thread)
      : bias(make_float2(biases[0], biases[8])) {
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const uint4 v = ((const uint4 *)WEIGHTS)[(column / 64 * STEPS + step) * 128 + thread];
      words[step][0] = v.x, words[step][1] = v.y, words[step][2] = v.z, words[step][3] = v.w;
    }
  }

  __device__ float bias_of_sum(int i) const { return i & 2 ? bias.y : bias.x; }
};

// The column of the right operand that a thread's sum belongs to.
FN int pixel_of_sum(int i) { return i / 4 * 8 + (int)threadIdx.x % 4 * 2 + i % 2; }
