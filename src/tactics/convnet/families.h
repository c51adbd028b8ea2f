/* The families for the parts of convolutional networks that tensor cores do not suit. They run on any card.
 */
#pragma once

#include "tactics/family.h"

extern const Family convnet_depthwise, convnet_squeeze;
