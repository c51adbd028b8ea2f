/* Cutting one axis of an image into overlapping tiles of sizes that an engine takes. */
#pragma once

typedef struct TileRule {
  int smallest, largest, multiple; /* the sizes that the engine takes */
  int period;  /* tiles start on multiples of this, to meet the model's strides in phase */
  int overlap; /* a multiple of the period */
} TileRule;

typedef struct Tile {
  int start, size;        /* may reach past the image */
  int keep_from, keep_to; /* the part whose results count; may be empty */
} Tile;

/* The widest overlap that still lets tiles advance by a quarter of their size, or by the period. */
int tile_widest_overlap(const TileRule *rule);
int tile_count(const TileRule *rule, int image_size);
Tile tile_at(const TileRule *rule, int image_size, int index);
