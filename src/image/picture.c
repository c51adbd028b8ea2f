#include "image/picture.h"

#include "base/integer.h"

#include <string.h>

int format_channels(kiln_pixel_format format) {
  if (format == KILN_RGB || format == KILN_BGR) return 3;
  return format == KILN_RGBA || format == KILN_BGRA ? 4 : 1;
}

static int pixel_bytes(const kiln_image *image) {
  return format_channels(image->format) * (image->is_float ? (int)sizeof(float) : 1);
}

/* NV12's chroma comes in pairs, also where the width is odd. */
static size_t row_bytes(const kiln_image *image) {
  return (size_t)round_up(image->width, format_is_nv12(image->format) ? 2 : 1) * (size_t)pixel_bytes(image);
}

static int chroma_rows(const kiln_image *image) {
  return format_is_nv12(image->format) ? (image->height + 1) / 2 : 0;
}

static void complete(kiln_image *image) {
  if (!image->pitch) image->pitch = row_bytes(image);
  if (chroma_rows(image) && !image->chroma)
    image->chroma = (char *)image->data + image->pitch * (size_t)image->height;
}

Picture picture_of(const kiln_image *image) {
  if (!image || !image->data) fail(KILN_INVALID_ARGUMENT, "the image has no data");
  if ((unsigned)image->format > KILN_NV12_BT709 || (format_is_nv12(image->format) && image->is_float))
    fail(KILN_INVALID_ARGUMENT, "the image's format is neither grey, colour nor 8-bit NV12");
  if (min_of(image->width, image->height) < 1 || max_of(image->width, image->height) > KILN_MAX_IMAGE_SIDE)
    fail(KILN_INVALID_ARGUMENT, "the image is %d x %d; a side has 1 to %d pixels", image->width,
         image->height, KILN_MAX_IMAGE_SIDE);
  if (image->pitch && (image->pitch < row_bytes(image) || image->pitch > INT32_MAX))
    fail(KILN_INVALID_ARGUMENT, "a pitch of %zu bytes does not suit rows of %zu", image->pitch,
         row_bytes(image));
  if (image->is_float && (image->pitch | (uintptr_t)image->data) % sizeof(float))
    fail(KILN_INVALID_ARGUMENT, "a float image's address and pitch must be multiples of 4");
  Picture picture = {*image, 1};
  complete(&picture.image);
  return picture;
}

Picture picture_blank(int width, int height, kiln_pixel_format format, int orientation) {
  Picture picture = {{.width = width, .height = height, .format = format}, orientation};
  complete(&picture.image);
  return picture;
}

Walk picture_walk(const Picture *picture) {
  const kiln_image *image = &picture->image;
  const int turn = picture->orientation;
  const bool from_right = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  const bool from_bottom = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  const int along = from_right ? -pixel_bytes(image) : pixel_bytes(image);
  const int down = from_bottom ? -(int)image->pitch : (int)image->pitch;
  uint8_t *origin = (uint8_t *)image->data - (from_right ? (int64_t)along * (image->width - 1) : 0) -
                    (from_bottom ? (int64_t)down * (image->height - 1) : 0);
  return turn >= 5 ? (Walk){origin, down, along} : (Walk){origin, along, down};
}

size_t picture_packed_bytes(const Picture *picture) {
  return row_bytes(&picture->image) * (size_t)(picture->image.height + chroma_rows(&picture->image));
}

Picture picture_packed_at(const Picture *picture, void *memory) {
  Picture packed = *picture;
  packed.image.data = memory;
  packed.image.chroma = NULL;
  packed.image.pitch = 0;
  complete(&packed.image);
  return packed;
}

static void copy_rows(char *to, size_t to_pitch, const char *from, size_t from_pitch, size_t bytes,
                      int rows) {
  /* One long copy goes round the cache, and rows do not. */
  const bool whole = rows && to_pitch == bytes && from_pitch == bytes;
  if (whole) memcpy(to, from, bytes * (size_t)rows);
  for (size_t y = 0; !whole && y < (size_t)rows; y++) memcpy(to + y * to_pitch, from + y * from_pitch, bytes);
}

void picture_copy(const Picture *to, const Picture *from) {
  const kiln_image *target = &to->image, *source = &from->image;
  copy_rows(target->data, target->pitch, source->data, source->pitch, row_bytes(source), source->height);
  copy_rows(target->chroma, target->pitch, source->chroma, source->pitch, row_bytes(source),
            chroma_rows(source));
}

void picture_copy_upright(const Picture *to, const Picture *from) {
  const Walk walk = picture_walk(from);
  const int channels = format_channels(from->image.format);
  for (int64_t y = 0; y < to->image.height; y++) {
    uint8_t *sample = (uint8_t *)to->image.data + (size_t)y * to->image.pitch;
    for (int64_t x = 0; x < to->image.width; x++)
      for (int c = 0; c < channels; c++) *sample++ = walk.origin[y * walk.stride_y + x * walk.stride_x + c];
  }
}
