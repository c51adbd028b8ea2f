// Images of any sizes and formats into a tensor: a thread for each pixel, a layer of blocks for each image.
#include "image/device.cuh"

#include "image/convert.cuh"

typedef PreprocessParams Params;

KERNEL(PIXEL_BLOCK_WIDTH *PIXEL_BLOCK_HEIGHT, 4) {
  const int x = blockIdx.x * PIXEL_BLOCK_WIDTH + threadIdx.x % PIXEL_BLOCK_WIDTH;
  const int y = blockIdx.y * PIXEL_BLOCK_HEIGHT + threadIdx.x / PIXEL_BLOCK_WIDTH;
  const Source source = p.sources[blockIdx.z];
  if (x < p.tensor.width && y < p.tensor.height) preprocess_pixel(&p, &source, x, y);
}
