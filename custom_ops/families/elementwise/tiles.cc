// Takes a program through its tensors. A tile is a part of the innermost loop, or several whole runs of it.
#include <algorithm>
#include <vector>

#include "families/elementwise/problem.h"

namespace poolgrad::elementwise {
namespace {

constexpr int kValues = kInputs + kMostSteps;
constexpr int kWhole = kInputs, kSummed = kInputs + 1, kTensors = kInputs + 2;  // the two kinds of output

// Where in the scratch memory each value has its tile, and which results are written straight to an output.
struct Slots {
  explicit Slots(const Problem& problem) {
    const Program& program = problem.program;
    int last_reader[kValues] = {};
    for (int i = 0; i < program.length; ++i) {
      last_reader[kInputs + i] = i;
      for (const int value : program.steps[i].operands) last_reader[value] = i;
    }
    std::fill_n(output, kValues, -1);
    for (int i = 0; i < program.outputs; ++i) {
      const int value = program.results[i], step = value - kInputs;
      last_reader[value] = program.length;
      // The output may be input i's buffer, which it must not overwrite too early.
      const bool is_constant = program.steps[step].operation == Operation::Constant;
      if (i < program.outputs - program.sums && last_reader[i] <= step && !is_constant) output[value] = i;
    }

    for (int i = 0; i < kInputs; ++i) of[i] = (problem.inputs >> i & 1) != 0 ? count++ : 0;
    std::vector<int> free;
    for (int i = 0; i < program.length; ++i) {
      for (int done = 0; done < i; ++done) {
        const bool is_constant = program.steps[done].operation == Operation::Constant;
        if (last_reader[kInputs + done] == i && !is_constant) free.push_back(of[kInputs + done]);
      }
      const bool is_new = free.empty() || program.steps[i].operation == Operation::Constant;
      of[kInputs + i] = is_new ? count++ : free.back();
      if (!is_new) free.pop_back();
    }
  }

  int of[kValues] = {}, output[kValues] = {};
  int count = 0;
};

struct Tile {
  int64_t rows, columns;
  int64_t offsets[kTensors];
  int64_t number, index;  // among all tiles, and along the fastest axis
};

// Numbers the tiles so that those which add to the same sums are consecutive: they form a run.
class Grid {
 public:
  Grid(const Problem& problem, int64_t capacity)
      : row_loop(problem.loops[problem.depth - 2]), column_loop(problem.loops[problem.depth - 1]) {
    const int64_t width = max(1, column_loop.size);
    columns = min(width, round_up(ceil_div(width, ceil_div(width, capacity)), kInLine<float>));
    rows = columns < width ? 1 : std::clamp<int64_t>(capacity / columns, 1, max(1, row_loop.size));

    int64_t strides[kTensors];
    std::vector<Axis> kept;
    std::fill_n(strides, kTensors, 1);
    for (int level = problem.depth - 1; level >= 0; --level) {
      const Loop& loop = problem.loops[level];
      const int64_t step = level == problem.depth - 1 ? columns : level == problem.depth - 2 ? rows : 1;
      Axis axis{ceil_div(loop.size, step), {}, problem.depth - 1 - level};
      const unsigned moving = loop.inputs | 1U << kWhole | (loop.is_summed ? 0 : 1U << kSummed);
      for (int i = 0; i < kTensors; ++i) {
        if ((moving >> i & 1) == 0) continue;
        axis.strides[i] = strides[i] * step;
        strides[i] *= loop.size;
      }
      (loop.is_summed ? run_length : runs) *= axis.count;
      if (axis.count > 1) (loop.is_summed ? axes_ : kept).push_back(axis);
    }
    items = strides[kWhole];
    sums = strides[kSummed];
    axes_.insert(axes_.end(), kept.begin(), kept.end());
  }

  Tile tile(int64_t number) const {
    Tile tile{rows, columns, {}, number, axes_.empty() ? 0 : number % axes_[0].count};
    for (const Axis& axis : axes_) {
      move(tile, axis, number % axis.count, number % axis.count);
      number /= axis.count;
    }
    return tile;
  }

  void advance(Tile& current) const {
    ++current.number;
    if (axes_.empty() || ++current.index == axes_[0].count) {
      current = tile(current.number);
    } else {
      move(current, axes_[0], 1, current.index);
    }
  }

  const Loop row_loop, column_loop;
  int64_t rows, columns;  // of a full tile
  int64_t runs = 1, run_length = 1, items, sums;

 private:
  struct Axis {
    int64_t count;
    int64_t strides[kTensors];
    int level;  // 0 for the columns, 1 for the rows
  };

