/* The receptive field of an image-to-image graph, for cutting images into tiles. */
#pragma once

#include "ir/graph.h"

/* From the one input, of four dimensions, to the first output: the input pixels on each side that an output
 * may depend on (an upper bound, or -1 if none is known), and the shift that moves the output without
 * changing it. */
void graph_reach(const Graph *graph, int64_t *pixels, int64_t *period);
