#include "families/attention/simd/scores.h"

#include "simd/tanh.h"

namespace poolgrad::attention::POOLGRAD_ISA {
namespace {

// With inf for NaN, which a maximum would lose.
POOLGRAD_INLINE Floats size_of(Floats x) { return smaller(magnitude(x), splat(-kNoScore)); }

float least_of(const float* numbers, int64_t count) {
  float least = numbers[0];
  for (int64_t i = 1; i < count && !__builtin_isnan(least); ++i)
    least = least <= numbers[i] ? least : numbers[i];
  return least;
}

// Calls visit(key, query) for each vector in some rows of a panel.
template <class Visit>
POOLGRAD_INLINE void for_each_in_panel(Range keys, Visit visit) {
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    POOLGRAD_UNROLL
    for (int64_t query = 0; query < kPanel; query += kL) visit(key, query);
  }
}

}  // namespace

Scores::Scores(const Shared& shared, Place place, ConstRows keys)
    : problem_(shared.problem),
      operands_(shared.operands),
      place_(place),
      keys_(keys),
      queries_(min(kQueryBlock, problem_.queries - place.time)),
      scaled_queries_(problem_.key_width),
      scores_(kKeyBlock),
      product_(keys, shared.keys, place, scaled_queries_, problem_.key_width),
      slopes_(problem_.softcap == 0 ? 0 : kKeyBlock, kPanel),
      spare_(problem_.overwrites_bias ? kKeyBlock : 0, kPanel) {
  const ConstRows q = {operands_.q + problem_.q.at(place.entry, place.head, place.time), problem_.q.time};
  transpose(q, queries_, problem_.key_width, problem_.scale, scaled_queries_.all(), panels() * kPanel);
  product_.prepare(panels());
  for (int64_t panel = 0; panel < panels(); ++panel, place.time += kPanel) {
    biases_[panel] = shared.bias.at(place);
    masks_[panel] = shared.mask.at(place);
  }
}

// No score of a vector of keys is higher, if no product is larger. Rounding keeps the order of sums.
Floats Scores::highest(int64_t panel, int64_t key, float product) const {
  const Floats mask = masks_[panel].top(key);
  if (problem_.overwrites) return mask < 0.0F ? mask : splat(-kNoScore);
  const Floats bias = biases_[panel].top(key);
  if (problem_.overwrites_bias) return product + (mask < 0.0F ? mask : larger(bias, mask));
  return product + bias + mask;
}

int64_t Scores::first_key_shown() const {
  constexpr float kHiding = -1e3F;
  for (int64_t key = keys_seen().begin; key < keys_seen().end; key += kL) {
    if (largest_lane(highest(0, key, 0)) > kHiding) return key;
  }
  return keys_seen().begin;
}

// Takes from both ends the keys whose weights are exactly 0, and returns whether there were any.
bool Scores::trim(int64_t panel, Range& keys, float least, float product) const {
  const auto is_ruled_out = [&](int64_t key) {
    const float top = largest_lane(smaller(highest(panel, first_key_ + key, product), splat(-kNoScore)));
    return top - least < kLeastExponent || (top == kNoScore && least == kNoScore);
  };
  const int64_t before = length(keys);
  while (length(keys) > 0 && is_ruled_out(keys.begin)) keys.begin = min(keys.end, keys.begin + kL);
  while (length(keys) > kL && is_ruled_out(keys.end - kL)) keys.end -= kL;
  return length(keys) < before;
}

// A bound on the block's products, which the cap can only shrink.
float Scores::largest_product(int64_t keys) {
  if (query_size_ < 0) {
    Floats most{};
    for (int64_t query = 0; query < queries_; query += kL) {
      Floats sum{};
      for (int64_t i = 0; i < problem_.key_width; ++i) sum += magnitude(load(scaled_queries_[i] + query));
      most = larger(size_of(sum), most);
    }
    query_size_ = largest_lane(most);
  }
  Floats most{};
  for (int64_t key = first_key_; key < first_key_ + keys; ++key) {
    Floats row{};
    for_each_vector({0, problem_.key_width},
                    [&](auto at) POOLGRAD_INLINED { row = larger(size_of(at.load(keys_[key])), row); });
    most = larger(row, most);
  }
  return 2 * query_size_ * largest_lane(most);  // twice, for the rounding
}

