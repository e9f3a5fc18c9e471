// Takes a batch in, and checks it against the bundle's inputs.
#pragma once

#include "trainer/bundle.h"

namespace poolgrad::trainer {

void feed(Bundle& bundle, const std::string& name, int type, const int64_t* dims, size_t rank,
          const void* data);

// Checks the inputs that `reader` takes, or all if it is null. Returns the number of samples.
int64_t check_batch(const Bundle& bundle, const Graph* reader);

}  // namespace poolgrad::trainer
