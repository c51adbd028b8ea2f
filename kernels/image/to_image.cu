// A tensor into part of an image: a thread for each pixel.
#include "image/device.cuh"

#include "image/convert.cuh"

typedef ToImageParams Params;

KERNEL(PIXEL_BLOCK_WIDTH *PIXEL_BLOCK_HEIGHT, 4) {
  const int x = blockIdx.x * PIXEL_BLOCK_WIDTH + threadIdx.x % PIXEL_BLOCK_WIDTH;
  const int y = blockIdx.y * PIXEL_BLOCK_HEIGHT + threadIdx.x / PIXEL_BLOCK_WIDTH;
  if (x < p.width && y < p.height) to_image_pixel(&p, p.x + x, p.y + y);
}
