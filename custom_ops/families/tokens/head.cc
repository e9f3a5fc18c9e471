// LinearCrossEntropy's kernel takes a chunk of the rows that count at a time. Other operators do its
// products.
#include "families/tokens/head.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace poolgrad::tokens {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

// W or V, with scales, zeros and codes.
using Weights = std::vector<Operand>;

// A term's product, and the one for its source's gradient.
class Products {
 public:
  Products(const Term& term, const Tuning& tuning)
      : term_(term),
        forward_(term.product, tuning),
        backward_(term.product.with({"transposed", !term.product.given.flag("transposed")}), tuning) {}

  // Copies the listed rows of the source.
  Operand gather(const Call& call, const std::vector<int64_t>& rows, float* to) const {
    const int64_t width = term_.width, count = static_cast<int64_t>(rows.size());
    for (int64_t i = 0; i < count; ++i)
      std::copy_n(call.input<float>(term_.source) + rows[i] * width, width, to + i * width);
    return {{count, width}, to};
  }

  void scatter(const float* from, const std::vector<int64_t>& rows, float* to) const {
    for (size_t i = 0; i < rows.size(); ++i)
      std::copy_n(from + i * term_.width, term_.width, to + rows[i] * term_.width);
  }

  void forward(const Call& call, const Operand& x, const Weights& w, const Operand& addend, float* to) const {
    forward_(call, {x, w[0], addend, w[1], w[2], w[3]}, {to});
  }

  void backward(const Call& call, const Operand& dy, const Weights& w, const Operand& addend,
                float* to) const {
    backward_(call, {dy, w[0], addend, w[1], w[2], w[3]}, {to});
  }

 private:
  Term term_;
  Part forward_, backward_;
};

PartName program(const char* steps, const Integers& operands, int64_t result) {
  return {"Elementwise", {{"steps", steps}, {"operands", operands}, {"results", Integers{result}}}};
}

struct Chunk {
  int64_t count() const { return static_cast<int64_t>(rows.size()); }

  std::vector<int64_t> rows, labels;
  std::vector<float> shares;
};

class Chunks final : public Plan {
 public:
  Chunks(const Head& head, const Tuning& tuning, WriteSoftmax write)
      : head_(head),
        tuning_(tuning),
        write_(write),
        block_(has_a_row_for_each_class(head) && !head.only_scores
                   ? min(head.classes, tuning.block_bytes / 128)
                   : head.classes),
        frozen_(head.frozen, tuning),
        trained_(head.trained, tuning),
        weight_grad_(PartName{"MatrixProductWeightGrad",
                              head.trained.product.given,
                              {ElementType::Float32, ElementType::Float32}}
                         .with({"with_bias", head.shapes[kBias] != absent()}),
                     tuning),
        cross_entropy_({"CrossEntropy"}, tuning),
        cap_(program("Div Tanh Mul", {0, 1, 8, 9, 1}, 10), tuning),
        uncap_(program("Div Mul Mul Sub", {1, 2, 8, 8, 0, 9, 0, 10}, 11), tuning),
        add_(program("Add", {0, 1}, 8), tuning) {}

  bool run(const Call& call) const override {
    const std::vector<int64_t> rows = counted_rows(call);
    const auto count = static_cast<int64_t>(rows.size()), chunks = ceil_div(count, most_rows());
    clear_outputs(call, count);
    double loss = 0;
    for (int64_t i = 0; i < chunks; ++i) {
      Chunk chunk = {{rows.begin() + count * i / chunks, rows.begin() + count * (i + 1) / chunks}, {}, {}};
      for (const int64_t row : chunk.rows) {
        chunk.labels.push_back(call.input<int64_t>(kLabels)[row]);
        chunk.shares.push_back(call.input<float>(kShares)[row]);
      }
      loss += block_ < head_.classes ? by_blocks(call, chunk) : by_whole_rows(call, chunk, i == 0);
    }
    *call.output<float>(kLoss) = static_cast<float>(loss);
    return true;
  }

 private:
  // Whether the logits come from W alone, and its rows and their scales can be taken apart.
  static bool has_a_row_for_each_class(const Head& head) {
    const Attributes& given = head.frozen.product.given;
    return head.trained.width == 0 && head.shapes[kBias] == absent() && given.flag("transposed") &&
           given.integer("block_rows", 1) == 1;
  }

  // Each chunk reads all the weights again, so it needs some rows. For V it also adds up all of dV.
  int64_t most_rows() const {
    if (block_ < head_.classes) return max(1, tuning_.tile_bytes / 24);
    const int64_t fitting = 128 * tuning_.block_bytes / (max(1, head_.classes) * kFloatBytes);
    return max(max(fitting, max(1, tuning_.tile_bytes / 96)), 2 * head_.trained.width);
  }

