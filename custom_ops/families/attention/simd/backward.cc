// The vector kernel of attention's gradient: how its blocks of queries are shared out.
//
// Each cell of dK, dV and dBias takes the blocks' terms one by one, in a fixed order. With enough groups, a
// task takes whole groups and adds as it goes. Else each block is a task and keeps its terms apart, and they
// are added afterwards. Both ways give the same bits. What is kept apart is kept for one wave of tasks at a
// time.
#include "families/attention/simd/query_block.h"

namespace poolgrad::attention::POOLGRAD_ISA {
namespace {

// Whether several scores share a cell of dBias.
bool sums_bias(const Problem& problem) {
  return problem.trains_bias &&
         problem.bias.count < problem.batch * problem.heads * problem.queries * problem.keys;
}

// A block's rows of scores' gradients, where they are kept for dBias.
int64_t kept_rows(const Problem& problem) {
  return sums_bias(problem) ? min(kQueryBlock, problem.queries) : 0;
}

// How many cores some work is worth.
int64_t cores_for(int64_t bytes, const Tuning& tuning) {
  return min(tuning.cores, 1 + bytes / tuning.task_bytes);
}

// How many tasks that each keep so many bytes make a wave.
int64_t wave_of(int64_t bytes, const Tuning& tuning) {
  return tuning.cores * max(2, 4 * tuning.block_bytes / bytes);
}

Range share_of(int64_t count, int64_t part, int64_t parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

POOLGRAD_INLINE void add_row(const float* from, Range range, float* to) {
  for_each_vector(range, [&](auto at) POOLGRAD_INLINED { at.store(to, at.load(to) + at.load(from)); });
}

// The scores' gradients on their way into dBias, for a wave of blocks.
class BiasGradient {
 public:
  BiasGradient(const Shared& shared, int64_t blocks)
      : problem_(shared.problem),
        call_(shared.call),
        rows_(kept_rows(problem_)),
        kept_(blocks * rows_, problem_.keys) {
    if (rows_ > 0) std::memset(call_.output<float>(3), 0, problem_.bias.count * sizeof(float));
  }

  Rows for_block(int64_t block, Place place) const {
    if (rows_ > 0) return kept_.from(block * rows_, 0);
    return {problem_.trains_bias ? call_.output<float>(3) + problem_.bias.at(place) : nullptr, problem_.keys};
  }

  // A task owns some rows of each block. If the rows share their cells, it owns some keys.
  template <class PlaceOf>
  void add(int64_t blocks, const PlaceOf& place_of, const Tuning& tuning) const {
    if (rows_ == 0) return;
    const Term& bias = problem_.bias;
    const bool by_rows = bias.steps.time != 0;
    const int64_t most = by_rows ? rows_ : bias.key_step == 0 ? 1 : ceil_div(problem_.keys, kInLine<float>);
    const int64_t tasks = min(most, cores_for(blocks * rows_ * problem_.keys * kSize<float>, tuning));
    call_.parallel(tasks, [&](int64_t task) {
      const Range rows = by_rows ? share_of(rows_, task, tasks) : Range{0, rows_};
      const Range keys = by_rows ? Range{0, problem_.keys} : share_of(problem_.keys, task, tasks);
      for (int64_t block = 0; block < blocks; ++block) {
        const Place place = place_of(block);
        const Rows to = {call_.output<float>(3) + bias.at(place), bias.steps.time};
        for (int64_t row = rows.begin; row < min(rows.end, problem_.queries - place.time); ++row) {
          const float* const from = kept_[block * rows_ + row];
          if (bias.key_step != 0) {
            add_row(from, keys, to[row]);
            continue;
          }
          double sum = *to[row];
          for (int64_t key = 0; key < problem_.keys; ++key) sum += from[key];
          *to[row] = static_cast<float>(sum);
        }
      }
    });
  }

 private:
  const Problem& problem_;
  const Call& call_;
  int64_t rows_;
  Matrix kept_;
};

// A group's rows of dK and dV.
struct Results {
  Results(const Shared& shared, Place at)
      : dk{shared.call.output<float>(1) + shared.problem.k.at(at.entry, at.group, 0), shared.problem.k.time},
        dv{shared.call.output<float>(2) + shared.problem.v.at(at.entry, at.group, 0), shared.problem.v.time} {
  }

  Rows dk, dv;
};

void serve_group(const Shared& shared, int64_t unit, const BiasGradient& d_bias, int64_t first_block) {
  const Problem& problem = shared.problem;
  const Place group = place_in_group(problem, unit, 0, 0);
  const GroupRows keys(shared.operands.k, problem.k, group, problem.keys, problem.key_width);
  const GroupRows values(shared.operands.v, problem.v, group, problem.keys, problem.value_width);
  const SumWidths widths(problem);
  const Matrix rows(problem.keys, widths.pitch());
  rows.clear();
  Sums sums = {rows.all(), {0, problem.keys}};
  for (int64_t block = 0; block < blocks_in_group(problem); ++block) {
    const Place place = place_of_block(problem, unit, block);
    pass_back(shared, place, keys.all(), values.all(), sums, d_bias.for_block(first_block + block, place));
  }
  const Results results(shared, group);
  for (int64_t key = 0; key < problem.keys; ++key) {
    copy_row(rows[key], problem.key_width, 1, results.dk[key], 0);
    copy_row(rows[key] + widths.key, problem.value_width, 1, results.dv[key], 0);
  }
}

void by_groups(const Shared& shared, const Tuning& tuning) {
  const Problem& problem = shared.problem;
  const int64_t units = problem.batch * problem.groups, blocks = blocks_in_group(problem);
  const int64_t kept_bytes = blocks * kept_rows(problem) * problem.keys * kSize<float>;
  const int64_t wave = kept_bytes == 0 ? units : min(units, wave_of(kept_bytes, tuning));
  const BiasGradient d_bias(shared, wave * blocks);
  for (int64_t first = 0; first < units; first += wave) {
    const int64_t count = min(wave, units - first);
    const Split split(count, work_of(problem) / units * count, tuning);
    shared.call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t i = split.of(task).begin; i < split.of(task).end; ++i)
        serve_group(shared, first + i, d_bias, i * blocks);
    });
    const auto place_of = [&](int64_t i) { return place_of_block(problem, first + i / blocks, i % blocks); };
    d_bias.add(count * blocks, place_of, tuning);
  }
}