  void move(Tile& tile, const Axis& axis, int64_t steps, int64_t index) const {
    for (int i = 0; i < kTensors; ++i) tile.offsets[i] += steps * axis.strides[i];
    if (axis.level == 0) tile.columns = min(columns, column_loop.size - index * columns);
    if (axis.level == 1) tile.rows = min(rows, row_loop.size - index * rows);
  }

  std::vector<Axis> axes_;  // the fastest first
};

// One task's tiles and scratch memory.
class Worker {
 public:
  Worker(const Problem& problem, const Routines& routines, const Slots& slots, const Grid& grid,
         const Call& call)
      : program_(problem.program),
        inputs_(problem.inputs),
        routines_(routines),
        slots_(slots),
        grid_(grid),
        call_(call),
        pitch_(round_up(grid.rows * grid.columns, kInLine<float>) + kInLine<float>),
        tiles_(slots.count * pitch_ * int64_t{sizeof(float)}),
        totals_(program_.sums * pitch_ * int64_t{sizeof(double)}) {
    std::fill_n(spread_from_, kInputs, -1);
    for (int i = 0; i < program_.length; ++i) {
      if (program_.steps[i].operation != Operation::Constant) continue;
      std::fill_n(slot(kInputs + i), pitch_, program_.steps[i].function.alpha);
      values_[kInputs + i] = slot(kInputs + i);
    }
  }

  void compute(const Tile& tile) {
    const int64_t count = tile.rows * tile.columns;
    for (int i = 0; i < kInputs; ++i) {
      if ((inputs_ >> i & 1) != 0) values_[i] = fetch(i, tile);
    }
    for (int i = 0; i < program_.length; ++i) {
      const Step& step = program_.steps[i];
      if (step.operation == Operation::Constant) continue;
      if (step.operation == Operation::Identity && step.operands[0] < kInputs &&
          program_.sums == program_.outputs) {
        values_[kInputs + i] = values_[step.operands[0]];  // a plain sum needs no copy
        continue;
      }
      const int output = slots_.output[kInputs + i];
      float* const result =
          output < 0 ? slot(kInputs + i) : call_.output<float>(output) + tile.offsets[kWhole];
      const float* const operands[] = {values_[step.operands[0]], values_[step.operands[1]],
                                       values_[step.operands[2]]};
      routines_.apply(step, operands, result, count);
      values_[kInputs + i] = result;
    }
    for (int i = 0; i < program_.outputs - program_.sums; ++i) {
      const int value = program_.results[i];
      if (slots_.output[value] != i)
        std::copy_n(values_[value], count, call_.output<float>(i) + tile.offsets[kWhole]);
    }
  }

  // Computes some tiles of one run. Calls write(sum, offset, totals, count) for each summed result.
  template <class Write>
  void add_up(Range numbers, const Write& write) {
    const bool across = grid_.column_loop.is_summed, down = grid_.row_loop.is_summed;
    Tile tile = grid_.tile(numbers.begin);
    const int64_t offset = tile.offsets[kSummed],
                  count = (down ? 1 : tile.rows) * (across ? 1 : tile.columns);
    for (int sum = 0; sum < program_.sums; ++sum) std::fill_n(totals(sum), count, 0.0);
    for (; tile.number < numbers.end; grid_.advance(tile)) {
      compute(tile);
      // The tile counts as one row if both of its axes are summed, or neither.
      const int64_t rows = across == down ? 1 : tile.rows, columns = tile.rows * tile.columns / rows;
      for (int sum = 0; sum < program_.sums; ++sum) {
        const float* const terms = values_[program_.results[program_.outputs - program_.sums + sum]];
        (across ? routines_.add_across : routines_.add_down)(terms, rows, columns, totals(sum));
      }
    }
    for (int sum = 0; sum < program_.sums; ++sum) write(sum, offset, totals(sum), count);
  }

 private:
  float* slot(int value) const { return tiles_.as<float>() + slots_.of[value] * pitch_; }
  double* totals(int sum) const { return totals_.as<double>() + sum * pitch_; }

  // An input that repeats within the tile is spread out, and stays so for as long as it does not move on.
  const float* fetch(int input, const Tile& tile) {
    const float* const from = call_.input<float>(input) + tile.offsets[input];
    const bool down = (grid_.row_loop.inputs >> input & 1) != 0;
    const bool across = (grid_.column_loop.inputs >> input & 1) != 0;
    if (across && (down || grid_.rows == 1)) return from;
    float* const to = slot(input);
    if (spread_from_[input] == tile.offsets[input]) return to;
    spread_from_[input] = tile.offsets[input];
    if (across) {
      for (int64_t row = 0; row < grid_.rows; ++row)
        std::copy_n(from, grid_.columns, to + row * grid_.columns);
    } else {
      routines_.spread(from, down ? 1 : 0, down ? tile.rows : grid_.rows, grid_.columns, to);
    }
    return to;
  }