bool Scores::begin(int64_t first_key, const float* largest) {
  first_key_ = first_key;
  const int64_t keys = min(kKeyBlock, keys_seen().end - first_key);
  float product = problem_.overwrites ? 0 : -1;  // found only if the terms alone would rule a key out
  for (int64_t panel = 0; panel < panels(); ++panel) {
    const int64_t first = panel * kPanel, count = min(kPanel, queries_ - first);
    const Range seen = problem_.seen_by({place_.time + first, place_.time + first + count});
    Range& live = live_[panel];
    live.end = max(0, min(keys, seen.end - first_key));
    live.begin = min(live.end, max(0, seen.begin - first_key));
    if (operands_.bias || operands_.mask) {
      const float least = least_of(largest + first, count);
      if (Range trial = live; product < 0 && trim(panel, trial, least, 0)) product = largest_product(keys);
      if (product >= 0) trim(panel, live, least, product);
    }
    if (length(live) == 0) live = {keys, 0};
  }
  for (int64_t panel = 1; panel < panels(); ++panel)
    live_[panel].end = max(live_[panel].end, live_[panel - 1].end);
  for (int64_t panel = panels() - 2; panel >= 0; --panel)
    live_[panel].begin = min(live_[panel].begin, live_[panel + 1].begin);
  bool counts = false;
  for (int64_t panel = 0; panel < panels(); ++panel) {
    live_[panel].begin = min(live_[panel].begin, live_[panel].end);
    counts |= length(live_[panel]) > 0;
  }
  return counts;
}

void Scores::cap(Rows scores, Range keys) const {
  const float cap = problem_.softcap, inverse = 1 / cap;
  const Rows slopes = slopes_.all();
  for_each_in_panel(keys, [&](int64_t key, int64_t query) POOLGRAD_INLINED {
    const Floats level = hyperbolic_tangent(load(scores[key] + query) * inverse);
    store(scores[key] + query, level * cap);
    store(slopes[key] + query, multiply_add(-level, level, splat(1.0F)));
  });
}

void Scores::add_terms(int64_t panel) const {
  const Range keys = live(panel);
  const Rows scores = scores_.from(0, panel * kPanel), both = spare_.all();
  const PanelTerm bias = biases_[panel].from(first_key_), mask = masks_[panel].from(first_key_);
  if (!problem_.overwrites_bias || mask.is_zero(keys)) {
    bias.add_to(scores, keys);
    return problem_.overwrites ? mask.overwrite(scores, keys) : mask.add_to(scores, keys);
  }
  spare_.clear();
  bias.add_to(both, keys);
  mask.overwrite(both, keys);
  for_each_in_panel(keys, [&](int64_t key, int64_t query) POOLGRAD_INLINED {
    store(scores[key] + query, load(scores[key] + query) + load(both[key] + query));
  });
}

void Scores::hide_beyond_window(int64_t panel) const {
  const Range keys = live(panel);
  for (int64_t query = panel * kPanel; query < (panel + 1) * kPanel; query += kL) {
    const Rows column = scores_.from(0, query);
    const int64_t own = place_.time + query - first_key_;  // the first lane's place among the block's keys
    const int64_t first = own - problem_.behind, last = own + problem_.ahead;  // of its keys
    for (int64_t key = max(keys.begin, last + 1); key < keys.end; ++key) {
      const auto unseen = lane_numbers<int32_t>() < static_cast<int32_t>(min(kL, key - last));
      store(column[key], unseen ? splat(kNoScore) : load(column[key]));
    }
    for (int64_t key = keys.begin; key < min(keys.end, first + kL - 1); ++key) {
      const auto unseen = lane_numbers<int32_t>() > static_cast<int32_t>(max(-1, key - first));
      store(column[key], unseen ? splat(kNoScore) : load(column[key]));
    }
  }
}

void Scores::compute(int64_t panel) const {
  const Range keys = live(panel);
  const Rows scores = scores_.from(0, panel * kPanel);
  product_.multiply_panel(panel, {first_key_ + keys.begin, first_key_ + keys.end},
                          scores.from(keys.begin, 0));
  if (problem_.softcap != 0) cap(scores, keys);
  add_terms(panel);
  hide_beyond_window(panel);
}

void Scores::pass_back(int64_t panel, Rows gradients, Rows d_bias) const {
  const Range keys = live(panel);
  const PanelTerm mask = masks_[panel].from(first_key_);
  if (problem_.overwrites) mask.clear(gradients, keys);
  if (d_bias.data) {
    Rows shown = gradients;
    if (problem_.overwrites_bias && !mask.is_zero(keys)) {
      shown = spare_.all();
      for_each_in_panel(keys, [&](int64_t key, int64_t query) POOLGRAD_INLINED {
        store(shown[key] + query, load(gradients[key] + query));
      });
      mask.clear(shown, keys);
    }
    transpose(shown.from(keys.begin, 0), length(keys), min(kPanel, queries_ - panel * kPanel), 1,
              d_bias.from(panel * kPanel, first_key_ + keys.begin), length(keys));
  }
  if (problem_.softcap == 0) return;
  const Rows slopes = slopes_.all();
  for_each_in_panel(keys, [&](int64_t key, int64_t query) POOLGRAD_INLINED {
    store(gradients[key] + query, load(gradients[key] + query) * load(slopes[key] + query));
  });
}

}  // namespace poolgrad::attention::POOLGRAD_ISA
