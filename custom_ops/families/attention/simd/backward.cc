// FusedAttentionGrad's vector kernel. It works out each block's weights again from the statistics.
#include "families/attention/simd/scores.h"
#include "simd/spans.h"

namespace poolgrad::attention::POOLGRAD_ISA {
namespace {

// A part sums dK and dV by itself. Their number must not depend on the machine, or the bits would.
constexpr int64_t kWantedParts = 8;

// A row of a part's sums holds a key's dK and then its dV, each padded to whole panels.
struct SumWidths {
  explicit SumWidths(const Problem& problem)
      : key(round_up(problem.key_width, kPanel)), value(round_up(problem.value_width, kPanel)) {}

  int64_t both() const { return key + value; }

  int64_t key, value;
};

// What a block of queries brings. dY is divided by the softmax's sum here, which spares the weights that.
struct Queries {
  Queries(const Problem& problem, const Operands& operands, const Call& call, Place place,
          const Scores& scores)
      : widths(problem), rows(kQueryBlock, widths.both() + 16), dy_columns(problem.value_width) {
    for (int64_t query = 0; query < scores.queries(); ++query) {
      const float* const statistics = call.input<float>(7) + 2 * (place.row + query);
      largest[query] = statistics[0];
      if (statistics[1] == 0) {
        std::memset(rows[query], 0, widths.both() * sizeof(float));
        continue;
      }
      const int64_t offset = problem.y.at(place.entry, place.head, place.time + query);
      const float *const dy = call.input<float>(0) + offset, *const y = call.input<float>(6) + offset;
      Floats products{};
      for_each_vector({0, problem.value_width}, [&](auto at) POOLGRAD_INLINED {
        products = multiply_add(at.load(dy), at.load(y), products);
      });
      averages[query] = sum_of_lanes(products) / statistics[1];
      copy_row(operands.q + problem.q.at(place.entry, place.head, place.time + query), problem.key_width,
               problem.scale, rows[query], widths.key);
      copy_row(dy, problem.value_width, operands.mask.factor / statistics[1], rows[query] + widths.key,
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
void weigh(const Problem& problem, const Scores& scores, const Queries& queries, int64_t query, int64_t keys,
           Rows gradients) {
  const Rows column = scores.all().from(0, query);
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

// Adds a block to dK and dV. The keys that only later panels see need only those panels' queries.
void add_to_sums(const Scores& scores, const Queries& queries, const Matrix& gradients, Rows sums) {
  for (int64_t panel = 0, key = 0; panel < scores.panels(); key = scores.live(panel++)) {
    const int64_t first = panel * kPanel;
    for (int64_t column = 0; column < queries.widths.both() && key < scores.live(panel); column += kPanel) {
      const Rows block = column < queries.widths.key ? gradients.all() : scores.all();
      multiply(row_major(block.from(key, first)), queries.rows.from(first, column), scores.live(panel) - key,
               scores.queries() - first, sums.from(key, column), true);
    }
  }
}

void pass_back(const Problem& problem, const Operands& operands, const Call& call, Place place,
               const GroupRows& keys, const GroupRows& values, Rows sums) {
  Scores scores(problem, operands, place);
  const Queries queries(problem, operands, call, place, scores);
  const Matrix gradients(kKeyBlock), dq(problem.key_width);
  dq.clear();
  for (int64_t first_key = 0; first_key < scores.keys_seen(); first_key += kKeyBlock) {
    scores.begin(first_key, queries.largest);
    for (int64_t panel = 0; panel < scores.panels(); ++panel) {
      const int64_t live = scores.live(panel), first = panel * kPanel;
      if (live == 0) continue;
      multiply(row_major(values.from(first_key)), queries.dy_columns.from(0, first), live,
               problem.value_width, gradients.from(0, first), false);
      scores.compute(panel, keys.from(first_key));
      for (int64_t query = first; query < first + kPanel; query += kLanes<float>) {
        weigh(problem, scores, queries, query, live, gradients.from(0, query));
      }
      scores.clear_overwritten(panel, gradients.from(0, first));
      multiply(transposed(keys.from(first_key)), gradients.from(0, first), problem.key_width, live,
               dq.from(0, first), true);
    }
    add_to_sums(scores, queries, gradients, sums.from(first_key, 0));
  }
  const Rows to = {call.output<float>(0) + problem.q.at(place.entry, place.head, place.time), problem.q.time};
  transpose(dq.all(), problem.key_width, scores.queries(), problem.scale, to, problem.key_width);
}

void serve_part(const Problem& problem, const Operands& operands, const Call& call, const Parts& parts,
                int64_t part, Rows sums) {
  const Place group = place_in_group(problem, part / parts.in_group, 0, 0);
  const GroupRows keys(operands.k, problem.k, group, problem.keys, problem.key_width);
  const GroupRows values(operands.v, problem.v, group, problem.keys, problem.value_width);
  std::memset(sums.data, 0, problem.keys * sums.pitch * sizeof(float));
  parts.for_each_block(problem, part,
                       [&](Place place) { pass_back(problem, operands, call, place, keys, values, sums); });
}

// Adds up a group's parts, whose sums follow one another, and writes its dK and dV.
void write_group(const Problem& problem, const Call& call, int64_t unit, int64_t parts, Rows sums) {
  const SumWidths widths(problem);
  const Place at = place_in_group(problem, unit, 0, 0);
  for (int64_t key = 0; key < problem.keys; ++key) {
    for (int64_t part = 1; part < parts; ++part) {
      const float* const more = sums[part * problem.keys + key];
      for (int64_t i = 0; i < widths.both(); i += kLanes<float>)
        store(sums[key] + i, load(sums[key] + i) + load(more + i));
    }
    copy_row(sums[key], problem.key_width, 1, call.output<float>(1) + problem.k.at(at.entry, at.group, key),
             0);
    copy_row(sums[key] + widths.key, problem.value_width, 1,
             call.output<float>(2) + problem.v.at(at.entry, at.group, key), 0);
  }
}

}  // namespace

Plan* blocks_backward(const Problem& problem, const Tuning& tuning) {
  if (problem.keys == 0 || problem.queries == 0 || problem.heads == 0) return nullptr;
  const Parts parts(problem, kWantedParts, tuning);
  return plan_of([=](const Call& call) {
    const Operands operands(problem, call, 1);
    const bool whole = parts.in_group == 1;  // then a task's sums need not outlive it
    const int64_t pitch = SumWidths(problem).both() + 16;
    const Matrix kept(whole ? 0 : parts.split.units * problem.keys, pitch);
    call.parallel(parts.split.tasks, [&](int64_t task) {
      const Matrix own(whole ? problem.keys : 0, pitch);
      for (int64_t part = parts.split.of(task).begin; part < parts.split.of(task).end; ++part) {
        serve_part(problem, operands, call, parts, part,
                   whole ? own.all() : kept.from(part * problem.keys, 0));
        if (whole) write_group(problem, call, part, 1, own.all());
      }
    });
    if (whole) return true;
    call.parallel(problem.batch * problem.groups, [&](int64_t unit) {
      write_group(problem, call, unit, parts.in_group, kept.from(unit * parts.in_group * problem.keys, 0));
    });
    return true;
  });
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
