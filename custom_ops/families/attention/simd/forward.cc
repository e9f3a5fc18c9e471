// Attention's vector kernel. Each query keeps a running maximum, sum and weighted sum of the values,
// which are scaled down whenever a block of keys raises the maximum.
#include "families/attention/simd/scores.h"

namespace poolgrad::attention::POOLGRAD_ISA {
namespace {

// For the queries of a block.
struct Running {
  explicit Running(int64_t value_width) : width(value_width), values(value_width) {
    for (float& each : largest) each = kNoScore;
    values.clear();
  }

  int64_t width;
  Matrix values;
  float largest[kQueryBlock], sums[kQueryBlock] = {};
};

// What is subtracted from the scores. While all of them are -inf, that must not be.
POOLGRAD_INLINE Floats base_of(Floats largest) { return largest == kNoScore ? Floats{} : largest; }

// Turns the scores of a vector of queries into weights.
void weigh(const Problem& problem, const Scores& scores, int64_t query, Running& running) {
  const Range live = scores.live(query / kPanel);
  const int64_t keys = length(live);
  const Rows column = scores.all().from(live.begin, query);
  const Floats before = load(running.largest + query);
  Floats largest = before;
  for (int64_t key = 0; key < keys; ++key) largest = larger(load(column[key]), largest);
  const Floats base = base_of(largest), rescale = exponential(before - base);
  store(running.largest + query, largest);

  Floats sum{};
  for (int64_t key = 0; key < keys; ++key) {
    const Floats weight = exponential(load(column[key]) - base);
    sum += weight;
    store(column[key], weight);
  }
  store(running.sums + query, multiply_add(load(running.sums + query), rescale, sum));

  const Rows values = running.values.from(0, query);
  for (int64_t row = 0, end = running.width; row < end; ++row)
    store(values[row], load(values[row]) * rescale);
  if (problem.ratio == 0) return;
  auto hashes = scores.hashes(query);
  for (int64_t key = 0; key < keys; ++key) store(column[key], keep(hashes.next(), load(column[key])));
}

void write_results(const Problem& problem, const Call& call, Place place, int64_t queries, float factor,
                   Running& running) {
  for (int64_t query = 0; query < queries; query += kLanes<float>) {
    Floats sum = load(running.sums + query);
    if (problem.plain_softmax) sum = sum == 0.0F ? splat(__builtin_nanf("")) : sum;
    store(running.sums + query, sum);
    const Floats share = factor / sum;
    const Rows values = running.values.from(0, query);
    for (int64_t row = 0, end = running.width; row < end; ++row)
      store(values[row], keep(sum != 0.0F, load(values[row]) * share));
    store(running.largest + query, base_of(load(running.largest + query)));
  }
  const Rows y = {call.output<float>(0) + problem.y.at(place.entry, place.head, place.time), problem.y.time};
  transpose(running.values.all(), running.width, queries, 1, y, running.width);
  float* const statistics = call.output<float>(1) + 2 * place.row;
  for (int64_t query = 0; query < queries; ++query) {
    statistics[2 * query] = running.largest[query];
    statistics[2 * query + 1] = running.sums[query];
  }
}

void attend(const Shared& shared, Place place, ConstRows keys, ConstRows values) {
  const Problem& problem = shared.problem;
  Scores scores(shared, place, keys);
  Running running(problem.value_width);
  // A finite mask rules keys out only beside a far larger score, so the blocks that it shows come first.
  const Range seen = scores.keys_seen();
  const int64_t blocks = ceil_div(length(seen), kKeyBlock);
  const int64_t start = (scores.first_key_shown() - seen.begin) / kKeyBlock;
  for (int64_t block = 0; block < blocks; ++block) {
    const int64_t first_key = seen.begin + (start + block) % blocks * kKeyBlock;
    if (!scores.begin(first_key, running.largest)) continue;
    for (int64_t panel = 0; panel < scores.panels(); ++panel) {
      const Range live = scores.live(panel);
      const int64_t first = panel * kPanel;
      if (length(live) == 0) continue;
      scores.compute(panel);
      for (int64_t query = first; query < first + kPanel; query += kL) weigh(problem, scores, query, running);
      multiply(transposed(values.from(first_key + live.begin, 0)), scores.all().from(live.begin, first),
               problem.value_width, length(live), running.values.from(0, first), true);
    }
  }
  write_results(problem, shared.call, place, scores.queries(), shared.operands.dropout.factor, running);
}

// A group's blocks of queries are dealt in turn to its parts, which evens out a causal mask.
void serve_part(const Shared& shared, int64_t unit, int64_t part, int64_t parts) {
  const Problem& problem = shared.problem;
  const Place group = place_in_group(problem, unit, 0, 0);
  const GroupRows keys(shared.operands.k, problem.k, group, problem.keys, problem.key_width);
  const GroupRows values(shared.operands.v, problem.v, group, problem.keys, problem.value_width);
  for (int64_t block = part; block < blocks_in_group(problem); block += parts)
    attend(shared, place_of_block(problem, unit, block), keys.all(), values.all());
}

}  // namespace

Plan* blocks(const Problem& problem, const Tuning& tuning) {
  if (problem.keys == 0) return nullptr;
  const int64_t units = problem.batch * problem.groups;
  const int64_t wanted = min(4 * tuning.cores, 1 + work_of(problem) / tuning.task_bytes);
  const int64_t parts = min(blocks_in_group(problem), ceil_div(wanted, units));
  const Split split(units * parts, work_of(problem), tuning);
  return plan_of([=](const Call& call) {
    const Shared shared(problem, call, tuning);
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t part = split.of(task).begin; part < split.of(task).end; ++part)
        serve_part(shared, part / parts, part % parts, parts);
    });
    return true;
  });
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
