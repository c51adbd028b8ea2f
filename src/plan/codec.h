/* The engine file's container (docs/engine-format.md), and one vocabulary that both writes and reads it.
 *
 * A format is described once, by a function that passes the address of each field in turn. Writing leaves the
 * fields alone; reading fills them, and fails on anything out of bounds. */
#pragma once

#include "base/table.h"

enum { ENGINE_FORMAT_VERSION = 1 };

typedef struct Section {
  char tag[4];
  Text written;
  Bytes content; /* when reading */
} Section;

typedef struct Codec {
  Arena *arena; /* owns what is read */
  bool reading;
  ARRAY(Section *) sections;
  Section *section;    /* the open one */
  size_t position;     /* in it, when reading */
  ARRAY(Bytes) blocks; /* when writing: large data, not copied until codec_finish */
  Bytes data;          /* all blocks: their size so far, or their place in the file */
} Codec;

bool codec_recognises(Bytes file);

Codec *codec_writer(Arena *arena);
Bytes codec_finish(const Codec *codec, Arena *arena);
/* Stands for all that has been written. */
Hash codec_hash(const Codec *codec);

/* Checks the header and the checksum. What is read points into `file`. */
Codec *codec_reader(Arena *arena, Bytes file);
bool codec_has_section(const Codec *codec, const char *tag);
_Noreturn void codec_damaged(const char *reason);

/* Sections may be read in any order. */
void codec_section(Codec *codec, const char *tag);

void codec_integer(Codec *codec, int64_t *value);
/* Returns `value`, or the one read. */
int64_t codec_bounded(Codec *codec, int64_t value, int64_t min, int64_t max);
void codec_string(Codec *codec, const char **string);
void codec_type(Codec *codec, kiln_type *type);
/* Comes back aligned to 64 bytes within the file. */
void codec_block(Codec *codec, Bytes *block);
/* The length of a list. Returns `items`, or room for the items to read. */
void *codec_list(Codec *codec, const void *items, int *count, size_t item_size);

/* For a field of any integer, bool or enum type. */
#define CODEC_FIELD(codec, field, min, max)                                                                  \
  do {                                                                                                       \
    int64_t coded = codec_bounded(codec, (int64_t)(field), min, max);                                        \
    if ((codec)->reading) (field) = (__typeof__(field))coded;                                                \
  } while (0)

/* The length of an ARRAY; its items are then passed with EACH. */
#define CODEC_ARRAY(codec, array)                                                                            \
  do {                                                                                                       \
    void *listed = codec_list(codec, (array).items, &(array).count, sizeof *(array).items);                  \
    if ((codec)->reading) (array).items = listed, (array).capacity = (array).count;                          \
  } while (0)
