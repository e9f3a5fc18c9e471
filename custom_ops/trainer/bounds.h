// Proves beforehand that an update stays finite, as onnx_poolgrad/trainer/bounds.py does.
#pragma once

#include <algorithm>
#include <cmath>

#include "trainer/json.h"

namespace poolgrad::trainer {

inline constexpr double kLimit = 1e28;

// No weight, and no moment, is larger in magnitude.
struct Bounds {
  double weights = 0, moments = 0;

  bool are_within(double weight_limit) const {
    return weights < std::min(weight_limit, kLimit) && moments < kLimit;
  }
};

class Optimizer {
 public:
  explicit Optimizer(const Json& entry) : name_(entry["name"].string()) {
    if (name_ == "sgd" || name_ == "adamw") decay_ = entry["weight_decay"].number();
    if (name_ == "sgd") momentum_ = entry["momentum"].number();
    if (name_ == "adamw") least_divisor_ = entry["least_divisor"].number();
  }

  // Those that hold after an update by gradients of this norm.
  Bounds after(const Bounds& now, double rate, double norm) const {
    if (name_ == "sgd") {
      const double velocity = momentum_ * now.moments + norm + decay_ * now.weights;
      return {now.weights + rate * velocity, velocity};
    }
    if (name_ != "adamw") return {HUGE_VAL, HUGE_VAL};
    const double moments = std::max({now.moments, norm * norm, 1.0});
    const double change = std::max(rate, 1.0) * moments / least_divisor_;
    return {now.weights * std::max(1.0, std::abs(1 - rate * decay_)) + change, moments};
  }

 private:
  std::string name_;
  double decay_ = 0, momentum_ = 0, least_divisor_ = 0;
};

}  // namespace poolgrad::trainer