// The blocks go by time first, so that those of a wave see about as many keys.
class ByBlocks {
 public:
  ByBlocks(const Shared& shared, const Tuning& tuning)
      : shared_(shared),
        problem_(shared.problem),
        tuning_(tuning),
        widths_(problem_),
        units_(problem_.batch * problem_.groups),
        blocks_(units_ * blocks_in_group(problem_)),
        wave_(min(blocks_,
                  wave_of(problem_.keys * (widths_.pitch() + kept_rows(problem_)) * kSize<float>, tuning))),
        keys_(units_ * problem_.keys, problem_.key_width),
        values_(units_ * problem_.keys, problem_.value_width),
        rows_(wave_ * problem_.keys, widths_.pitch()),
        sums_(wave_ * kSize<Sums>),
        d_bias_(shared, wave_) {}

  void run() const {
    const Split split(units_ * problem_.keys, 2 * units_ * problem_.keys * widths_.both() * kSize<float>,
                      tuning_);
    shared_.call.parallel(split.tasks, [&](int64_t task) { prepare(split.of(task)); });
    for (int64_t first = 0; first < blocks_; first += wave_) {
      const int64_t count = min(wave_, blocks_ - first);
      // Under a causal mask the last block takes longest.
      shared_.call.parallel(count, [&](int64_t task) { serve(first, count - 1 - task); });
      const int64_t tasks = cores_for(count * problem_.keys * widths_.both() * kSize<float>, tuning_);
      shared_.call.parallel(tasks, [&](int64_t task) { add(first, count, task, tasks); });
      d_bias_.add(count, [&](int64_t i) { return place_of(first + i); }, tuning_);
    }
  }

