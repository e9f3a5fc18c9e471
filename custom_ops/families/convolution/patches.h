// A convolution's source as a matrix, with a row for each cell of the result and a column for each channel of
// each tap. Its parts are gathered when wanted, with zeros for the padding.
#pragma once

#include <array>

#include "families/convolution/regions.h"

namespace poolgrad::convolution {

// Of the cells that lie in one phase along each axis.
class Patches {
 public:
  // One for each combination of phases, or none if there would be many.
  static std::vector<Patches> all_of(const Flow& flow, const Routines& routines);

  // The number in W of one of the taps.
  int64_t tap_in_weights(int64_t tap) const;

  // Whether the source itself is the matrix.
  bool is_dense() const;

  // Each row of `to` must have room for one more vector.
  void gather(const AnyRows& source, Range rows, Range columns, gemm::View<float> to) const;

  // The offsets of the rows' cells in the result.
  void locate(Range rows, int64_t* at) const;

  int64_t cells, taps = 1;

 private:
  using Place = std::array<int64_t, kMaxAxes>;

  Patches(const Flow& flow, const std::array<Phase, kMaxAxes>& phases, const Routines& routines);

  // Returns the image.
  int64_t place_of(int64_t cell, Place& along) const;
  void list_pieces(int64_t image, const Place& along, Range columns, std::vector<Piece>& pieces) const;

  Flow flow_;
  std::array<Phase, kMaxAxes> phases_;
  const Routines* routines_;
};

}  // namespace poolgrad::convolution
