#include "trainer/stepper.h"

#include <cfloat>
#include <cstring>

namespace poolgrad::trainer {
namespace {

constexpr double kLargestNorm = 1e8;  // the one run refuses larger gradients
constexpr char kNoLoss[] = "the batch has no loss: none of its labels counts";

enum Status { kTaken, kOverflowed, kNotFinite, kWithoutLoss, kOutOfProportion, kNoRate };

void commit(const Graph& graph) {
  for (const auto& [source, target] : graph.copies) target->copy_from(*source);
}

[[noreturn]] void diverge(const std::string& symptom) {
  fail(symptom, ", so the step was not taken; a lower learning rate may help");
}

bool is_not_zero(double number) { return number != 0; }

}  // namespace

Stepper::Stepper(Bundle& bundle, Sessions& sessions)
    : bundle_(bundle),
      sessions_(sessions),
      optimizer_(bundle.facts["optimizer"]),
      averaging_(bundle.graphs.count("average") ? &bundle.graph("average") : nullptr),
      may_join_(bundle.graphs.count("step")) {
  for (const auto& [name, value] : bundle.facts["built_in"].members()) {
    built_in_.emplace_back(&bundle.tensor("state:" + name), value.number());
  }
}

void Stepper::widen_bounds(const Stored& stored, double size) {
  if (stored.role == Stored::Role::Weight) bounds_.weights = std::max(bounds_.weights, size);
  if (stored.role == Stored::Role::Moment) bounds_.moments = std::max(bounds_.moments, size);
}

void Stepper::check_whole() const {
  if (is_torn_) fail("an update broke off, so only some weights may have moved; open the bundle again");
}

std::vector<double> Stepper::divisors(int64_t samples, bool are_needed) {
  const Json& facts = bundle_.facts;
  std::vector<double> all(number("divisors").count(), facts["is_mean"].is_true() ? samples : 1);
  if (bundle_.graphs.count("weigh") && (are_needed || !facts["weighing_runs_the_net"].is_true())) {
    const Graph& weighing = bundle_.graph("weigh");
    sessions_.run(weighing);
    const std::vector<Json>& slots = facts["divisors"].items();
    for (size_t i = 0; i < all.size(); ++i) all[i] = bundle_.tensor(slots.at(i).string()).get();
  }
  return all;
}

double Stepper::step(int64_t samples) {
  const bool is_whole = scalar("accumulate").get() == 1 && scalar("accumulated_steps").get() == 0;
  if (!is_whole && bundle_.facts["has_pairs"].is_true()) {
    fail("the contrastive loss sets each pair against the rest of its batch, so steps cannot be accumulated");
  }
  const std::vector<double> all = divisors(samples, !is_whole);
  if (is_whole && std::none_of(all.begin(), all.end(), is_not_zero)) fail(kNoLoss);
  if (averaging_) sessions_.open(*averaging_);
  if (const auto loss = step_at_once()) return *loss;

  std::vector<std::string> before;  // An overflow lowers the loss scale before the step is sure to count.
  before.reserve(bundle_.scalars.size());
  for (const Stored& each : bundle_.scalars) before.emplace_back(each.tensor->view());
  try {
    const double loss = step_in_stages(all);
    may_join_ = false;
    return loss;
  } catch (...) {
    for (size_t i = 0; i < before.size(); ++i)
      before[i].copy(bundle_.scalars[i].tensor->data, before[i].size());
    throw;
  }
}

std::optional<double> Stepper::step_at_once() {
  if (!may_join_) return std::nullopt;
  const Graph& graph = bundle_.graph("step");
  const double rate = bundle_.tensor("state:learning_rate").get();
  const auto holds = [](const auto& pair) { return pair.first->get() == pair.second; };
  if (std::all_of(built_in_.begin(), built_in_.end(), holds) &&
      optimizer_.after(bounds_, rate, kLargestNorm).are_within(HUGE_VAL)) {
    sessions_.run(graph);
    if (result("steps_next").get() != scalar("steps").get()) {
      commit(graph);
      if (averaging_) advance(*averaging_);
      bounds_ = optimizer_.after(bounds_, rate, result("gradient_norm").get());
      return result("loss").get();
    }
  }
  return std::nullopt;
}

double Stepper::step_in_stages(const std::vector<double>& divisors) {
  const bool has_loss = std::any_of(divisors.begin(), divisors.end(), is_not_zero);
  const Graph& decision = bundle_.graph("decide");
  run_backward(has_loss);
  double norm = decide(divisors);
  while (result("status").get() == kOverflowed) {
    commit(decision);
    run_backward(has_loss);
    norm = decide(divisors);
  }
  refuse_unless_taken();

  Bounds bounds = bounds_;
  const bool updates = result("updates_next").get() != scalar("updates").get();
  const Graph* change = updates    ? prepare_update(norm, bounds)
                        : has_loss ? &bundle_.graph("accumulate")
                                   : nullptr;
  if (change) {
    if (!updates) add_accumulators();
    advance(*change);
  }
  if (updates && averaging_) advance(*averaging_);
  if (has_loss) commit(bundle_.graph("backward"));
  commit(decision);
  bounds_ = bounds;
  return has_loss ? loss_ : NAN;
}

void Stepper::run_backward(bool has_loss) {
  sessions_.drop_results();  // The last try's gradients must go before the next are made.
  loss_ = norm_ = statistics_size_ = 0;
  if (has_loss) {
    sessions_.run(bundle_.graph("backward"));
    loss_ = result("loss").get();
    norm_ = result("gradient_norm").get();
    if (bundle_.facts["has_statistics"].is_true()) statistics_size_ = result("statistics_size").get();
    return;
  }
  // Any finite gradients will do, as their factor is 0.
  for (const Stored& stored : bundle_.state) {
    if (stored.gradient) stored.gradient->become_view_of(*stored.tensor);
  }
}

// Returns the norm of the totals. The graph takes the update for finite, which `prepare_update` then proves.
double Stepper::decide(const std::vector<double>& divisors) {
  const Graph& decision = bundle_.graph("decide");
  Tensor& weighted = number("divisors");
  for (size_t i = 0; i < divisors.size(); ++i) {
    weighted.set(divisors[i], i);
    weighted.set(weighted.get(i) * scalar("batch_weight").get(), i);
  }
  number("loss").set(loss_);
  number("statistics_size").set(statistics_size_);
  number("gradient_norm").set(norm_);
  sessions_.run(decision);
  double norm = result("new_factor").get() * norm_;
  // A total that only goes back into the accumulators need not be measured to be known as finite.
  const bool is_held = result("accumulated_steps_next").get() != 0 && !(norm_ > kLimit);
  if (result("old_factor").get() != 0 && !is_held) {
    sessions_.run(bundle_.graph("norm"));
    norm = result("gradient_norm").get();
  }
  if (norm != norm_) {
    number("gradient_norm").set(norm);
    sessions_.run(decision);
  }
  return norm;
}

void Stepper::refuse_unless_taken() {
  const double status = result("status").get();
  if (status == kNoRate) {
    fail("the schedule has no end, or was a function; for a function, call poolgrad_set_learning_rate");
  }
  if (status == kOutOfProportion) {
    fail("the loss has several means, whose numbers of items are not in proportion, so steps cannot be ",
         "accumulated");
  }
  if (status != kTaken && status != kWithoutLoss) {
    diverge(std::isfinite(loss_) ? "a gradient or a running statistic is not finite"
                                 : "the loss is " + decimal(loss_));
  }
  if (result("steps_next").get() == scalar("steps").get()) fail(kNoLoss);
}

const Graph* Stepper::prepare_update(double norm, Bounds& bounds) {
  Tensor& clipping = result("clipping_factor");
  bounds = optimizer_.after(bounds_, result("rate").get(), clipping.get() * norm);
  std::string source = "fresh";
  if (result("old_factor").get() == 0) {  // Each product that is left out saves a pass over the gradients.
    number("clipping_factor").set(clipping.get() * result("new_factor").get());
    source = number("clipping_factor").get() == 1 ? "clipped" : "total";
  } else {
    number("clipping_factor").set(clipping.get());
  }
  if (!bounds.are_within(bundle_.facts["weight_limit"].number())) {
    const Graph& trial = bundle_.graph(source == "fresh" ? "try-fresh" : "try-total");
    sessions_.run(trial);
    const Tensor& weights = result("weights_size");
    bounds = {weights.get(), trial.outputs.size() > 1 ? result("moments_size").get() : 0};
    const double largest = weights.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE ? DBL_MAX : FLT_MAX;
    if (!(bounds.weights + bounds.moments < largest)) diverge("a weight would no longer be finite");
  }
  return &bundle_.graph("update-" + source);
}

void Stepper::add_accumulators() {
  for (const Stored& stored : bundle_.state) {
    if (!stored.tensor->data) stored.tensor->allocate();
  }
}

void Stepper::advance(const Graph& graph) {
  sessions_.open(graph);
  is_torn_ = true;  // Only a lack of memory can stop the run, but it writes in place.
  sessions_.run(graph);
  commit(graph);
  is_torn_ = false;
}

}  // namespace poolgrad::trainer
