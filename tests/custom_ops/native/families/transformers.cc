// Trials of dropout, attention, the cross-entropy and the embedding's gradient.
#include <cfloat>
#include <cmath>

#include "families/dropout/mask.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

constexpr float kRatios[] = {0, 0, 0.1F, 0.5F};

// From `low` up to `end`, but for one stray.
void fill_integers(Tensor& tensor, int64_t low, int64_t end, bool stray, Random& random) {
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.at<int64_t>(i) = low + static_cast<int64_t>(random()) % max(1, end - low);
  const int64_t strays[] = {low - 1, end, INT64_MIN, INT64_MAX};
  if (stray && tensor.size() > 0)
    tensor.at<int64_t>(static_cast<int64_t>(random()) % tensor.size()) = strays[random() % 4];
}

void fill_key(Tensor& key, bool stray, Random& random) {
  fill_integers(key, random() % 4 == 0 ? dropout::kPrime - 2 : 0, dropout::kPrime, stray, random);
}

void draw_dropout(Choices& choices, Trial& trial) {
  trial.set({"ratio", choices.pick(kRatios)});
  Shape x(choices.between(0, 3));
  for (int64_t& size : x) size = choices.between(1, 24);
  sometimes_spoil(choices, trial, x);
  trial.inputs.shapes = {x, {4}, choices.one_in(2) ? x : absent()};
  trial.tolerance = 0;
  trial.fill = [](const Trial& drawn, Tensors& inputs, Random& random) {
    fill_key(inputs[1], drawn.stray, random);
  };
}

bool is_gradient(const Trial& trial) {
  return trial.is("FusedAttentionGrad") || trial.is("BiasedAttentionGrad");
}
bool is_biased(const Trial& trial) { return trial.is("BiasedAttention") || trial.is("BiasedAttentionGrad"); }

// Rules out the later keys, the earlier ones, a triangle, a scattering or all but a band.
void fill_bias(Tensor& bias, bool overwrites, Random& random) {
  if (bias.size() == 0) return;
  const int64_t keys = bias.shape()[3], edge = static_cast<int64_t>(random()) % keys,
                pattern = static_cast<int64_t>(random() % 5);
  const double nothing = random() % 2 == 0 ? -INFINITY : -FLT_MAX;
  for (int64_t i = 0; i < bias.size(); ++i) {
    const int64_t key = i % keys, query = i / keys % bias.shape()[2];
    const bool hidden[] = {key > edge,
                           key<edge, key >= query, random() % 3 == 0, std::abs(key - query)> edge};
    if (overwrites && random() % 8 != 0) bias.set(i, 0);
    if (hidden[pattern]) bias.set(i, nothing);
  }
}

// The gradient gets the forward pass's true results, but for a Y that keeps the gradients from cancelling.
void fill_attention(const Trial& trial, Tensors& inputs, Random& random) {
  const int first = is_gradient(trial) ? 1 : 0, count = is_biased(trial) ? 6 : 5;
  const bool overwrites =
      trial.attributes.flag("overwrites") || (is_biased(trial) && trial.attributes.flag("overwrites_bias"));
  fill_bias(inputs[first + 3], overwrites, random);
  if (is_biased(trial) && random() % 4 == 0) fill_bias(inputs[first + 5], false, random);
  fill_key(inputs[first + 4], false, random);
  if (first == 1) {
    Trial forward(operator_named(is_biased(trial) ? "BiasedAttention" : "FusedAttention"),
                  ElementType::Float32);
    forward.attributes = trial.attributes;
    Tensors operands;
    for (int i = 0; i < count; ++i) {
      forward.inputs.shapes[i] = inputs[i + 1].shape();
      operands.emplace_back(inputs[i + 1].type(), inputs[i + 1].shape(), inputs[i + 1].values());
    }
    inputs[count + 2] = std::move(run_general(forward, operands)[1]);
  }
  if (trial.stray && random() % 4 == 0) fill_key(inputs[first + 4], true, random);
}

