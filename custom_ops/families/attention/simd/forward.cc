// FusedAttention's vector kernel. Each query keeps a running maximum, sum and weighted sum of the values,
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
void weigh(const Problem& problem, const Scores& scores, int64_t query, int64_t keys, Running& running) {
  const Rows column = scores.all().from(0, query);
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
    const Floats sum = load(running.sums + query), share = factor / sum;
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

void attend(const Problem& problem, const Operands& operands, const Call& call, Place place,
            const GroupRows& keys, const GroupRows& values) {
  Scores scores(problem, operands, place);
  Running running(problem.value_width);
  for (int64_t first_key = 0; first_key < scores.keys_seen(); first_key += kKeyBlock) {
    scores.begin(first_key, running.largest);
    for (int64_t panel = 0; panel < scores.panels(); ++panel) {
      const int64_t live = scores.live(panel), first = panel * kPanel;
      if (live == 0) continue;
      const Rows weights = scores.compute(panel, keys.from(first_key));
      for (int64_t query = first; query < first + kPanel; query += kLanes<float>)
        weigh(problem, scores, query, live, running);
      multiply(transposed(values.from(first_key)), weights, problem.value_width, live,
               running.values.from(0, first), true);
    }
  }
  write_results(problem, call, place, scores.queries(), operands.mask.factor, running);
}

}  // namespace

Plan* blocks(const Problem& problem, const Tuning& tuning) {
  if (problem.keys == 0) return nullptr;
  const Parts parts(problem, 4 * tuning.cores, tuning);
  return plan_of([=](const Call& call) {
    const Operands operands(problem, call, 0);
    call.parallel(parts.split.tasks, [&](int64_t task) {
      for (int64_t part = parts.split.of(task).begin; part < parts.split.of(task).end; ++part) {
        const Place group = place_in_group(problem, part / parts.in_group, 0, 0);
        const GroupRows keys(operands.k, problem.k, group, problem.keys, problem.key_width);
        const GroupRows values(operands.v, problem.v, group, problem.keys, problem.value_width);
        parts.for_each_block(problem, part,
                             [&](Place place) { attend(problem, operands, call, place, keys, values); });
      }
    });
    return true;
  });
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
