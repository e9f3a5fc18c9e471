#include "families/convolution/int16_product.h"

#include <numeric>

namespace poolgrad::convolution {
namespace {

using gemm::Layout, gemm::Prefetch, gemm::Quantised, gemm::Source;

constexpr int64_t kSharedBlocks = 32;  // of the last-level cache

constexpr int64_t kRowsAtOnce = 4096;  // whose offsets are listed

Range block_from(int64_t begin, int64_t size, Range all) { return {begin, min(all.end, begin + size)}; }

// Where quantising takes much of the time, shorter runs keep its source in the second-level cache.
int64_t longest_run(const Int16Product::Sizes& sizes, const Tuning& tuning) {
  const int64_t longest = min(gemm::kMostInRun, tuning.tile_bytes / 32);
  return sizes.is_across && min(sizes.rows, sizes.columns) <= 128 ? longest / 2 : longest;
}

Source part_of(Source source, int64_t line, int64_t depth) {
  const int64_t offset = source.is_along_lines ? line * source.pitch + depth : depth * source.pitch + line;
  source.data = static_cast<const char*>(source.data) + offset * element_size(source.type);
  return source;
}

Prefetch prefetch_of(const Operand& operand, Range lines, Range depths) {
  if (operand.gather || length(lines) <= 0 || length(depths) <= 0) return {};
  const Source source = part_of(operand.source, lines.begin, depths.begin);
  const int64_t size = element_size(source.type);
  return {reinterpret_cast<uintptr_t>(source.data), length(source.is_along_lines ? depths : lines) * size,
          source.pitch * size, length(source.is_along_lines ? lines : depths)};
}

}  // namespace

// Room for quantised runs.
class Int16Product::Store {
 public:
  Store(const Int16Product& product, const Side& side, int64_t lines, int64_t runs)
      : lines_(round_up(lines, side.granule)),
        in_all_(runs * lines_),
        pitch_(product.pitch_),
        has_terms_(product.has_own_terms_),
        memory_(in_all_ * (pitch_ + 2) * kFloatBytes) {}

  Quantised from(int64_t run, int64_t line) const {
    return Quantised{memory_.as<uint32_t>(), memory_.as<float>() + in_all_ * pitch_, lines_, pitch_,
                     has_terms_ ? in_all_ : 0}
        .from(run, line);
  }

 private:
  int64_t lines_, in_all_, pitch_;
  bool has_terms_;
  Scratch memory_;
};

// One slab of the depth, whose shared operands fit the last-level cache.
struct Int16Product::Job {
  const Operand &a, &b;
  const Result& c;
  const Store &shared_a, &shared_b;
  int64_t slab;
};

Int16Product::Int16Product(const Sizes& sizes, const Tuning& tuning, const gemm::Int16Routines& routines)
    : routines_(routines),
      a_{Layout::Rows, sizes.rows, routines.tile_rows, std::lcm(routines.tile_rows, routines.lanes)},
      b_{Layout::Panels, sizes.columns, routines.panel_columns, routines.panel_columns},
      depth_(sizes.depth),

