// The weights as the products read them and as dW is summed: in panels of one register tile's columns.
#pragma once

#include <functional>

#include "families/convolution/flow.h"

namespace poolgrad::convolution {

// Panels are numbered through all groups. Packed, one is [tap][depth][pitch].
class Panels {
 public:
  Panels(const Flow& flow, const Routines& routines);

  int64_t group_of(int64_t panel) const { return panel / per_group; }

  // The result's channels, and the source's that they read.
  Range channels(Range panels) const;
  Range source_channels(Range panels) const;

  // For a Product: packed `spacing` apart, with A and C counted from the first one's channels.
  std::vector<Panel> list(Range panels, int64_t spacing) const;

  // Between the weights of `depths` and packed panels that follow one another.
  void pack(Range panels, Range depths, const Call& call, float* packed) const;
  void unpack(Range panels, Range depths, const float* packed, float* weights) const;

  int64_t widest, pitch, tile_rows, per_group, count;

 private:
  Range columns_of(int64_t panel) const;  // within its group
  int64_t weight_offset(int64_t panel, int64_t depth) const;
  void dequantise(Range panels, Range depths, const Call& call, float* packed) const;
  Strip strip(Range depths, std::vector<int64_t>& packed_at) const;

  Flow flow_;
  const Routines& routines_;
};

// Adds `rows` rows of `count` floats, in an order that no thread changes.
void add_parts(const Tuning& tuning, const Call& call, const float* parts, int64_t rows, int64_t count,
               float* to);

// Computes the `sum` of `parts` gradients of W. body(first) must write those, one after another.
void sum_parts(const Flow& flow, const Tuning& tuning, const Call& call, int64_t parts, float* sum,
               const std::function<void(float*)>& body);

// Computes dB, and dW with a task body(part, block, dW of that part) for each part and each of `blocks`.
void sum_weight_grads(const Problem& problem, const Tuning& tuning, const Call& call, int64_t parts,
                      int64_t blocks, const std::function<void(int64_t, int64_t, float*)>& body);

// Into how many parts to cut dW's sum, if it has `terms` and a part should have `least` of them.
int64_t parts_for(const Flow& flow, const Tuning& tuning, int64_t terms, int64_t least);

}  // namespace poolgrad::convolution