 private:
  int64_t unit_of(Place place) const { return place.entry * problem_.groups + place.group; }

  Place place_of(int64_t block) const {
    const int64_t heads = problem_.heads / problem_.groups;
    return place_in_group(problem_, block / heads % units_, block % heads,
                          block / heads / units_ * kQueryBlock);
  }

  // Copies rows of K and V, as dK and dV may have their buffers, and clears those.
  void prepare(Range rows) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Place at = place_in_group(problem_, row / problem_.keys, 0, 0);
      const int64_t k = problem_.k.at(at.entry, at.group, row % problem_.keys);
      const int64_t v = problem_.v.at(at.entry, at.group, row % problem_.keys);
      copy_row(shared_.operands.k + k, problem_.key_width, 1, keys_[row], 0);
      copy_row(shared_.operands.v + v, problem_.value_width, 1, values_[row], 0);
      std::memset(shared_.call.output<float>(1) + k, 0, problem_.key_width * sizeof(float));
      std::memset(shared_.call.output<float>(2) + v, 0, problem_.value_width * sizeof(float));
    }
  }

  void serve(int64_t first, int64_t block) const {
    const Place place = place_of(first + block);
    const int64_t row = unit_of(place) * problem_.keys;
    Sums sums = {rows_.from(block * problem_.keys, 0), {}};
    pass_back(shared_, place, keys_.from(row, 0), values_.from(row, 0), sums,
              d_bias_.for_block(block, place));
    sums_.as<Sums>()[block] = sums;
  }

  // Short runs of keys are dealt to the tasks in turn, since a wave may use only some keys.
  void add(int64_t first, int64_t count, int64_t task, int64_t tasks) const {
    constexpr int64_t kRun = 16;
    for (int64_t block = 0; block < count; ++block) {
      const Place place = place_of(first + block);
      const Results results(shared_, place);
      const auto [rows, used] = sums_.as<Sums>()[block];
      for (int64_t run = (task + unit_of(place)) % tasks * kRun; run < used.end; run += tasks * kRun) {
        for (int64_t key = max(run, used.begin); key < min(run + kRun, used.end); ++key) {
          add_row(rows[key], {0, problem_.key_width}, results.dk[key]);
          add_row(rows[key] + widths_.key, {0, problem_.value_width}, results.dv[key]);
        }
      }
    }
  }

  const Shared& shared_;
  const Problem& problem_;
  const Tuning& tuning_;
  SumWidths widths_;
  int64_t units_, blocks_, wave_;
  Matrix keys_, values_, rows_;
  Scratch sums_;
  BiasGradient d_bias_;
};

bool goes_by_groups(const Problem& problem, const Tuning& tuning) {
  const int64_t units = problem.batch * problem.groups, blocks = blocks_in_group(problem);
  if (blocks == 1) return true;
  // If the times share a cell of dBias, the two ways would add to it in different orders.
  if (sums_bias(problem) && problem.bias.steps.time == 0) return false;
  if (blocks * kept_rows(problem) * problem.keys * kSize<float> > 8 * tuning.block_bytes) return false;
  // Going by blocks costs about a fifth more, which is worth it only if more than that would be idle.
  return 5 * units >= 4 * round_up(units, cores_for(work_of(problem), tuning));
}

}  // namespace

Plan* blocks_backward(const Problem& problem, const Tuning& tuning) {
  if (work_of(problem) == 0) return nullptr;
  return plan_of([=](const Call& call) {
    const Shared shared(problem, call, tuning);
    goes_by_groups(problem, tuning) ? by_groups(shared, tuning) : ByBlocks(shared, tuning).run();
    return true;
  });
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
