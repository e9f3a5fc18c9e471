// Trials of Recurrence and its gradient.
#include "families/recurrent/problem.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

using recurrent::GradIn;
using recurrent::In;

// Over several steps, rounding would carry the kernels to different sides of a step or a kink.
constexpr const char* kCurves[] = {"Sigmoid",        "Tanh", "Affine", "ScaledTanh", "Softsign",
                                   "Softplus",       "Elu",  "Relu",   "LeakyRelu",  "HardSigmoid",
                                   "ThresholdedRelu"};
constexpr int64_t kSmoothCurves = 6;

void fill_recurrence(const Trial& trial, Tensors& inputs, Random& random) {
  const bool is_forward = trial.is("Recurrence");
  Tensor &r = inputs[is_forward ? In::kR : GradIn::kR],
         &lengths = inputs[is_forward ? In::kLengths : GradIn::kLengths];
  const int64_t time = inputs[is_forward ? In::kX : GradIn::kSums].shape()[0];
  for (int64_t i = 0; i < r.size(); ++i) r.set(i, r.get(i) / static_cast<double>(r.shape()[1]));
  for (int64_t i = 0; i < lengths.size(); ++i)
    lengths.at<int64_t>(i) = static_cast<int64_t>(random()) % (time + 1);
  if (trial.stray && lengths.size() > 0)
    lengths.at<int64_t>(lengths.size() - 1) = random() % 2 == 0 ? -1 : time + 1;
}

void draw_recurrence(Choices& choices, Trial& trial) {
  constexpr const char* kCells[] = {"rnn", "gru", "lstm"};
  constexpr int64_t kGates[] = {1, 3, 4};
  const bool is_forward = trial.is("Recurrence");
  const int64_t cell = choices.between(0, 2), time = choices.between(0, 4), batch = choices.between(1, 13);
  const int64_t hidden = choices.between(1, choices.one_in(3) ? 70 : 12);
  Shape x = {time, batch, kGates[cell] * hidden};
  sometimes_spoil(choices, trial, x);
  trial.set({"cell", kCells[cell]});
  trial.set({"reverse", choices.one_in(2) ? 1 : 0});
  trial.set({"input_forget", choices.one_in(4) ? 1 : 0});
  trial.set({"clip", choices.one_in(4) ? 0.7F : 0.0F});
  for (const std::string role : {"f", "g", "h"}) {
    if (choices.one_in(2)) continue;
    const bool takes_any = is_forward ? time < 2 && cell == 0 : role != "h";
    trial.set(
        {role.c_str(), kCurves[choices.between(0, takes_any ? std::size(kCurves) - 1 : kSmoothCurves - 1)]});
    trial.set({(role + "_alpha").c_str(), 0.3F});
    trial.set({(role + "_beta").c_str(), 0.6F});
  }

  const auto maybe = [&](bool allowed, const Shape& shape) {
    return allowed && choices.one_in(2) ? shape : absent();
  };
  const Shape r = {kGates[cell] * hidden, hidden}, steps = {time, batch, hidden};
  const Shape v = maybe(cell > 0, {3 * hidden}), lengths = maybe(true, {batch});
  const Shape h = maybe(true, {batch, hidden}), c = maybe(cell == 2, {batch, hidden});
  trial.inputs.shapes =
      is_forward ? Shapes{x, r, v, lengths, h, c}
                 : Shapes{maybe(true, steps), h, c, r, v, lengths, x, steps, cell > 0 ? steps : absent()};
  if (trial.values == Values::NonFinite) trial.values = Values::Spread;
  trial.cost = static_cast<double>(time * batch * r[0] * hidden);
  trial.term_size = 0.1;
  trial.fill = fill_recurrence;
}

[[maybe_unused]] const bool kRegistered = register_drawer({"Recurrence", "RecurrenceGrad"}, draw_recurrence);

}  // namespace
}  // namespace poolgrad::test
