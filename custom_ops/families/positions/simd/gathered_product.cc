// The vector kernels of GatheredProduct and its gradient. A block of X's rows is multiplied only by the band
// of the table that its indices span, and the products stay in the cache until they are picked.
#include "families/positions/problem.h"
#include "gemm/simd/packing.h"
#include "gemm/simd/strided.h"

namespace poolgrad::positions::POOLGRAD_ISA {
namespace {

using namespace gemm::POOLGRAD_ISA;
using Rows = gemm::View<float>;
using ConstRows = gemm::View<const float>;

// Products have a row for each of the band's, and a column for each row of the block.
constexpr int64_t kBlock = 32;
static_assert(kBlock % kPanel == 0);

// What the indices say, for all matrices.
class Picks {
 public:
  Picks(const Gathering& problem, const Call& call, const Tuning& tuning)
      : problem_(problem),
        blocks_(ceil_div(problem.rows, kBlock)),
        bands_(blocks_ * kSize<Range>),
        offsets_(problem.rows * problem.columns * kSize<int32_t>) {
    const Split split(blocks_, 32 * problem.rows * problem.columns, tuning);
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t block = split.of(task).begin; block < split.of(task).end; ++block)
        read(call.input<int64_t>(2), block);
    });
  }

  int64_t blocks() const { return blocks_; }
  Range rows(int64_t block) const { return {block * kBlock, min(problem_.rows, (block + 1) * kBlock)}; }
  Range band(int64_t block) const { return bands_.as<Range>()[block]; }

  bool are_valid() const {
    for (int64_t block = 0; block < blocks_; ++block) {
      if (band(block).begin < 0 || band(block).end > problem_.table_rows) return false;
    }
    return true;
  }

  // Calls visit(cell of Y, offset among the block's products), in Y's order.
  template <class Visit>
  POOLGRAD_INLINED void for_each(int64_t block, Visit visit) const {
    const int32_t* const offsets = offsets_.as<int32_t>();
    const Range own = rows(block);
    const int64_t runs = problem_.transposed ? problem_.columns : 1, pitch = problem_.rows;
    const int64_t first = problem_.cell(own.begin, 0), count = length(own) * problem_.columns / runs;
    for (int64_t run = 0; run < runs; ++run) {
#pragma GCC unroll 4
      for (int64_t cell = first + run * pitch; cell < first + run * pitch + count; ++cell)
        visit(cell, offsets[cell]);
    }
  }

 private:
  void read(const int64_t* indices, int64_t block) const {
    const int64_t most = problem_.table_rows, columns = problem_.columns;
    const Range own = rows(block);
    const auto row_of = [&](int64_t i) { return indices[i] < 0 ? indices[i] + most : min(indices[i], most); };
    Range band = {most, 0};
    for (int64_t i = own.begin * columns; i < own.end * columns; ++i)
      band = {min(band.begin, row_of(i)), max(band.end, row_of(i) + 1)};
    bands_.as<Range>()[block] = band;
    for (int64_t row = own.begin; row < own.end && band.begin >= 0; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        offsets_.as<int32_t>()[problem_.cell(row, column)] =
            static_cast<int32_t>((row_of(row * columns + column) - band.begin) * kBlock + row - own.begin);
      }
    }
  }

  const Gathering& problem_;
  int64_t blocks_;
  Scratch bands_, offsets_;
};

// One matrix's operands, and room for a block.
struct Work {
  Work(const Gathering& problem, const Call& call, int64_t n)
      : x{call.input<float>(0) + n * problem.rows * problem.width, problem.width},
        table{call.input<float>(1) + n * problem.table_rows * problem.width, problem.width},
        memory((problem.width + problem.table_rows) * kBlock * kSize<float>),
        columns{memory.as<float>(), kBlock},
        products(columns.from(problem.width, 0)) {}

  ConstRows x, table;
  Scratch memory;
  Rows columns, products;  // the first are the block of X or of dX, transposed
};

