// Cuts a result into Winograd's tiles, and carries tiles and weights to their points and back.
#pragma once

#include <optional>

#include "families/convolution/flow.h"

namespace poolgrad::convolution {

constexpr int64_t kWeightsAtOnce = 512;  // of each tap, which keeps them in the first-level cache

// A matrix for each point.
struct Stack {
  Stack(int64_t points, int64_t floats)
      : spacing(spread_pitch(floats)),
        memory((points * spacing + gemm::kMostTileRows) * kFloatBytes),
        at(multiples(points, spacing)) {}

  float* data() const { return memory.as<float>(); }

  int64_t spacing;
  Scratch memory;
  std::vector<int64_t> at;
};

class Tiles {
 public:
  // The cheapest tiles that are exact enough, unless the direct kernel would be as fast.
  static std::optional<Tiles> choose(const Flow& flow, const Routines& routines);

  // Each tile's `channels` become a row of each point's matrix.
  void transform_source(const float* source, Range tiles, Range channels, Rows<float> to,
                        int64_t pitch) const {
    transform(true, source, tiles, channels, to, pitch);
  }
  void transform_result(const float* result, Range tiles, Range channels, Rows<float> to,
                        int64_t pitch) const {
    transform(false, result, tiles, channels, to, pitch);
  }

  // The offsets of a tile's cells, or kOutside.
  void locate_result(int64_t tile, int64_t* at) const { locate(tile, false, at); }

  // From a tile's cells to the next one's.
  int64_t distance(bool in_source) const;

  double products() const {
    return static_cast<double>(count * points) * static_cast<double>(flow_.groups * flow_.in * flow_.out);
  }

  int64_t count = 1, points = 1;
  double cost = 0;  // for one group, in multiplications that take as long
  const Filter* filters[kMaxAxes];

 private:
  Tiles(const Flow& flow, const Filter* depth, const Filter* height, const Filter* width);
  void locate(int64_t tile, bool in_source, int64_t* at) const;
  void transform(bool in_source, const float* tensor, Range tiles, Range channels, Rows<float> to,
                 int64_t pitch) const;

  Flow flow_;
  int64_t along_[kMaxAxes];
};

// One of a Filter's transforms along every axis, with its own scratch.
class Transform {
 public:
  Transform(const Tiles& tiles, TransformAxis Filter::* kind);

  // Each cell is `count` floats. The addend is for results alone.
  void run(Rows<const float> from, Rows<float> to, int64_t count, Rows<const float> addend = {}) const;

 private:
  struct Step {
    TransformAxis function;
    int64_t lines;
  };

  int64_t points_, at_once_;
  Scratch between_;
  std::vector<int64_t> between_at_;
  std::vector<Step> steps_;
  int64_t ahead_;
  size_t ahead_step_;  // the one that touches the tensor
};

}  // namespace poolgrad::convolution
