/* An engine's description and profile as text for people. */
#pragma once

#include "cli.h"

void print_description(const json_t *description);
void print_profile(const json_t *profile);
double profile_total(const json_t *profile); /* the sum of its steps, in milliseconds */
