#include <algorithm>
#include <limits>
#include <map>

#include "core/window.h"
#include "trial.h"

namespace poolgrad::test {
namespace {

constexpr int64_t kExtremes[] = {
    0,         -1,       255, 256, 65536, kMaxAttribute, kMaxAttribute + 1, int64_t{1} << 32, kMaxElements,
    INT64_MAX, INT64_MIN};

std::map<std::string, Drawer>& drawers() {
  static std::map<std::string, Drawer> all;
  return all;
}

// By name, so that a seed means the same trial whatever the order of linking.
// The definitions of one name stay in the order of their file.
const Operator& pick_operator(Choices& choices) {
  static const std::vector<const Operator*> sorted = [] {
    std::vector<const Operator*> all;
    for (const Operator& op : operators()) all.push_back(&op);
    const auto key = [](const Operator* op) { return std::pair(text(op->name), op); };
    std::sort(all.begin(), all.end(), [&](auto* a, auto* b) { return key(a) < key(b); });
    return all;
  }();
  return *choices.pick(sorted);
}

void draw_by_default(Choices& choices, Trial& trial) {
  Shape shape(choices.between(1, 4));
  for (int64_t& size : shape) size = choices.between(1, 6);
  shape.back() = choices.between(1, 70);
  sometimes_spoil(choices, trial, shape);
  const Shapes others = {{}, {0}, {shape.back()}};
  const bool alike = choices.one_in(3);
  for (int i = 0; i < static_cast<int>(trial.op->inputs.size()); ++i) {
    trial.inputs.shapes[i] = alike || choices.one_in(2) ? shape : choices.pick(others);
    if (trial.op->inputs[i].holds_sizes) trial.set_sizes(i, shape);
  }
}

// Puts an extreme value in one place, or makes the list too long.
void spoil(Choices& choices, Integers& list) {
  const int64_t extreme = choices.pick(kExtremes);
  if (list.empty() || choices.one_in(16)) {
    list.push_back(extreme);
  } else {
    choices.pick(list) = extreme;
  }
}

}  // namespace

Trial::Trial(const Operator& op, ElementType type)
    : op(&op), attributes(op.attributes), inputs{type, Shapes(op.inputs.size()), Shapes(op.inputs.size())} {}

void Trial::set(const Attribute& attribute) {
  if (!attributes.find(attribute.name)) disagree(*this, "no attribute is called " + attribute.name);
  attributes[attributes.find(attribute.name) - attributes.data()] = attribute;
}

void Trial::set_sizes(int input, const Shape& sizes) {
  inputs.shapes[input] = {rank_of(sizes)};
  inputs.sizes[input] = sizes;
}

bool register_drawer(std::initializer_list<const char*> ops, Drawer drawer) {
  for (const char* name : ops) drawers()[name] = drawer;
  return true;
}

void sometimes_spoil(Choices& choices, Trial& trial, Shape& shape) {
  if (!choices.one_in(8)) return;
  for (int64_t left = choices.between(1, 3); left > 0; --left) {
    auto* value =
        trial.attributes.empty() || choices.one_in(3) ? nullptr : &choices.pick(trial.attributes).value;
    if (auto* number = std::get_if<int64_t>(value)) {
      *number = choices.pick(kExtremes);
    } else if (auto* real = std::get_if<float>(value)) {
      *real = static_cast<float>(choices.pick(kExtremes));
    } else if (auto* list = std::get_if<Integers>(value)) {
      spoil(choices, *list);
    } else if (!shape.empty()) {
      choices.pick(shape) = choices.pick(kExtremes);
    }
  }
}

const Operator& operator_named(const std::string& name) {
  for (const Operator& op : operators()) {
    if (name == op.name) return op;
  }
  throw std::logic_error("no operator is called " + name);
}

std::optional<Trial> draw_trial(Choices& choices) {
  const Operator& op = pick_operator(choices);
  Trial trial(op, choices.pick(op.types));
  trial.values = static_cast<Values>(choices.between(0, static_cast<int>(Values::NonFinite)));
  trial.seed = choices.between(0, 255);
  trial.stray = choices.one_in(4);
  trial.misaligned = choices.one_in(4);
  try {
    (drawers().count(op.name) > 0 ? drawers()[op.name] : draw_by_default)(choices, trial);
  } catch (const Error&) {
    return std::nullopt;
  }
  if (choices.one_in(16)) {
    const auto input = static_cast<int>(choices.between(0, static_cast<int64_t>(op.inputs.size()) - 1));
    Shape& list = (op.inputs[input].holds_sizes ? trial.inputs.sizes : trial.inputs.shapes)[input];
    if (!list.empty() && choices.one_in(4)) {
      list.pop_back();
    } else {
      spoil(choices, list);
    }
    if (op.inputs[input].holds_sizes) trial.set_sizes(input, list);
  }
  return trial;
}

void draw_values(Tensor& tensor, Values values, Random& random) {
  constexpr double kInf = std::numeric_limits<double>::infinity(),
                   kNaN = std::numeric_limits<double>::quiet_NaN();
  constexpr double kSpecials[] = {kInf, -kInf, -kInf, kNaN, -kNaN, -0.0};
  const unsigned rarity = 1U << random() % 12;
  const int steps = values == Values::Spread ? 3001 : 3;
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const double value = static_cast<double>(random() % (2UL * steps)) / steps - 1;
    tensor.set(i, values == Values::NonFinite && random() % rarity == 0 ? kSpecials[random() % 6] : value);
  }
}

std::string describe(const Trial& trial) {
  constexpr const char* kValues[] = {"spread", "ties", "non-finite"};
  std::string line = text(trial.op->name) + " type=" + text(static_cast<int>(trial.inputs.type));
  for (size_t i = 0; i < trial.inputs.shapes.size(); ++i) {
    const Port& port = trial.op->input(i);
    line +=
        " " + text(port.name) + "=" + text((port.holds_sizes ? trial.inputs.sizes : trial.inputs.shapes)[i]);
  }
  for (const Attribute& attribute : trial.attributes) {
    const auto shown = [](const auto& value) {
      if constexpr (std::is_same_v<decltype(value), const float&>) {
        return decimal(value);
      } else {
        return text(value);
      }
    };
    line += " " + attribute.name + "=" + std::visit(shown, attribute.value);
  }
  return line + " values=" + kValues[static_cast<int>(trial.values)] + (trial.stray ? " stray" : "") +
         (trial.misaligned ? " misaligned" : "") + " seed=" + text(static_cast<int64_t>(trial.seed));
}

}  // namespace poolgrad::test
