/* A convolution or matrix product with its epilogue, seen as what tensor cores compute: rows (pixels) by
 * columns (result channels), summed over a depth. Shared by the tensor-core families. */
#pragma once

#include "tactics/copies.h"

/* The widest tile. Packed weights and biases are padded by this much, so that no tile reads past them. */
enum { MOST_TILE_COLUMNS = 256, X = 0, Y = 1 };

/* Groups are multiplied this many columns at a time, with zeros between one group and another. */
enum { GROUPED_COLUMNS = 64 };

/* A gated product's columns come from its two weights in turn, so many at a time. */
enum { GATE_RUN = 8 };

typedef struct Norm Norm;

typedef struct ProductInput {
  const Node *node;
  const Value *x, *weights;
  const Value *second_weights; /* of a gated product; else NULL */
  int64_t channels;            /* that a column reads */
  /* If not 0: so many channels and columns are a group, and `channels` spans the groups of any one tile. */
  int64_t group, group_columns;
  int tile_columns;                    /* of such a tile */
  int taps[2], stride[2], dilation[2]; /* along X and Y */
  Dim pad[2];
  bool is_matrix; /* each row of the result reads one row of x */
  Dim pitch;
  int steps;        /* of the depth */
  const Norm *norm; /* what happens to x first, or NULL */
} ProductInput;

/* A constant for each column, which is added to the sums or multiplies them. */
typedef struct Term {
  const Value *constant;
  bool multiplies;
  bool is_second; /* it goes with second_weights */
} Term;

/* The two sums, after their terms, that give each element of a gated product's result. */
typedef struct Gating {
  const Value *first, *second;
} Gating;

typedef struct Product {
  int unit_count;
  ProductInput inputs[2]; /* the second is a projection shortcut: more depth for the same sums */
  int input_count;
  kiln_type operand; /* of x; FP32 is multiplied as TF32 */
  int planes;        /* of weights: 2 where FP32 is split into a high and a low part, else 1 */
  int steps, span;   /* bytes of a row in a step: 32, 64 or 128 */
  int stack; /* if above 1: 64 packed columns give so many rows of the image, and steps cover them all */
  int depth; /* channels in a step */

  Dim rows, size[2]; /* the result's width and height */
  int64_t columns;   /* twice the result's, if the product is gated */
  int column_axis;

  ARRAY(Term) terms; /* in order; only bytes have any that multiply */
  const Value *sum;  /* the products after the terms */
  Gating gating;
  const Value *residual; /* a matrix that the epilogue reads, with elements of the result's size; or NULL */
  const Value *residual_read; /* the same, or its cast to FP32 */
  const Value *result;
  const Value *stored;   /* the result, or the same with its columns split over several axes */
  bool result_is_matrix; /* it is stored as a matrix */
  bool stores_vectors;   /* every 16 bytes of columns are stored together, aligned */
  Copies copies;         /* of the result, stored with it */
  Dim residual_pitch, result_pitch;
} Product;

/* Whether the `unit_count` (1 or 2) units from the site's unit `first` are one product with constant weights.
 * It says nothing about the card, or how x can be fetched. */
bool product_match(const Site *site, int first, int unit_count, Product *product);

/* Takes the widest step, up to `most_span` bytes, that pads the channels by no more than an eighth. */
void product_cut_depth(Product *product, int most_span);

/* Where tiles of GROUPED_COLUMNS cut through groups, changes to a width that holds whole ones, if there is
 * any. */
bool product_fit_tiles_to_groups(Product *product);

/* Whether sums are scaled before the bias is added, as those of bytes are. */
static inline bool product_is_scaled(const Product *product) { return kiln_type_size(product->operand) == 1; }

static inline bool product_saturates(const Product *product) {
  return node_is_map(product->result->producer, SCALAR_SATURATE);
}

static inline int product_result_size(const Product *product) {
  return (int)kiln_type_size(product->result->type);
}

static inline bool product_is_gated(const Product *product) { return product->inputs->second_weights; }
static inline int64_t product_result_columns(const Product *product) {
  return product->columns >> product_is_gated(product);
}

