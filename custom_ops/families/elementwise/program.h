// Reads Elementwise's program from its attributes.
#pragma once

#include "core/attributes.h"
#include "families/elementwise/problem.h"

namespace poolgrad::elementwise {

// Refuses any program in which a number is out of range.
Program read_program(const Attributes& attributes);

// A bit for each input that a step reads.
unsigned inputs_read(const Program& program);

}  // namespace poolgrad::elementwise
