/* The posted sizes of a list of steps, in device memory. One small copy changes them for all kernels, where a
 * parameter would have to be changed in each node of the graph. */
#pragma once

#include "cuda/driver.h"
#include "plan/plan.h"

typedef struct Board Board;

Board *board_create(Arena *arena, const Gpu *gpu, const Steps *steps);
CUdeviceptr board_address(const Board *board, Dim size);

/* Queues a copy, unless the device is known to hold these values. */
void board_post(Board *board, DimValues *sizes, bool capturing, CUstream stream);
