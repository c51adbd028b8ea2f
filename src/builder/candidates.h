/* The ways to run a graph in one bucket: at each unit, the tactics that start there, written out. */
#pragma once

#include "builder/kernels.h"
#include "tactics/family.h"

typedef struct Candidate {
  Tactic tactic;    /* without its choice */
  int proposal;     /* its position among the tactics of its place */
  Recipe recipe;    /* may be empty before candidate_want */
  Kernel **kernels; /* for each launch */
  size_t workspace;
  Hash key;       /* equal where two candidates do the same work in the same way */
  double seconds; /* estimated until it is timed; infinite if it must not be used */
  double regret;  /* how much slower the best cover with it is than the best of all */
} Candidate;

typedef struct Region Region;

typedef struct Place {
  Site site;
  ARRAY(Candidate *) candidates; /* none for control flow */
  bool plain;           /* a general tactic runs this one unit; it is not always among the candidates */
  Candidate *reference; /* that tactic, once place_reference has written it out */
  int ways;             /* candidates that cover it */
  bool contested;       /* its candidates are to be checked and timed */
  Candidate *chosen;    /* NULL where an earlier place's choice covers it */

  /* Control flow: the bodies, and the copies that come before them, end each of them, and follow them. */
  Region *before, *bodies[2], *ends[2], *after;
} Place;

/* Units that run in order. */
struct Region {
  Place *places;
  int count;
  int lanes; /* the most branches that run side by side; 0 leaves it to an estimate */
};

typedef struct Search {
  Arena *arena;
  Kernels *kernels;
  Pantry *pantry;
  const kiln_build_options *options;
  bool timed, restless;    /* the latter as in Recipe */
  Table keys;              /* of the candidates so far */
  ARRAY(Region *) regions; /* all of them, bodies and copies included */
} Search;

Region *region_of_graph(Search *search, const Graph *graph);

/* Writing a tactic out packs its weights, so the plain one waits until it is needed. */
Candidate *place_reference(Search *search, Place *place);

/* Sets `chosen` to the cheapest run of candidates that covers each unit once, and asks for their kernels. */
void region_choose(Search *search, Region *region);

/* Sets the candidates' regrets. */
void region_weigh(Region *region);

/* Comes before a candidate runs or enters a plan. */
void candidate_want(Search *search, const Place *place, Candidate *candidate);

/* The ONNX nodes that a candidate runs. */
const char *candidate_nodes(Arena *arena, const Place *place, const Candidate *candidate);

/* Whether anything but its limit can end a loop. */
static inline bool loop_is_conditional(const Node *loop) {
  return !dim_same(loop->control->trips, loop->control->limit);
}