void multiply_block(const Gathering& problem, const Call& call, const Picks& picks, int64_t n,
                    int64_t block) {
  const Work work(problem, call, n);
  const Range rows = picks.rows(block), band = picks.band(block);
  transpose(work.x.from(rows.begin, 0), length(rows), problem.width, problem.scale, work.columns, kBlock);
  for (int64_t first = 0; first < length(rows); first += kPanel) {
    multiply(row_major(work.table.from(band.begin, 0)), work.columns.from(0, first), length(band),
             problem.width, work.products.from(0, first), false);
  }
  float* const y = call.output<float>(0) + n * problem.rows * problem.columns;
  const float* const products = work.products.data;
  picks.for_each(block, [&](int64_t cell, int32_t offset) POOLGRAD_INLINED { y[cell] = products[offset]; });
}

void pass_back(const Gathering& problem, const Call& call, const Picks& picks, int64_t n) {
  const Work work(problem, call, n);
  const int64_t width = problem.width, padded = round_up(width, kPanel);
  const Scratch memory((kBlock + problem.table_rows) * padded * kSize<float>);
  const Rows scaled = {memory.as<float>(), padded}, sums = scaled.from(kBlock, 0);
  const Rows dx = {call.output<float>(0) + n * problem.rows * width, width};
  const float* const dy = call.input<float>(3) + n * problem.rows * problem.columns;
  float* const products = work.products.data;
  std::memset(sums.data, 0, problem.table_rows * padded * sizeof(float));
  for (int64_t block = 0; block < picks.blocks(); ++block) {
    const Range rows = picks.rows(block), band = picks.band(block);
    std::memset(products, 0, length(band) * kBlock * sizeof(float));
    picks.for_each(block,
                   [&](int64_t cell, int32_t offset) POOLGRAD_INLINED { products[offset] += dy[cell]; });
    for (int64_t first = 0; first < length(rows); first += kPanel) {
      multiply(transposed(work.table.from(band.begin, 0)), work.products.from(0, first), width, length(band),
               work.columns.from(0, first), false);
    }
    transpose(work.columns, width, length(rows), problem.scale, dx.from(rows.begin, 0), width);
    for (int64_t row = 0; row < length(rows); ++row)
      copy_row(work.x[rows.begin + row], width, problem.scale, scaled[row], padded);
    for (int64_t first = 0; first < width; first += kPanel) {
      multiply(row_major(work.products), scaled.from(0, first), length(band), length(rows),
               sums.from(band.begin, first), true);
    }
  }
  for (int64_t row = 0; row < problem.table_rows; ++row)
    copy_row(sums[row], width, 1, call.output<float>(1) + (n * problem.table_rows + row) * width, 0);
}

// Calls serve(call, picks, unit) for each of so many units.
template <class Serve>
Plan* plan_units(const Gathering& problem, const Tuning& tuning, int64_t units, Serve serve) {
  const int64_t cells = problem.count * problem.rows * problem.columns;
  if (cells == 0 || problem.width == 0 || problem.table_rows >= INT32_MAX / kBlock) return nullptr;
  const Split split(units, 32 * cells, tuning);
  return plan_of([=](const Call& call) {
    const Picks picks(problem, call, tuning);
    if (!picks.are_valid()) return false;
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit) serve(call, picks, unit);
    });
    return true;
  });
}

}  // namespace

Plan* bands(const Gathering& problem, const Tuning& tuning) {
  const int64_t blocks = ceil_div(problem.rows, kBlock);
  return plan_units(problem, tuning, problem.count * blocks,
                    [=](const Call& call, const Picks& picks, int64_t unit) {
                      multiply_block(problem, call, picks, unit / blocks, unit % blocks);
                    });
}

Plan* bands_backward(const Gathering& problem, const Tuning& tuning) {
  return plan_units(problem, tuning, problem.count, [=](const Call& call, const Picks& picks, int64_t n) {
    pass_back(problem, call, picks, n);
  });
}

}  // namespace poolgrad::positions::POOLGRAD_ISA
