#include "families/attention/simd/scores.h"

namespace poolgrad::attention::POOLGRAD_ISA {
namespace {

// As many bytes as an elementwise kernel would move in the same time.
int64_t work_of(const Problem& problem) {
  return 32 * problem.batch * problem.heads * problem.queries * problem.keys;
}

template <class Replacement>
POOLGRAD_INLINE void replace_where_filled(Rows fills, int64_t keys, Rows panel, Replacement replacement) {
  for (int64_t key = 0; key < keys; ++key) {
    for (int64_t query = 0; query < kPanel; query += kLanes<float>) {
      const Floats fill = load(fills[key] + query);
      store(panel[key] + query, fill == 0.0F ? load(panel[key] + query) : replacement(fill));
    }
  }
}

}  // namespace

GroupRows::GroupRows(const float* tensor, const Steps& steps, Place at, int64_t keys, int64_t width)
    : copy_(steps.time == width ? 0 : keys, width),
      rows_{tensor + steps.at(at.entry, at.group, 0), steps.time} {
  if (steps.time == width) return;
  for (int64_t key = 0; key < keys; ++key) copy_row(rows_[key], width, 1, copy_[key], width);
  rows_ = copy_.all();
}

Parts::Parts(const Problem& problem, int64_t wanted, const Tuning& tuning)
    : blocks_in_head(ceil_div(problem.queries, kQueryBlock)),
      blocks_in_group(blocks_in_head * (problem.heads / problem.groups)),
      in_group(min(blocks_in_group, ceil_div(min(wanted, 1 + work_of(problem) / tuning.task_bytes),
                                             problem.batch * problem.groups))),
      split(problem.batch * problem.groups * in_group, work_of(problem), tuning) {}

Scores::Scores(const Problem& problem, const Operands& operands, Place place)
    : problem_(problem),
      operands_(operands),
      place_(place),
      queries_(min(kQueryBlock, problem.queries - place.time)),
      scaled_queries_(problem.key_width),
      scores_(kKeyBlock),
      fills_(problem.overwrites ? kKeyBlock : 0) {
  const ConstRows q = {operands.q + problem.q.at(place.entry, place.head, place.time), problem.q.time};
  transpose(q, queries_, problem.key_width, problem.scale, scaled_queries_.all(), panels() * kPanel);
}

void Scores::load_bias(int64_t keys) const {
  const int64_t key_step = problem_.bias_key_step, columns = panels() * kPanel;
  const ConstRows bias = {
      operands_.bias + problem_.bias.at(place_.entry, place_.head, place_.time) + first_key_ * key_step,
      problem_.bias.time};
  const Rows to = biases();
  if (bias.pitch != 0 && key_step != 0) return transpose(bias, queries_, keys, 1, to, columns, kNoScore);
  for (int64_t key = 0; key < keys; ++key) {
    if (bias.pitch != 0) {
      copy_row(bias.data, queries_, 1, to[key], columns);
      continue;
    }
    const Floats value = splat(bias.data[key * key_step]);
    for (int64_t query = 0; query < columns; query += kLanes<float>) store(to[key] + query, value);
  }
}

// A finite bias rules a key out only beside a far larger score: a row that is all -3.4e38 attends evenly.
bool Scores::is_ruled_out(int64_t key, int64_t panel, const float* largest) const {
  constexpr float kBeyondAnyProduct = 1e35F;
  Floats alive{};
  for (int64_t query = panel * kPanel; query < (panel + 1) * kPanel; query += kLanes<float>) {
    alive = load(biases()[key] + query) <= load(largest + query) - kBeyondAnyProduct ? alive : splat(1.0F);
  }
  return largest_lane(alive) == 0;
}

void Scores::begin(int64_t first_key, const float* largest) {
  first_key_ = first_key;
  const int64_t keys = min(kKeyBlock, keys_seen() - first_key);
  if (operands_.bias) load_bias(keys);
  for (int64_t panel = 0, least = 0; panel < panels(); ++panel) {
    int64_t live = problem_.causal ? min(keys, place_.time + (panel + 1) * kPanel - first_key) : keys;
    while (operands_.bias && live > least && is_ruled_out(live - 1, panel, largest)) --live;
    live_[panel] = least = max(least, live);
  }
}

Rows Scores::compute(int64_t panel, ConstRows keys) const {
  const Rows scores = scores_.from(0, panel * kPanel);
  multiply(row_major(keys), scaled_queries_.from(0, panel * kPanel), live(panel), problem_.key_width, scores,
           operands_.bias != nullptr && !problem_.overwrites);
  if (problem_.overwrites) {
    replace_where_filled(fills_.from(0, panel * kPanel), live(panel), scores,
                         [](Floats fill) { return fill; });
  }
  if (!problem_.causal) return scores;
  const int64_t diagonal = place_.time + panel * kPanel - first_key_;  // the first query's last key
  for (int64_t key = max(0, diagonal + 1); key < live(panel); ++key) {
    for (int64_t query = 0; query < kPanel; query += kLanes<float>) {
      const auto unseen = lane_numbers<int32_t>() < static_cast<int32_t>(key - diagonal - query);
      store(scores[key] + query, unseen ? splat(kNoScore) : load(scores[key] + query));
    }
  }
  return scores;
}

void Scores::clear_overwritten(int64_t panel, Rows gradients) const {
  if (!problem_.overwrites) return;
  replace_where_filled(fills_.from(0, panel * kPanel), live(panel), gradients,
                       [](Floats) { return Floats{}; });
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
