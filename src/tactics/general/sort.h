/* A stable, parallel sort of unsigned keys, for the families that need one. */
#pragma once

#include "tactics/general/general.h"

typedef struct Sorting Sorting;
struct Sorting {
  Dim lines, length;
  Dim count;          /* how many of each line's first are wanted */
  kiln_type key_type; /* UINT32 or UINT64 */
  const char *(*key)(const Sorting *sorting, Formula *formula, Dim line, Dim position);
  /* Stores the variable `position`, the original one of the entry that has this rank. If NULL, the entries
   * stay in scratch memory. */
  void (*store)(const Sorting *sorting, Formula *formula, Dim line, Dim rank);
  const Site *site;
};

/* Arrays of lines x length; positions are INT32. */
typedef struct Entries {
  Address keys, positions;
} Entries;

Entries emit_sorting(const Sorting *sorting, Recipe *recipe);
