/* A kernel family is a table row with two functions: one lists the ways it can run the units at a place in
 * the graph, the other writes one of those out. Sizes' ranges and optima are those of the bucket being built.
 */
#pragma once

#include "cuda/device.h"
#include "tactics/recipe.h"
#include "tactics/unit.h"

typedef struct Family Family;
typedef struct LibrarySearch LibrarySearch;

typedef struct Site {
  Arena *arena;
  const DeviceInfo *device;
  const Unit *units; /* from this place to the graph's end */
  int unit_count;
  bool exact; /* false under a reduced precision, where cheaper forms of exp and the like will do */
  const LibrarySearch *libraries; /* NULL unless NVIDIA's libraries are to compete */
} Site;

typedef struct Tactic {
  const Family *family;
  int unit_count;     /* how many units it runs, from the site's first */
  const char *name;   /* for people: "128x256, 4 stages" */
  double estimate;    /* seconds at the optimum; ranks tactics before any is timed */
  const void *choice; /* the family's own parameters */
  bool unforeseeable; /* the estimate says little, so a timed search always tries it */
} Tactic;
typedef ARRAY(Tactic) Tactics;

struct Family {
  const char *name;
  /* Plain enough to be trusted: the first tactic of such a family is what others are checked against. Between
   * them the general families take every unit, alone. */
  bool general;
  /* Appends tactics that are right for every size in the bucket; `family` is filled in by the caller. */
  void (*propose)(const Site *site, Tactics *tactics);
  void (*emit)(const Site *site, const Tactic *tactic, Recipe *recipe);
};

/* Each ends with NULL. */
extern const Family *const general_families[];
extern const Family *const fast_families[];

/* The least work that `count` units from the site's first can do, as one kernel. */
typedef struct Work {
  Dim flops, bytes;
} Work;
Work site_work(const Site *site, int count);

/* Whether a node is in the first `count` units, and whether nothing outside them reads a value. */
bool site_holds(const Site *site, int count, const Node *node);
bool site_keeps(const Site *site, int count, const Value *value);