      run_(block_size(max(1, depth_), longest_run(sizes, tuning), 2 * routines.lanes)),
      runs_(max(1, ceil_div(depth_, run_))),
      parts_(min(sizes.parts, runs_)),
      pitch_(run_ / 2),
      has_own_terms_(routines.takes_own_terms() && run_ >= tuning.tile_bytes / 128 &&
                     sizes.columns >= b_.tile) {
  cut_into_tasks(tuning);
  cut_into_blocks(tuning, sizes.is_across);
}

// Takes the cut whose last core ends first. Costs count multiplications, for each step of the depth.
void Int16Product::cut_into_tasks(const Tuning& tuning) {
  constexpr double kOfReading = 3, kOfSharing = 6;  // a line, in a task and beforehand
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const auto most_lines = [](const Side& side, int64_t tasks) {
    return round_up(ceil_div(side.lines, tasks), side.tile);
  };
  const double lateness = tuning.cores > 1 ? 0.25 : 0;  // of the slowest core, in tasks
  const auto cost_of = [&](int64_t down, int64_t across) {
    const double rows = real(most_lines(a_, down)), columns = real(most_lines(b_, across));
    const double shared = real(parts_) * real((across > 1 ? a_.lines : 0) + (down > 1 ? b_.lines : 0));
    const double turns = real(ceil_div(parts_ * down * across, tuning.cores)) + lateness;
    return turns * (rows * columns + kOfReading * (rows + columns)) +
           kOfSharing * shared / real(tuning.cores);
  };
  most_tasks_ = tasks_for(real(a_.lines) * real(b_.lines) * real(depth_ + 16), tuning);
  double least = cost_of(1, 1);
  for (int64_t down = 1; down <= ceil_div(most_tasks_, parts_); ++down) {
    for (int64_t across = 1; down * across <= ceil_div(most_tasks_, parts_); ++across) {
      if (down > ceil_div(a_.lines, a_.tile) || across > ceil_div(b_.lines, b_.tile) ||
          cost_of(down, across) >= least)
        continue;
      least = cost_of(down, across);
      a_.tasks = down;
      b_.tasks = across;
    }
  }
  a_.is_shared = b_.tasks > 1;
  b_.is_shared = a_.tasks > 1;
  // A lone task keeps all of A while the columns pass, unless that would leave the cache.
  const bool is_large = a_.lines * pitch_ * kFloatBytes > tuning.block_bytes;
  if (!a_.is_shared && !b_.is_shared && is_large) (a_.lines >= b_.lines ? b_ : a_).is_shared = true;
}

// A block of B stays in the second-level cache while the rows pass, beside the next block's source.
void Int16Product::cut_into_blocks(const Tuning& tuning, bool is_across) {
  const int64_t line_bytes = pitch_ * kFloatBytes, runs_in_part = ceil_div(runs_, parts_);
  const int64_t shared_bytes = ((a_.is_shared ? a_.lines : 0) + (b_.is_shared ? b_.lines : 0)) * line_bytes;
  const int64_t fitting = kSharedBlocks * tuning.block_bytes / max(1, parts_ * shared_bytes);
  slabs_ = ceil_div(runs_in_part, max(1, fitting));
  runs_in_slab_ = ceil_div(runs_in_part, slabs_);

  // Across the lines, a deep block would read memory in short stretches.
  runs_in_block_ =
      is_across ? 1 : block_size(runs_in_slab_, tuning.tile_bytes / (routines_.tile_rows * line_bytes));
  const int64_t lines_in_cache = tuning.block_bytes / (runs_in_block_ * line_bytes);
  const auto block_of = [&](const Side& side, int64_t most) {
    return block_size(ceil_div(side.lines, side.tasks), max(side.tile, most / side.tile * side.tile),
                      side.tile);
  };
  b_.block = block_of(b_, lines_in_cache / 2);
  a_.block = block_of(a_, a_.is_shared ? kRowsAtOnce : lines_in_cache / 4);
  // Or each block of rows would quantise B again.
  if (!b_.is_shared) a_.block = a_.lines;
}

Range Int16Product::runs_of(int64_t part, int64_t slab) const {
  const Range all = portion(runs_, part, parts_);
  return block_from(min(all.end, all.begin + slab * runs_in_slab_), runs_in_slab_, all);
}

Range Int16Product::depths_of(Range runs) const {
  return {min(depth_, runs.begin * run_), min(depth_, runs.end * run_)};
}

void Int16Product::quantise(const Side& side, const Operand& operand, Range lines, Range runs,
                            const Quantised& to) const {
  const bool along = operand.source.is_along_lines;
  // A line's runs are read in turn, as they lie.
  const int64_t step = round_up(along ? 48 : operand.gather ? 128 : length(lines), side.granule);
  const int64_t pitch = spread_pitch((along ? run_ : step) + routines_.lanes);
  const Scratch gathered(operand.gather ? (along ? step : run_) * pitch * kFloatBytes : 0);
  for (int64_t line = lines.begin; line < lines.end; line += step) {
    const Range some = block_from(line, step, lines);
    for (int64_t run = runs.begin; run < runs.end; ++run) {
      const Range depths = depths_of({run, run + 1});
      const Quantised own = to.from(run - runs.begin, line - lines.begin);
      if (!operand.round || !operand.round(some, depths, own)) {
        if (operand.gather) operand.gather(some, depths, {gathered.as<float>(), pitch});
        Source source = operand.gather ? Source{gathered.as<float>(), ElementType::Float32, pitch, along}
                                       : part_of(operand.source, line, depths.begin);
        if (source.sums) source.sums += run * side.lines + line;
        routines_.quantise(source, length(some), length(depths), side.layout, own);
      }
      if (has_own_terms_) routines_.write_own_terms(length(some), length(depths), side.layout, own);
    }
  }
}

void Int16Product::quantise_shared(const Call& call, const Job& job) const {
  const auto share = [&](const Side& side, const Operand& operand, const Store& store) {
    // Each task reads long stretches of memory.
    const int64_t granules = ceil_div(side.lines, side.granule);
    const int64_t run_cuts =
        min(runs_in_slab_, ceil_div(most_tasks_, parts_ * (operand.source.is_along_lines ? granules : 1)));
    const int64_t line_cuts = min(granules, ceil_div(most_tasks_, parts_ * run_cuts));
    call.parallel(parts_ * run_cuts * line_cuts, [&](int64_t task) {
      const int64_t part = task / (run_cuts * line_cuts);
      const Range all = runs_of(part, job.slab),
                  own = portion(length(all), task / line_cuts % run_cuts, run_cuts);
      const Range lines = portion(side.lines, task % line_cuts, line_cuts, side.granule);
      quantise(side, operand, lines, {all.begin + own.begin, all.begin + own.end},
               store.from(part * runs_in_slab_ + own.begin, lines.begin));
    });
  };

  if (a_.is_shared) share(a_, job.a, job.shared_a);
  if (b_.is_shared) share(b_, job.b, job.shared_b);
}

// Columns change fastest, then runs, then rows. After a task's last step, its thread most likely takes the
// next task.
Int16Product::Step Int16Product::after(const Step& step, const Step& task, Range next_part) const {
  const auto rows = [&](int64_t first) { return block_from(first, a_.block, {0, a_.lines}); };
  const auto runs = [&](int64_t first, Range all) { return block_from(first, runs_in_block_, all); };
  const auto columns = [&](int64_t first) { return block_from(first, b_.block, {0, b_.lines}); };
  if (step.columns.end < task.columns.end) return {step.rows, step.runs, columns(step.columns.end)};
  if (step.runs.end < task.runs.end)
    return {step.rows, runs(step.runs.end, task.runs), columns(task.columns.begin)};
  const Range first_runs = runs(task.runs.begin, task.runs);
  if (step.rows.end < task.rows.end) return {rows(step.rows.end), first_runs, columns(task.columns.begin)};
  if (task.columns.end < b_.lines) return {rows(task.rows.begin), first_runs, columns(task.columns.end)};
  if (task.rows.end < a_.lines) return {rows(task.rows.end), first_runs, columns(0)};
  return {rows(0), runs(next_part.begin, next_part), columns(0)};
}

void Int16Product::run_task(const Job& job, int64_t part, Range rows, Range columns) const {
  const Step task = {rows, runs_of(part, job.slab), columns};
  const Range next_part = part + 1 < parts_ ? runs_of(part + 1, job.slab) : Range{};
  const Store own_a(*this, a_, a_.is_shared ? 0 : a_.block, runs_in_block_);
  const Store own_b(*this, b_, b_.is_shared ? 0 : b_.block, runs_in_block_);
  const Scratch offsets(a_.block * int64_t{sizeof(int64_t)});
  auto* const at = offsets.as<int64_t>();
  const auto multiply = [&](const Step& step) {
    const int64_t in_slab = part * runs_in_slab_ + step.runs.begin - task.runs.begin;
    const int64_t last_steps = gemm::steps_for(length(depths_of({step.runs.end - 1, step.runs.end})));
    gemm::Int16Block block = {
        length(step.rows),
        length(step.columns),
        length(step.runs),
        pitch_,
        last_steps,
        a_.is_shared ? job.shared_a.from(in_slab, step.rows.begin) : own_a.from(0, 0),
        b_.is_shared ? job.shared_b.from(in_slab, step.columns.begin) : own_b.from(0, 0),
        {job.c.data + step.columns.begin, at},
        {},
        {}};
    if (!a_.is_shared && step.columns.begin == columns.begin)
      quantise(a_, job.a, step.rows, step.runs, block.a);
    if (!b_.is_shared) quantise(b_, job.b, step.columns, step.runs, block.b);

    const bool is_first = job.slab == 0 && step.runs.begin == task.runs.begin;
    block.addend = sums_so_far(block.c, is_first);
    if (is_first && job.c.addend)
      block.addend = {job.c.addend + step.columns.begin, job.c.adds_bias ? nullptr : at};

    const Step next = after(step, task, next_part);
    if (!a_.is_shared && step.columns.end == columns.end)
      block.upcoming[0] = prefetch_of(job.a, next.rows, depths_of(next.runs));
    if (!b_.is_shared) block.upcoming[1] = prefetch_of(job.b, next.columns, depths_of(next.runs));
    if (!b_.is_shared && job.b.locate) job.b.locate(next.columns, depths_of(next.runs), block.upcoming + 1);
    routines_.multiply(block);
  };
  for (int64_t row = rows.begin; row < rows.end; row += a_.block) {
    const Range some = block_from(row, a_.block, rows);
    if (job.c.locate) job.c.locate(some, at);
    for (int64_t i = 0; !job.c.locate && i < length(some); ++i)
      at[i] = (part * a_.lines + row + i) * job.c.pitch;
    for (int64_t run = task.runs.begin; run < task.runs.end; run += runs_in_block_) {
      for (int64_t column = columns.begin; column < columns.end; column += b_.block) {
        multiply({some, block_from(run, runs_in_block_, task.runs), block_from(column, b_.block, columns)});
      }
    }
  }
}

void Int16Product::run(const Call& call, const Operand& a, const Operand& b, const Result& c) const {
  const Store shared_a(*this, a_, a_.is_shared ? a_.lines : 0, parts_ * runs_in_slab_);
  const Store shared_b(*this, b_, b_.is_shared ? b_.lines : 0, parts_ * runs_in_slab_);
  for (int64_t slab = 0; slab < slabs_; ++slab) {
    const Job job = {a, b, c, shared_a, shared_b, slab};
    quantise_shared(call, job);
    call.parallel(parts_ * a_.tasks * b_.tasks, [&](int64_t task) {
      run_task(job, task / (a_.tasks * b_.tasks),
               portion(a_.lines, task / b_.tasks % a_.tasks, a_.tasks, a_.tile),
               portion(b_.lines, task % b_.tasks, b_.tasks, b_.tile));
    });
  }
}

}  // namespace poolgrad::convolution
