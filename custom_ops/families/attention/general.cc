// The portable kernels of attention and its gradient, one query at a time in float64.
#include <algorithm>
#include <cmath>
#include <vector>

#include "families/attention/problem.h"

namespace poolgrad::attention {

Operands::Operands(const Problem& problem, const Call& call)
    : q(call.input<float>(problem.first)),
      k(call.input<float>(problem.first + 1)),
      v(call.input<float>(problem.first + 2)),
      bias(problem.bias.count > 0 ? call.input<float>(problem.first + 5) : nullptr),
      mask(problem.mask.count > 0 ? call.input<float>(problem.first + 3) : nullptr),
      dropout(problem.ratio, call.input<int64_t>(problem.first + 4)) {}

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

struct Score {
  int64_t key;
  double value;
  bool has_product, has_bias;
  double slope;  // by the product
};

// Of the keys that the query sees. They are rounded to float32, in which a huge mask swallows the product.
std::vector<Score> scores_of(const Problem& problem, const Operands& in, Place at) {
  std::vector<Score> scores;
  const Range seen = problem.seen_by({at.time, at.time + 1});
  for (int64_t key = seen.begin; key < seen.end; ++key) {
    double value = problem.scale * dot(in.q + problem.q.at(at.entry, at.head, at.time),
                                       in.k + problem.k.at(at.entry, at.group, key), problem.key_width);
    const double level = problem.softcap == 0 ? 0 : std::tanh(value / problem.softcap);
    if (problem.softcap != 0) value = problem.softcap * level;
    const float mask = in.mask ? in.mask[problem.mask.at(at) + key * problem.mask.key_step] : 0;
    const bool has_bias = in.bias && (!problem.overwrites_bias || mask == 0);
    if (has_bias) value += in.bias[problem.bias.at(at) + key * problem.bias.key_step];
    if (problem.overwrites && mask != 0) {
      scores.push_back({key, mask, false, false, 0});
    } else {
      scores.push_back(
          {key, static_cast<float>(value + mask), true, has_bias, problem.scale * (1 - level * level)});
    }
  }
  return scores;
}

double dropout_factor(const Problem& problem, const Operands& in, Place at, int64_t key) {
  return in.dropout.keeps(at.row * problem.keys + key) ? in.dropout.factor : 0;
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
    const std::vector<Score> scores = scores_of(problem, in, at);
    double largest = -INFINITY, sum = 0;
    for (const Score& score : scores) largest = std::max(largest, score.value);
    if (largest == -INFINITY) largest = 0;
    for (const Score& score : scores) sum += std::exp(score.value - largest);
    Numbers y(problem.value_width);
    if (sum == 0 && problem.plain_softmax) y.assign(y.size(), sum = NAN);
    for (const Score& score : scores) {
      if (sum == 0) break;
      const double weight =
          std::exp(score.value - largest) / sum * dropout_factor(problem, in, at, score.key);
      add_multiple(y.data(), weight, in.v + problem.v.at(at.entry, at.group, score.key), problem.value_width);
    }
    std::copy(y.begin(), y.end(), call.output<float>(0) + problem.y.at(at.entry, at.head, at.time));
    call.output<float>(1)[2 * at.row] = largest;
    call.output<float>(1)[2 * at.row + 1] = sum;
  });
}

void pass_back(const Problem& problem, const Operands& in, const Call& call, int64_t unit, Numbers& d_bias) {
  const int64_t key_width = problem.key_width, value_width = problem.value_width;
  Numbers dk(problem.keys * key_width), dv(problem.keys * value_width);
  for_each_query(problem, unit, [&](Place at) {
    const int64_t q = problem.q.at(at.entry, at.head, at.time), y = problem.y.at(at.entry, at.head, at.time);
    const float* dy = call.input<float>(0) + y;
    const float* statistics = call.input<float>(problem.results + 1) + 2 * at.row;
    const double largest = statistics[0], sum = statistics[1];
    const double average = dot(dy, call.input<float>(problem.results) + y, value_width);
    Numbers dq(key_width);
    for (const auto& [key, score, has_product, has_bias, slope] : scores_of(problem, in, at)) {
      if (sum == 0) break;
      const double weight = std::exp(score - largest) / sum, kept = dropout_factor(problem, in, at, key);
      const double d_weight = kept * dot(dy, in.v + problem.v.at(at.entry, at.group, key), value_width);
      const double d_score = has_product ? weight * (d_weight - average) : 0, d_product = d_score * slope;
      if (problem.trains_bias && has_bias)
        d_bias[problem.bias.at(at) + key * problem.bias.key_step] += d_score;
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

Split split_groups(const Problem& problem, const Tuning& tuning) {
  return {problem.batch * problem.groups, 64 * problem.batch * problem.heads * problem.queries * problem.keys,
          tuning};
}

}  // namespace

Plan* general_forward(const Problem& problem, const Tuning& tuning) {
  const Split split = split_groups(problem, tuning);
  return plan_of([=](const Call& call) {
    const Operands operands(problem, call);
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit)
        attend(problem, operands, call, unit);
    });
    return true;
  });
}

// Groups may add to the same cells of dBias, so then one task takes them all.
Plan* general_backward(const Problem& problem, const Tuning& tuning) {
  const Split split =
      problem.trains_bias ? Split(problem.batch * problem.groups, 0, tuning) : split_groups(problem, tuning);
  return plan_of([=](const Call& call) {
    const Operands operands(problem, call);
    Numbers d_bias(problem.trains_bias ? problem.bias.count : 0);
    call.parallel(split.tasks, [&](int64_t task) {
      for (int64_t unit = split.of(task).begin; unit < split.of(task).end; ++unit)
        pass_back(problem, operands, call, unit, d_bias);
    });
    if (problem.trains_bias) std::copy(d_bias.begin(), d_bias.end(), call.output<float>(3));
    return true;
  });
}

}  // namespace poolgrad::attention
