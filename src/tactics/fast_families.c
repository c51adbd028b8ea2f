/* The families that compete with the general ones. */
#include "tactics/hopper/attention.h"
#include "tactics/hopper/families.h"

const Family *const fast_families[] = {&hopper_product, &hopper_stem,      &hopper_chain,
                                       &hopper_patch,   &hopper_attention, NULL};
