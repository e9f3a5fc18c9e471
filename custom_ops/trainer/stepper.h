// One step, as onnx_poolgrad/trainer/stepping.py takes it: in one run if that is safe, or else in stages.
#pragma once

#include "trainer/bounds.h"
#include "trainer/sessions.h"

namespace poolgrad::trainer {

class Stepper {
 public:
  Stepper(Bundle& bundle, Sessions& sessions);

  // The loss, or NaN if no label counts in a batch among accumulated ones.
  double step(int64_t samples);
  // What each of the loss's means divides by. All are 0 for a batch that has no loss.
  std::vector<double> divisors(int64_t samples, bool are_needed);
  // For a tensor of the state that has got values of this magnitude.
  void widen_bounds(const Stored& stored, double size);
  // Throws if an update has broken off half way.
  void check_whole() const;

 private:
  std::optional<double> step_at_once();
  double step_in_stages(const std::vector<double>& divisors);
  void run_backward(bool has_loss);
  double decide(const std::vector<double>& divisors);
  void refuse_unless_taken();
  const Graph* prepare_update(double norm, Bounds& bounds);
  void add_accumulators();
  void advance(const Graph& graph);

  Tensor& scalar(const std::string& name) { return bundle_.tensor("state:recipe/" + name); }
  Tensor& number(const std::string& name) { return bundle_.tensor("number:recipe/" + name); }
  Tensor& result(const std::string& name) { return bundle_.tensor("result:recipe/" + name); }

  Bundle& bundle_;
  Sessions& sessions_;
  const Optimizer optimizer_;
  const Graph* averaging_;
  std::vector<std::pair<const Tensor*, double>> built_in_;  // scalars that the one run takes for constants
  Bounds bounds_;
  bool may_join_, is_torn_ = false;
  double loss_ = 0, norm_ = 0, statistics_size_ = 0;  // of the last backward stage
};

}  // namespace poolgrad::trainer
