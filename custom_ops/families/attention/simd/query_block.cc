// The weights are worked out again from the statistics.
#include "families/attention/simd/query_block.h"

#include "families/attention/simd/scores.h"

namespace poolgrad::attention::POOLGRAD_ISA {
namespace {

// What a block of queries brings. dY is divided by the softmax's sum here, which spares the weights that.
struct Queries {
  Queries(const Problem& problem, const Operands& operands, const Call& call, Place place,
          const Scores& scores)
      : widths(problem), rows(kQueryBlock, widths.pitch()), dy_columns(problem.value_width) {
    for (int64_t query = 0; query < scores.queries(); ++query) {
      const float* const statistics = call.input<float>(problem.results + 1) + 2 * (place.row + query);
      largest[query] = __builtin_isnan(statistics[1]) ? statistics[1] : statistics[0];
      if (statistics[1] == 0) {
        std::memset(rows[query], 0, widths.both() * sizeof(float));
        continue;
      }
      const int64_t offset = problem.y.at(place.entry, place.head, place.time + query);
      const float *const dy = call.input<float>(0) + offset, *const y =
                                                                 call.input<float>(problem.results) + offset;
      Floats products{};
      for_each_vector({0, problem.value_width}, [&](auto at) POOLGRAD_INLINED {
        products = multiply_add(at.load(dy), at.load(y), products);
      });
      averages[query] = sum_of_lanes(products) / statistics[1];
      copy_row(operands.q + problem.q.at(place.entry, place.head, place.time + query), problem.key_width,
               problem.scale, rows[query], widths.key);
      copy_row(dy, problem.value_width, operands.dropout.factor / statistics[1], rows[query] + widths.key,
               widths.value);
    }
    transpose(rows.from(0, widths.key), scores.queries(), problem.value_width, 1, dy_columns.all(),
              scores.panels() * kPanel);
  }

  SumWidths widths;
  Matrix rows;  // Q and dY, laid out as the sums are
  Matrix dy_columns;
  float largest[kQueryBlock] = {};
  float averages[kQueryBlock] = {};  // of the weights' gradients, by weight
};

// For a vector of queries: turns the scores into weights, and the weights' gradients into the scores'.
void weigh(const Problem& problem, const Scores& scores, const Queries& queries, int64_t query,
           const Matrix& block) {
  const Range live = scores.live(query / kPanel);
  const int64_t keys = length(live);
  const Rows column = scores.all().from(live.begin, query), gradients = block.from(live.begin, query);
  const Floats largest = load(queries.largest + query), average = load(queries.averages + query);
  const auto sweep = [&](auto next_mask) POOLGRAD_INLINED {
    for (int64_t key = 0; key < keys; ++key) {
      const Floats weight = exponential(load(column[key]) - largest);
      const Ints<float> kept = next_mask();
      store(gradients[key], weight * (keep(kept, load(gradients[key])) - average));
      store(column[key], keep(kept, weight));
    }
  };
  if (problem.ratio == 0) return sweep([] { return ~Ints<float>{}; });
  auto hashes = scores.hashes(query);
  sweep([&]() POOLGRAD_INLINED { return hashes.next(); });
}

// Adds a block to dK and dV, in runs of keys that count for the same panels.
void add_to_sums(const Scores& scores, const Queries& queries, const Matrix& gradients, Rows sums) {
  for (int64_t key = 0, next = 0; key < kKeyBlock; key = next) {
    Range rows = {kQueryBlock, 0};
    next = kKeyBlock;
    for (int64_t panel = 0; panel < scores.panels(); ++panel) {
      const Range live = scores.live(panel);
      if (key >= live.end || length(live) == 0) continue;
      next = min(next, key < live.begin ? live.begin : live.end);
      if (key >= live.begin)
        rows = {min(rows.begin, panel * kPanel), min(scores.queries(), (panel + 1) * kPanel)};
    }
    for (int64_t column = 0; column < queries.widths.both() && rows.end > 0; column += kPanel) {
      const Rows block = column < queries.widths.key ? gradients.all() : scores.all();
      multiply(row_major(block.from(key, rows.begin)), queries.rows.from(rows.begin, column), next - key,
               length(rows), sums.from(key, column), true);
    }
  }
}

// The keys come in rising order.
void extend(Sums& sums, Range keys) {
  if (length(sums.used) == 0) sums.used = {keys.begin, keys.begin};
  if (keys.end <= sums.used.end) return;
  std::memset(sums.rows[sums.used.end], 0, (keys.end - sums.used.end) * sums.rows.pitch * sizeof(float));
  sums.used.end = keys.end;
}

}  // namespace

void pass_back(const Shared& shared, Place place, ConstRows keys, ConstRows values, Sums& sums,
               Rows d_scores) {
  const Problem& problem = shared.problem;
  Scores scores(shared, place, keys);
  const Queries queries(problem, shared.operands, shared.call, place, scores);
  const WidthProduct d_weights(values, shared.values, place, queries.dy_columns, problem.value_width);
  d_weights.prepare(scores.panels());
  const Matrix gradients(kKeyBlock), dq(problem.key_width);
  dq.clear();
  if (d_scores.data) std::memset(d_scores.data, 0, scores.queries() * d_scores.pitch * sizeof(float));
  const Range seen = scores.keys_seen();
  for (int64_t first_key = seen.begin; first_key < seen.end; first_key += kKeyBlock) {
    if (!scores.begin(first_key, queries.largest)) continue;
    for (int64_t panel = 0; panel < scores.panels(); ++panel) {
      const int64_t first = panel * kPanel, live = length(scores.live(panel));
      if (live == 0) continue;
      const int64_t key = first_key + scores.live(panel).begin;
      const Rows live_rows = gradients.from(scores.live(panel).begin, first);
      d_weights.multiply_panel(panel, {key, key + live}, live_rows);
      scores.compute(panel);
      for (int64_t query = first; query < first + kPanel; query += kL)
        weigh(problem, scores, queries, query, gradients);
      scores.pass_back(panel, gradients.from(0, first), d_scores);
      multiply(transposed(keys.from(key, 0)), live_rows, problem.key_width, live, dq.from(0, first), true);
    }
    extend(sums, {first_key, min(seen.end, first_key + kKeyBlock)});
    add_to_sums(scores, queries, gradients, sums.rows.from(first_key, 0));
  }
  float* const to = shared.call.output<float>(0) + problem.q.at(place.entry, place.head, place.time);
  transpose(dq.all(), problem.key_width, scores.queries(), problem.scale, {to, problem.q.time},
            problem.key_width);
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