  void clear_outputs(const Call& call, int64_t count) const {
    const auto clear = [&](Output output, int64_t size) {
      std::fill_n(call.output<float>(output), size, 0.0F);
    };
    if (head_.only_scores) return clear(kHits, head_.rows);
    clear(kDX, head_.rows * head_.frozen.width);
    clear(kDU, head_.rows * head_.trained.width);
    if (count > 0 || head_.trained.width == 0) return;
    clear(kDV, head_.trained.width * head_.classes);
    clear(kDBias, head_.shapes[kBias][0]);
  }

  std::vector<int64_t> counted_rows(const Call& call) const {
    std::vector<int64_t> rows;
    for (int64_t row = 0; row < head_.rows; ++row) {
      if (call.input<float>(kShares)[row] == 0) continue;
      if (const int64_t label = call.input<int64_t>(kLabels)[row]; label < 0 || label >= head_.classes)
        fail("labels holds ", label, " in row ", row, ", which is out of range: expected 0 to ",
             head_.classes - 1);
      rows.push_back(row);
    }
    return rows;
  }

  Operand input(const Call& call, Input i) const { return {head_.shapes[i], call.inputs[i]}; }

  Weights weights(const Call& call, Input first) const {
    return {input(call, first), input(call, kScales), input(call, kZeros), input(call, kCodes)};
  }

  // Calls to_gradient(capped logits), which writes to `logits`, and takes that gradient back through the cap.
  template <class ToGradient>
  void through_cap(const Call& call, const Shape& shape, float* logits, ToGradient to_gradient) const {
    if (head_.softcap == 0) return to_gradient(logits);
    const Scratch capped(shape[0] * shape[1] * kFloatBytes);
    const Operand cap = {{1}, &head_.softcap};
    cap_(call, {{shape, logits}, cap}, {capped.as<float>()});
    to_gradient(capped.as<float>());
    uncap_(call, {{shape, logits}, {shape, capped.as<float>()}, cap}, {logits});
  }

  double by_whole_rows(const Call& call, const Chunk& chunk, bool is_first) const {
    const int64_t count = chunk.count();
    const Scratch scratch(count * (head_.classes + head_.frozen.width + head_.trained.width) * kFloatBytes);
    float *const logits = scratch.as<float>(), *const x = logits + count * head_.classes,
                 *const u = x + count * head_.frozen.width;
    const Operand all = {{count, head_.classes}, logits}, bias = input(call, kBias);
    const bool has_x = head_.frozen.width > 0, has_u = head_.trained.width > 0;
    if (has_x) frozen_.forward(call, frozen_.gather(call, chunk.rows, x), weights(call, kW), bias, logits);
    if (has_u)
      trained_.forward(call, trained_.gather(call, chunk.rows, u), weights(call, kV), has_x ? all : bias,
                       logits);
    std::vector<float> losses(count);
    through_cap(call, all.shape, logits, [&](const float* capped) {
      if (head_.only_scores) mark_hits(call, chunk, capped);
      cross_entropy_(call,
                     {{all.shape, capped}, {{count}, chunk.labels.data()}, {{count}, chunk.shares.data()}},
                     {losses.data(), logits});
    });
    if (has_x && !head_.only_scores) {
      frozen_.backward(call, all, weights(call, kW), {}, x);
      frozen_.scatter(x, chunk.rows, call.output<float>(kDX));
    }
    if (has_u && !head_.only_scores) {
      add_weight_grad(call, all, {{count, head_.trained.width}, u}, is_first);
      trained_.backward(call, all, weights(call, kV), {}, u);
      trained_.scatter(u, chunk.rows, call.output<float>(kDU));
    }
    return std::inner_product(losses.begin(), losses.end(), chunk.shares.begin(), 0.0);
  }

  // The first of equal scores wins, and a row with a NaN has no winner.
  void mark_hits(const Call& call, const Chunk& chunk, const float* logits) const {
    call.parallel(chunk.count(), [&](int64_t i) {
      const float* const row = logits + i * head_.classes;
      const int64_t label = chunk.labels[i];
      int wins = !std::isnan(row[label]);
      for (int64_t j = 0; j < label; ++j) wins &= row[j] < row[label];
      for (int64_t j = label + 1; j < head_.classes; ++j) wins &= row[j] <= row[label];
      call.output<float>(kHits)[chunk.rows[i]] = static_cast<float>(wins);
    });
  }

  void add_weight_grad(const Call& call, const Operand& d_logits, const Operand& u, bool is_first) const {
    float *const dv = call.output<float>(kDV), *const db = call.output<float>(kDBias);
    if (is_first) return weight_grad_(call, {d_logits, u}, {dv, db});
    const Shape all = {head_.trained.width * head_.classes}, &biases = head_.shapes[kBias];
    const Scratch scratch((all[0] + biases[0]) * kFloatBytes);
    auto* const part = scratch.as<float>();
    weight_grad_(call, {d_logits, u}, {part, part + all[0]});
    add_(call, {{all, dv}, {all, part}}, {dv});
    add_(call, {{biases, db}, {biases, part + all[0]}}, {db});
  }

