/* The families that compete with the general ones. */
#include "tactics/family.h"

const Family *const fast_families[] = {NULL};
