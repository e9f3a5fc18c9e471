// C = A B + addend in scaled int16, for whole matrices: shares out the work, and quantises each operand once.
//
// An operand that several tasks read is quantised beforehand, in a parallel phase. Any other is quantised by
// its task, a block at a time, while the next block is prefetched. The runs alone decide the result's bits.
#pragma once

#include <functional>

#include "families/convolution/flow.h"

namespace poolgrad::convolution {

// Rows of A or columns of B. If they lie nowhere as a matrix, `gather` writes the wanted part of it. The
// source's sums have a row for each run.
struct Operand {
  gemm::Source source;
  std::function<void(Range lines, Range depths, gemm::View<float> to)> gather = nullptr;

  // Quantised weights may go straight into panels, and name two stretches of memory to prefetch.
  std::function<bool(Range lines, Range depths, const gemm::Quantised& to)> round = nullptr;
  std::function<void(Range lines, Range depths, gemm::Prefetch* two)> locate = nullptr;
};

// Rows lie `pitch` apart, unless `locate` lists their offsets. The addend is a bias, or lies as C does.
struct Result {
  float* data;
  int64_t pitch;
  const float* addend = nullptr;
  bool adds_bias = false;
  std::function<void(Range rows, int64_t* at)> locate = nullptr;
};

class Int16Product {
 public:
  struct Sizes {
    int64_t rows, columns, depth;
    bool is_across = false;  // whether both sources lie across their lines
    // Each part sums a stretch of the depth into a C of its own. Those follow one another. There may be fewer
    // than asked for.
    int64_t parts = 1;
  };

  Int16Product(const Sizes& sizes, const Tuning& tuning, const gemm::Int16Routines& routines);

  int64_t parts() const { return parts_; }
  int64_t runs() const { return runs_; }

  void run(const Call& call, const Operand& a, const Operand& b, const Result& c) const;

 private:
  // How the lines of A or B are cut.
  struct Side {
    gemm::Layout layout;
    int64_t lines, tile, granule;  // in all, in a tile, and written at a time by the quantiser
    int64_t tasks = 1, block = 0;
    bool is_shared = false;
  };

  class Store;
  struct Job;

  // What one call of the tiles multiplies.
  struct Step {
    Range rows, runs, columns;
  };

  void cut_into_tasks(const Tuning& tuning);
  void cut_into_blocks(const Tuning& tuning, bool is_across);
  Range runs_of(int64_t part, int64_t slab) const;
  Range depths_of(Range runs) const;
  void quantise(const Side& side, const Operand& operand, Range lines, Range runs,
                const gemm::Quantised& to) const;
  void quantise_shared(const Call& call, const Job& job) const;
  Step after(const Step& step, const Step& task, Range next_part) const;
  void run_task(const Job& job, int64_t part, Range rows, Range columns) const;

  const gemm::Int16Routines& routines_;
  Side a_, b_;
  int64_t depth_, run_, runs_, parts_, pitch_;
  bool has_own_terms_;
  int64_t runs_in_block_ = 1, slabs_ = 1, runs_in_slab_ = 1, most_tasks_ = 1;
};

}  // namespace poolgrad::convolution