/* Whether a column belongs to second_weights, and which it is of its own weights. */
static inline bool product_column_is_second(const ProductInput *input, int64_t column) {
  return input->second_weights && column / GATE_RUN % 2;
}
static inline int64_t product_own_column(const ProductInput *input, int64_t column) {
  return input->second_weights ? column / GATE_RUN / 2 * GATE_RUN + column % GATE_RUN : column;
}

/* Whether a row of the result is a whole number of 16-byte vectors. */
bool product_fills_vectors(const Product *product);

/* After how many steps tensor cores' sums must be added to true floats. */
int product_period(const Product *product);

/* FP16 products that take as long as one step, for each element of the result. */
static inline double product_step_work(const Product *product) {
  return product->span / 2.0 * (product->planes == 2 ? 3 : 1);
}

/* Takes in the unit after the product too, if that only spreads the columns out, as a pixel shuffle does. */
bool product_take_shuffle(const Site *site, int first, Product *product);

/* Likewise, if that unit only copies pixels. */
bool product_take_copies(const Site *site, int first, Product *product);

/* Takes in the unit after a product that starts the site, if that is its partner in a gate (gate.c). */
bool product_take_gated(const Site *site, Product *product);

/* Whether tensor maps can fetch every input. */
bool product_is_fetchable(const Product *product);

/* The first channel that the tile with this column reads, if there are groups. */
int64_t product_first_channel(const ProductInput *input, int64_t column);
/* Of a row of x. */
static inline int64_t product_all_channels(const ProductInput *input) {
  return input->group ? input->group * input->node->window->groups : input->channels;
}

/* How far the last tap lies from the first. */
static inline int product_reach(const ProductInput *input, int direction) {
  return (input->taps[direction] - 1) * input->dilation[direction];
}

/* Where the last window starts, counted from the last pixel of x. */
Dim product_last_window(const Product *product, const ProductInput *input, int direction);

/* The size of a convolution tensor along X or Y; a 1-D one has a height of 1. */
Dim image_size(const Value *value, int direction);

/* ---- Packed constants (pack.c) ---- */

/* The weights of one column as floats, by channel, then tap. Returns what a norm adds to its bias. */
float product_column_weights(const ProductInput *input, int64_t column, float *weights);

/* Stands for the weights and their cut, in a `format`. */
Hash product_weights_key(const Product *product, const char *format);

/* Makes `count` weights operands of a plane. Of FP32 ones, what TF32 cannot hold is left in `weights`. */
void product_narrow_weights(const Product *product, int plane, void *elements, float *weights, int64_t count);

/* The order of packed columns, within each 16. Results of 2 bytes an element need no weaving. */
typedef enum Weave {
  WEAVE_WORDS, /* a thread's columns make words of the result; see kernels/product/words.cuh */
  WEAVE_PAIRS, /* for weights on the left: a thread's two rows are neighbouring bytes */
  WEAVE_NONE
} Weave;

/* Columns that each step's weights take in memory. */
int64_t product_weight_rows(const Product *product);
/* [step][plane][column][span], swizzled as in shared memory. Steps go by input, tap, then channel. */
Address product_pack_weights(Recipe *recipe, const Product *product, Weave weave);
/* As kernels/product/sums.cuh says, followed by a tile of zeros from product_weight_rows on. */
Address product_pack_constants(Recipe *recipe, const Product *product, Weave weave);

/* ---- Device source (describe.c) ---- */

/* How a kernel moves a product's tensors. */
typedef struct Transport {
  int fetched_rows, second_rows; /* in one tensor copy of each input; 0 if the kernel gets it by itself */
  int strip_width;  /* columns in one tensor copy of the result and residual; 0 for plain loads and stores */
  int strip_height; /* if not 0, strips are 8 pixels by this many, and the input comes in patches for them */
  bool by_pixel;    /* positions are (image, y, x), not rows */
  bool by_pointer;  /* the kernel finds the rows of each input from a pointer and strides */
  bool unstored;    /* the result stays on the chip */
  Weave weave;
  bool own_weights; /* the kernel packs them by itself */
  bool own_patches; /* it computes them, so the input is not in memory */
} Transport;

/* Writes the struct that kernels/product reads. The launch runs `unit_count` units of the site. */
void product_describe(Launch *launch, const Site *site, int unit_count, const Product *product,
                      const char *name, Transport transport);
