/* PNG through libpng. Gamma and colour profiles are ignored, as they are where models are trained. */
#include "image/codec.h"

#include <png.h>
#include <string.h>
#include <zlib.h>

typedef struct Codec {
  png_structp png;
  png_infop info;
  Bytes unread;
} Codec;

static _Noreturn void on_read_error(png_structp png, const char *message) {
  (void)png;
  fail(KILN_INVALID_DATA, "cannot decode this PNG file: %s", message);
}

static _Noreturn void on_write_error(png_structp png, const char *message) {
  (void)png;
  fail(KILN_OUT_OF_MEMORY, "libpng: %s", message);
}

static void on_warning(png_structp png, const char *message) { (void)png, (void)message; }

static void on_read(png_structp png, png_bytep to, size_t bytes) {
  Bytes *unread = png_get_io_ptr(png);
  if (bytes > unread->size) png_error(png, "it ends early");
  memcpy(to, unread->data, bytes);
  *unread = (Bytes){(const char *)unread->data + bytes, unread->size - bytes};
}

static void destroy_reader(void *codec) {
  png_destroy_read_struct(&((Codec *)codec)->png, &((Codec *)codec)->info, NULL);
}

static void destroy_writer(void *codec) {
  png_destroy_write_struct(&((Codec *)codec)->png, &((Codec *)codec)->info);
}

static Codec *open_codec(Arena *scratch, bool reading) {
  Codec *codec = NEW(scratch, Codec, 1);
  arena_defer(scratch, reading ? destroy_reader : destroy_writer, codec);
  codec->png = reading ? png_create_read_struct(PNG_LIBPNG_VER_STRING, NULL, on_read_error, on_warning)
                       : png_create_write_struct(PNG_LIBPNG_VER_STRING, NULL, on_write_error, on_warning);
  codec->info = png_create_info_struct(codec->png);
  if (!codec->info) fail(KILN_OUT_OF_MEMORY, "out of host memory in libpng");
  return codec;
}

/* eXIf may follow the pixels, where libpng would see it only after decoding them. */
static int orientation(Bytes content) {
  enum { SIGNATURE_BYTES = 8, FRAME_BYTES = 12 };
  const uint8_t *file = content.data;
  for (size_t at = SIGNATURE_BYTES; at + FRAME_BYTES <= content.size;) {
    const size_t length = png_get_uint_32(file + at);
    if (length > content.size - at - FRAME_BYTES) break;
    if (memcmp(file + at + 4, "eXIf", 4) == 0) return exif_orientation(file + at + 8, length);
    at += FRAME_BYTES + length;
  }
  return 1;
}

static void decode(const Codec *codec, const kiln_image *image, uint8_t *pixels) {
  png_set_expand(codec->png);
  png_set_scale_16(codec->png);
  if (image->format == KILN_RGBA) png_set_gray_to_rgb(codec->png);
  const int passes = png_set_interlace_handling(codec->png);
  png_read_update_info(codec->png, codec->info);
  ASSERT(png_get_rowbytes(codec->png, codec->info) == image->pitch);
  for (int pass = 0; pass < passes; pass++)
    for (size_t y = 0; y < (size_t)image->height; y++)
      png_read_row(codec->png, pixels + y * image->pitch, NULL);
}

ImageHeader read_png(Arena *scratch, Bytes content, uint8_t *pixels) {
  Codec *codec = open_codec(scratch, true);
  codec->unread = content;
  png_set_read_fn(codec->png, &codec->unread, on_read);
  png_set_user_limits(codec->png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* ours follow, with a better message */
  png_set_keep_unknown_chunks(codec->png, PNG_HANDLE_CHUNK_NEVER, NULL,
                              -1); /* text can inflate without end */
  png_read_info(codec->png, codec->info);
  const uint32_t width = png_get_image_width(codec->png, codec->info);
  const uint32_t height = png_get_image_height(codec->png, codec->info);
  image_check_size(width, height);

  const int colours = png_get_color_type(codec->png, codec->info);
  kiln_pixel_format format = colours & PNG_COLOR_MASK_COLOR ? KILN_RGB : KILN_GRAY;
  if (colours & PNG_COLOR_MASK_ALPHA || png_get_valid(codec->png, codec->info, PNG_INFO_tRNS))
    format = KILN_RGBA;
  const ImageHeader header = {.picture =
                                  picture_blank((int)width, (int)height, format, orientation(content))};
  if (pixels) decode(codec, &header.picture.image, pixels);
  return header;
}

void write_png(Arena *scratch, const kiln_image *image, FILE *output) {
  static const int colours[] = {
      [1] = PNG_COLOR_TYPE_GRAY, [3] = PNG_COLOR_TYPE_RGB, [4] = PNG_COLOR_TYPE_RGBA};
  const Codec *codec = open_codec(scratch, false);
  png_init_io(codec->png, output);
  png_set_IHDR(codec->png, codec->info, (uint32_t)image->width, (uint32_t)image->height, 8,
               colours[format_channels(image->format)], PNG_INTERLACE_NONE, PNG_COMPRESSION_TYPE_DEFAULT,
               PNG_FILTER_TYPE_DEFAULT);
  /* Encoding is the slowest stage of upscaling, and on photos a longer search for matches gains little. */
  png_set_filter(codec->png, PNG_FILTER_TYPE_BASE, PNG_FILTER_PAETH);
  png_set_compression_strategy(codec->png, Z_RLE);
  png_write_info(codec->png, codec->info);
  if (format_is_bgr(image->format)) png_set_bgr(codec->png);
  for (size_t y = 0; y < (size_t)image->height; y++)
    png_write_row(codec->png, (const uint8_t *)image->data + y * image->pitch);
  png_write_end(codec->png, NULL);
}
