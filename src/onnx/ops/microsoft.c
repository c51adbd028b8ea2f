#include "onnx/operators.h"
const Operator microsoft_operators[] = {{0}};
