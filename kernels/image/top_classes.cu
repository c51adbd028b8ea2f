// Softmax and top-k: a warp for each row of scores.
#include "image/device.cuh"

#include "image/rank.cuh"

typedef RankParams Params;

KERNEL(ROW_LANES, 1) { rank_row(&p, blockIdx.x, threadIdx.x); }