void draw_attention(Choices& choices, Trial& trial) {
  const bool time_first = choices.one_in(2), is_long = choices.one_in(3);
  trial.set({"time_first", time_first ? 1 : 0});
  trial.set({"causal", choices.one_in(2) ? 1 : 0});
  trial.set({"overwrites", choices.one_in(3) ? 1 : 0});
  if (is_biased(trial))
    trial.set({"overwrites_bias", !trial.attributes.flag("overwrites") && choices.one_in(3) ? 1 : 0});
  if (trial.is("BiasedAttentionGrad")) trial.set({"frozen_bias", choices.one_in(6) ? 1 : 0});
  for (const char* side : {"left_window_size", "right_window_size"})
    trial.set({side, choices.one_in(3) ? static_cast<int>(choices.between(0, 120)) : -1});
  const int64_t longest = is_long ? 210 : 40, widest = is_long ? 9 : 36;
  Shape sizes = {choices.between(1, is_long ? 1 : 2), choices.between(1, 2),      choices.between(0, longest),
                 choices.between(0, longest),         choices.between(2, widest), choices.between(2, widest)};
  if (choices.one_in(5)) {
    sizes[4] += 30;  // Narrow heads stay in float32.
    sizes[5] += 30;
    trial.set({"precision", "mixed"});
    trial.tolerance = 5e-3;  // The gradient meets rounded scores with exact statistics.
  }
  sometimes_spoil(choices, trial, sizes);
  // A huge scale would make the weights hang on the last bit of each score.
  trial.set({"scale", choices.one_in(2) ? 1.0F : -0.3F});
  trial.set({"softcap", choices.one_in(3) ? 1.5F : 0.0F});
  // Which keys' gradients a row of NaN reaches depends on the blocks.
  trial.set({"plain_softmax", !is_gradient(trial) && choices.one_in(3) ? 1 : 0});
  if (trial.attributes.real("ratio") == 0) trial.set({"ratio", choices.pick(kRatios)});

  const int64_t batch = sizes[0], groups = sizes[1], queries = sizes[2], keys = sizes[3];
  const int64_t heads = checked_count("the heads", {groups, choices.between(1, 3)});
  const auto laid_out = [&](int64_t count, int64_t time, int64_t width) {
    return time_first ? Shape{batch, time, count, width} : Shape{batch, count, time, width};
  };
  const Shape scores = {batch, heads, queries, keys};
  trial.cost = 8 * static_cast<double>(checked_count("the scores", scores));
  const auto term = [&](int64_t odds_of_none) {
    Shape shape = scores;
    for (int64_t& size : shape) size = choices.one_in(3) ? 1 : size;
    return choices.one_in(odds_of_none) ? absent() : shape;
  };
  const int64_t value_width = choices.one_in(2) ? sizes[4] : sizes[5];
  Shapes& shapes = trial.inputs.shapes;
  shapes = {laid_out(heads, queries, sizes[4]),
            laid_out(groups, keys, sizes[4]),
            laid_out(groups, keys, value_width),
            term(3),
            {4}};
  if (is_biased(trial)) shapes.push_back(term(8));
  if (is_gradient(trial)) {
    const Shape y = laid_out(heads, queries, value_width);
    shapes.insert(shapes.begin(), y);
    shapes.insert(shapes.end(), {y, {batch, heads, queries, 2}});
  }
  // Whether a NaN behind a mask reaches a result depends on the blocks.
  if (trial.values == Values::NonFinite) trial.values = Values::Spread;
  // The terms of a bias for whole rows all but cancel.
  const bool has_row_bias = trial.is("BiasedAttentionGrad") && shapes[6].back() == 1;
  trial.term_size = has_row_bias ? 2 : 0.1;
  trial.fill = fill_attention;
}

void draw_cross_entropy(Choices& choices, Trial& trial) {
  Shape logits = {choices.between(0, 9), choices.between(2, 40) * (choices.one_in(4) ? 41 : 1)};
  sometimes_spoil(choices, trial, logits);
  trial.inputs.shapes = {logits, {logits[0]}, {logits[0]}};
  trial.fill = [](const Trial& drawn, Tensors& inputs, Random& random) {
    const int64_t classes = inputs[0].shape()[1];
    fill_integers(inputs[1], 0, classes, drawn.stray, random);
    draw_values(inputs[2], Values::Ties, random);
    for (int64_t row = 0; row < inputs[2].size() && classes == 0; ++row) inputs[2].set(row, 0);
  };
}

void draw_embedding(Choices& choices, Trial& trial) {
  Shape table = {choices.between(1, 60), choices.between(1, 9) * (choices.one_in(2) ? 16 : 3)},
        indices(choices.between(0, 2));
  for (int64_t& size : indices) size = choices.between(0, 12);
  sometimes_spoil(choices, trial, table);
  trial.inputs.shapes = {indices, indices, {}};
  trial.inputs.shapes[0].push_back(table[1]);
  trial.set_sizes(2, table);
  trial.tolerance = 0;
  trial.fill = [](const Trial& drawn, Tensors& inputs, Random& random) {
    const int64_t rows = drawn.inputs.sizes[2][0];
    fill_integers(inputs[1], -rows, rows, drawn.stray, random);
  };
}

[[maybe_unused]] const bool kRegistered =
    register_drawer({"SeededDropout"}, draw_dropout) &&
    register_drawer({"FusedAttention", "FusedAttentionGrad", "BiasedAttention", "BiasedAttentionGrad"},
                    draw_attention) &&
    register_drawer({"CrossEntropy"}, draw_cross_entropy) &&
    register_drawer({"EmbeddingGrad", "SparseEmbeddingGrad"}, draw_embedding);

}  // namespace
}  // namespace poolgrad::test