  const Program& program_;
  const unsigned inputs_;
  const Routines& routines_;
  const Slots& slots_;
  const Grid& grid_;
  const Call& call_;
  const int64_t pitch_;
  const Scratch tiles_, totals_;
  const float* values_[kValues] = {};
  int64_t spread_from_[kInputs] = {};
};

// Sums are in float64. Where there are too few runs to share out, each is cut into pieces by the sizes
// alone, and their totals are added in order.
class Tiles final : public Plan {
 public:
  Tiles(const Problem& problem, const Routines& routines, const Tuning& tuning)
      : problem_(problem),
        routines_(routines),
        slots_(problem),
        grid_(problem, capacity(tuning)),
        pieces_(grid_.run_length, piece_bytes(tuning), tuning),
        units_(grid_.runs * pieces_.tasks, bytes(), tuning),
        merges_(grid_.sums, grid_.sums * pieces_.tasks * int64_t{sizeof(double)}, tuning) {}

  bool run(const Call& call) const override {
    const int sums = problem_.program.sums, first_sum = problem_.program.outputs - sums;
    const int64_t pieces = pieces_.tasks;
    const Scratch partial(pieces > 1 ? sums * pieces * grid_.sums * int64_t{sizeof(double)} : 0);
    const auto partial_of = [&](int sum, int64_t piece) {
      return partial.as<double>() + (sum * pieces + piece) * grid_.sums;
    };
    if (grid_.items == 0) {
      for (int sum = 0; sum < sums; ++sum) std::fill_n(call.output<float>(first_sum + sum), grid_.sums, 0.0F);
      return true;
    }
    call.parallel(units_.tasks, [&](int64_t task) {
      Worker worker(problem_, routines_, slots_, grid_, call);
      const Range units = units_.of(task);
      if (sums == 0) {
        for (Tile tile = grid_.tile(units.begin); tile.number < units.end; grid_.advance(tile))
          worker.compute(tile);
        return;
      }
      for (int64_t unit = units.begin; unit < units.end; ++unit) {
        const int64_t piece = unit / grid_.runs, start = unit % grid_.runs * grid_.run_length;
        worker.add_up({start + pieces_.of(piece).begin, start + pieces_.of(piece).end},
                      [&](int sum, int64_t offset, const double* totals, int64_t count) {
                        if (pieces > 1) std::copy_n(totals, count, partial_of(sum, piece) + offset);
                        if (pieces == 1)
                          std::copy_n(totals, count, call.output<float>(first_sum + sum) + offset);
                      });
      }
    });
    if (pieces == 1) return true;
    call.parallel(merges_.tasks, [&](int64_t task) {
      const Range range = merges_.of(task);
      for (int sum = 0; sum < sums; ++sum) {
        double* const total = partial_of(sum, 0);
        for (int64_t piece = 1; piece < pieces; ++piece) {
          const double* const more = partial_of(sum, piece);
          for (int64_t i = range.begin; i < range.end; ++i) total[i] += more[i];
        }
        std::copy_n(total + range.begin, length(range), call.output<float>(first_sum + sum) + range.begin);
      }
    });
    return true;
  }

 private:
  int64_t capacity(const Tuning& tuning) const {
    constexpr int64_t kMostItems = 1024;
    return std::clamp<int64_t>(2 * tuning.tile_bytes / (slots_.count * int64_t{sizeof(float)}), 4,
                               kMostItems);
  }

  // Each step costs about as much as a tensor in the cache.
  int64_t bytes() const {
    return min(grid_.items, int64_t{1} << 40) * (problem_.program.length + 1) * int64_t{sizeof(float)};
  }

  // A piece has enough rows to make up for the totals that it writes.
  int64_t piece_bytes(const Tuning& tuning) const {
    constexpr int64_t kEnoughTasks = 256, kLeastTerms = 32;
    const int64_t pieces =
        min(kEnoughTasks / max(1, grid_.runs), grid_.items / max(1, grid_.sums) / kLeastTerms);
    return min(bytes() / max(1, grid_.runs), pieces * tuning.task_bytes);
  }

  const Problem problem_;
  const Routines routines_;
  const Slots slots_;
  const Grid grid_;
  const Split pieces_, units_, merges_;
};

}  // namespace

Plan* plan_tiles(const Problem& problem, const Routines& routines, const Tuning& tuning) {
  return new Tiles(problem, routines, tuning);
}

}  // namespace poolgrad::elementwise
