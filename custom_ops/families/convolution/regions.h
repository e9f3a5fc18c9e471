// Sorts a result's cells into regions within which the same taps land on the source: the inside, the edges
// and the corners, and for a strided dX each phase. So no kernel multiplies by padding or by inserted zeros.
#pragma once

#include <functional>

#include "families/convolution/flow.h"

namespace poolgrad::convolution {

// Cells along one axis that have the same taps, and where the first of each lies.
struct Stretch {
  int64_t count, result, source, tap, taps;
};

struct Steps {
  int64_t result, source;      // from one cell of a stretch to the next
  int64_t tap, source_of_tap;  // from one of their taps to the next
};

// The cells along an axis that would have the same taps if the source had no end. Only a strided dX has
// more than one phase.
struct Phase {
  // Those of a cell's taps that land on a source of this size, and how many cells from it on have the same.
  Range taps_inside(int64_t cell, int64_t size) const;
  int64_t cells_alike(int64_t cell, int64_t size) const;

  Stretch all;
  Steps steps;
};

int64_t phases_along(const Flow& flow, int axis);
Phase phase_of(const Flow& flow, int along, int64_t x);  // whose first cell is x

// Cells of one region: where each one's first tap lies in the source, and where it lies in the result.
struct Cells {
  int64_t count;
  const int64_t *source_at, *result_at;
  const std::vector<Segment>& taps;   // from the first one, and their numbers; all of depth 1
  const std::vector<int64_t>& fresh;  // the offsets of those that reach a cell before any other tap
};

class Regions {
 public:
  explicit Regions(const Flow& flow);

  // False if there would be too many to list.
  bool fit() const { return fit_; }

  // The taps of all cells together, and the multiplications that they take.
  double tap_count() const;
  double products() const { return tap_count() * static_cast<double>(flow_.groups * flow_.in * flow_.out); }

  // Visits part `index` of `parts` of each region, at most `most` cells at a time. Parts begin at multiples
  // of `granule`. Those of one index lie near each other.
  void visit(int64_t index, int64_t parts, int64_t granule, int64_t most,
             const std::function<void(const Cells&)>& body) const;

 private:
  struct Line {
    Steps steps;
    std::vector<Stretch> stretches;
  };

  using Region = const Stretch* [kMaxAxes];

  void add_phase(int axis, const Phase& phase);
  void list_taps(const Region& region, std::vector<Segment>& taps, std::vector<int64_t>& fresh) const;
  void list_cells(const Region& region, Range cells, int64_t* source_at, int64_t* result_at) const;

  Flow flow_;
  Line lines_[kMaxAxes];
  bool fit_ = true;
};

// The segments for `channels` of each tap, where B has `rows_per_tap` for each. Neighbours are joined.
void list_segments(const std::vector<Segment>& taps, int64_t channels, int64_t rows_per_tap,
                   std::vector<Segment>& segments);

}  // namespace poolgrad::convolution
