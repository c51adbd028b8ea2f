/* The provider of one session: its options, its card and its stream. */
#pragma once

#include "card.h"
#include "options.h"

typedef struct Provider {
  OrtEp base;
  Arena arena;
  const OrtLogger *logger;
  Options options;
  Card *card;        /* NULL on the CPU */
  bool shares_graph; /* some node or output is not ours */
} Provider;

/* ---- provider.c ---- */

OrtStatus *provider_create(Card *card, const OrtSessionOptions *session, const OrtLogger *logger,
                           OrtEp **made);
void provider_destroy(Provider *provider);

/* ---- partition.c ---- */

/* Claims the nodes that the library supports, in as few subgraphs as the others allow. */
OrtStatus *partition(Provider *provider, Arena *scratch, const OrtGraph *graph,
                     OrtEpGraphSupportInfo *claims);
