// The portable kernels of FusedAttention and FusedAttentionGrad, one query at a time in float64.
#include <algorithm>
#include <cmath>
#include <vector>

#include "families/attention/problem.h"

namespace poolgrad::attention {

Operands::Operands(const Problem& problem, const Call& call, int first)
    : q(call.input<float>(first)),
      k(call.input<float>(first + 1)),
      v(call.input<float>(first + 2)),
      bias(problem.has_bias ? call.input<float>(first + 3) : nullptr),
      mask(problem.ratio, call.input<int64_t>(first + 4)) {}

Place place_in_group(const Problem& problem, int64_t unit, int64_t head_in_group, int64_t time) {
  const int64_t entry = unit / problem.groups, group = unit % problem.groups;
  const int64_t head = group * (problem.heads / problem.groups) + head_in_group;
  return {entry, head, group, time, (entry * problem.heads + head) * problem.queries + time};
}

namespace {

using Numbers = std::vector<double>;

double dot(const float* a, const float* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += double{a[i]} * b[i];
  return sum;
}

void add_multiple(double* to, double factor, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

float bias_of(const Problem& problem, const Operands& in, Place at, int64_t key) {
  return in.bias ? in.bias[problem.bias.at(at.entry, at.head, at.time) + key * problem.bias_key_step] : 0;
}

// Of the keys that the query sees. They are rounded to float32, in which a huge bias swallows the product.
Numbers scores_of(const Problem& problem, const Operands& in, Place at) {
  Numbers scores(problem.causal ? min(problem.keys, at.time + 1) : problem.keys);
  for (int64_t key = 0; key < static_cast<int64_t>(scores.size()); ++key) {
    const double product = dot(in.q + problem.q.at(at.entry, at.head, at.time),
                               in.k + problem.k.at(at.entry, at.group, key), problem.key_width);
    const float bias = bias_of(problem, in, at, key);
    scores[key] = problem.overwrites && bias != 0 ? bias : static_cast<float>(problem.scale * product + bias);
  }
  return scores;
}

double dropout_factor(const Problem& problem, const Operands& in, Place at, int64_t key) {
  return in.mask.keeps(at.row * problem.keys + key) ? in.mask.factor : 0;
}

// Calls visit(place) for each query that reads a group.
template <class Visit>
void for_each_query(const Problem& problem, int64_t unit, const Visit& visit) {
  for (int64_t i = 0; i < problem.heads / problem.groups * problem.queries; ++i) {
    visit(place_in_group(problem, unit, i / problem.queries, i % problem.queries));
  }
}

void attend(const Problem& problem, const Operands& in, const Call& call, int64_t unit) {
  for_each_query(problem, unit, [&](Place at) {
    const Numbers scores = scores_of(problem, in, at);
    double largest = -INFINITY, sum = 0;
    for (const double score : scores) largest = std::max(largest, score);
    if (largest == -INFINITY) largest = 0;
    for (const double score : scores) sum += std::exp(score - largest);
    Numbers y(problem.value_width);
    for (int64_t key = 0; key < static_cast<int64_t>(scores.size()) && sum != 0; ++key) {
      const double weight = std::exp(scores[key] - largest) / sum * dropout_factor(problem, in, at, key);
      add_multiple(y.data(), weight, in.v + problem.v.at(at.entry, at.group, key), problem.value_width);
    }
    std::copy(y.begin(), y.end(), call.output<float>(0) + problem.y.at(at.entry, at.head, at.time));
    call.output<float>(1)[2 * at.row] = largest;
    call.output<float>(1)[2 * at.row + 1] = sum;
  });
}

void pass_back(const Problem& problem, const Operands& in, const Call& call, int64_t unit) {
  const int64_t key_width = problem.key_width, value_width = problem.value_width;
  Numbers dk(problem.keys * key_width), dv(problem.keys * value_width);
  for_each_query(problem, unit, [&](Place at) {
    const int64_t q = problem.q.at(at.entry, at.head, at.time), y = problem.y.at(at.entry, at.head, at.time);
    const float* dy = call.input<float>(0) + y;
    const double largest = call.input<float>(7)[2 * at.row], sum = call.input<float>(7)[2 * at.row + 1];
    const double average = dot(dy, call.input<float>(6) + y, value_width);
    const Numbers scores = scores_of(problem, in, at);
    Numbers dq(key_width);
    for (int64_t key = 0; key < static_cast<int64_t>(scores.size()) && sum != 0; ++key) {
      const double weight = std::exp(scores[key] - largest) / sum,
                   kept = dropout_factor(problem, in, at, key);
      const double d_weight = kept * dot(dy, in.v + problem.v.at(at.entry, at.group, key), value_width);
      const bool is_overwritten = problem.overwrites && bias_of(problem, in, at, key) != 0;
      const double d_product = is_overwritten ? 0 : problem.scale * weight * (d_weight - average);
      add_multiple(&dv[key * value_width], weight * kept, dy, value_width);
      add_multiple(&dk[key * key_width], d_product, in.q + q, key_width);
      add_multiple(dq.data(), d_product, in.k + problem.k.at(at.entry, at.group, key), key_width);
    }
    std::copy(dq.begin(), dq.end(), call.output<float>(0) + q);
  });
  const Place at = place_in_group(problem, unit, 0, 0);
  for (int64_t key = 0; key < problem.keys; ++key) {
    std::copy_n(&dk[key * key_width], key_width,
                call.output<float>(1) + problem.k.at(at.entry, at.group, key));
    std::copy_n(&dv[key * value_width], value_width,
                call.output<float>(2) + problem.v.at(at.entry, at.group, key));
  }
}

Plan* plan_groups(const Problem& problem, const Tuning& tuning, int first,
                  void (*serve)(const Problem&, const Operands&, const Call&, int64_t)) {
  const Split split(problem.batch * problem.groups,
                    64 * problem.batch * problem.heads * problem.queries * problem.keys, tuning);
  return plan_of([=](const Call& call) {
    const Operands operands(problem, call, first);
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit)
        serve(problem, operands, call, unit);
    });
    return true;
  });
}

}  // namespace

Plan* general_forward(const Problem& problem, const Tuning& tuning) {
  return plan_groups(problem, tuning, 0, attend);
}
Plan* general_backward(const Problem& problem, const Tuning& tuning) {
  return plan_groups(problem, tuning, 1, pass_back);
}

}  // namespace poolgrad::attention