  // W's inputs for `count` classes. place(input, bytes in a row) says where their rows lie.
  template <class Place>
  Weights some_classes(const Call& call, int64_t count, Place place) const {
    Weights some = weights(call, kW);
    for (int i = 0; i < 3; ++i) {
      if (some[i].shape == absent()) continue;
      const int64_t in_row = checked_count("W", some[i].shape) / head_.classes;
      const std::vector<ElementType>& types = head_.frozen.product.types;
      const int64_t size = types.empty() ? kFloatBytes : element_size(types[i == 0 ? 1 : i + 2]);
      some[i] = {{count, in_row}, place(static_cast<const char*>(some[i].data), in_row * size)};
    }
    return some;
  }

  // As attention does with its keys: each block of classes has a softmax of its own, and their weighted means
  // of W are blended. The label stays out of those, or its term would cancel most of them.
  double by_blocks(const Call& call, const Chunk& chunk) const {
    const int64_t count = chunk.count(), width = head_.frozen.width;
    const Scratch scratch(count * (max(block_, count) + 3 * width) * kFloatBytes);
    float *const means = scratch.as<float>(), *const mean = means + count * width,
                 *const logits = mean + 2 * count * width;
    const Operand x = frozen_.gather(call, chunk.rows, mean + count * width);
    std::fill_n(means, count * width, 0.0F);
    std::vector<Softmax> all(count, {-INFINITY, 0}), own(count);
    std::vector<double> labelled(count);
    for (int64_t first = 0; first < head_.classes; first += block_) {
      const int64_t classes = min(block_, head_.classes - first);
      const Weights w =
          some_classes(call, classes, [&](const char* data, int64_t bytes) { return data + first * bytes; });
      const Split split(count, 8 * count * classes, tuning_);
      frozen_.forward(call, x, w, {}, logits);
      through_cap(call, {count, classes}, logits, [&](const float* capped) {
        call.parallel(split.tasks, [&](int64_t task) {
          for (int64_t i = split.of(task).begin; i < split.of(task).end; ++i) {
            const float whole = 1;
            const int64_t label = chunk.labels[i] - first;
            if (label >= 0 && label < classes) labelled[i] = capped[i * classes + label];
            write_({1, classes}, capped + i * classes, &whole, logits + i * classes, &own[i]);
            if (label >= 0 && label < classes) logits[i * classes + label] = 0;
          }
        });
      });
      frozen_.backward(call, {{count, classes}, logits}, w, {}, mean);
      call.parallel(split.tasks, [&](int64_t task) {
        for (int64_t i = split.of(task).begin; i < split.of(task).end; ++i)
          blend(all[i], means + i * width, own[i], mean + i * width);
      });
    }
    double loss = 0;
    std::fill_n(logits, count * count, 0.0F);
    for (int64_t i = 0; i < count; ++i) {
      const double own_loss = all[i].largest - labelled[i] + std::log(all[i].sum);
      const double level = head_.softcap == 0 ? 0 : labelled[i] / head_.softcap;
      loss += own_loss * chunk.shares[i];
      logits[i * count + i] = static_cast<float>(std::expm1(-own_loss) * (1 - level * level));
    }
    frozen_.backward(call, {{count, count}, logits}, label_rows(call, chunk).weights, {x.shape, means},
                     means);
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t j = 0; j < width; ++j) means[i * width + j] *= chunk.shares[i];
    }
    frozen_.scatter(means, chunk.rows, call.output<float>(kDX));
    return loss;
  }

  void blend(Softmax& all, float* means, const Softmax& own, const float* mean) const {
    const double largest = std::max(all.largest, own.largest);
    const double before = all.sum * std::exp(all.largest - largest),
                 added = own.sum * std::exp(own.largest - largest);
    all = {largest, before + added};
    const auto kept = static_cast<float>(before / all.sum), taken = static_cast<float>(added / all.sum);
    for (int64_t i = 0, width = head_.frozen.width; i < width; ++i)
      means[i] = means[i] * kept + mean[i] * taken;
  }

  struct Copies {
    std::vector<std::vector<char>> memory;
    Weights weights;
  };

  Copies label_rows(const Call& call, const Chunk& chunk) const {
    Copies copies;
    copies.weights = some_classes(call, chunk.count(), [&](const char* data, int64_t bytes) {
      std::vector<char>& rows = copies.memory.emplace_back();
      for (const int64_t label : chunk.labels)
        rows.insert(rows.end(), data + label * bytes, data + (label + 1) * bytes);
      return rows.data();
    });
    return copies;
  }

  Head head_;
  Tuning tuning_;
  WriteSoftmax write_;
  int64_t block_;  // classes at a time
  Products frozen_, trained_;
  Part weight_grad_, cross_entropy_, cap_, uncap_, add_;
};

}  // namespace

Plan* plan_head(const Head& head, const Tuning& tuning, WriteSoftmax write) {
  return new Chunks(head, tuning, write);
}

}  // namespace poolgrad::tokens
