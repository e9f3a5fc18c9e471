// Runs a bundle's graphs on onnxruntime.
#pragma once

#include "trainer/arena.h"
#include "trainer/bundle.h"

namespace poolgrad::trainer {

// By all trainers on one copy of onnxruntime.
struct Shared {
  explicit Shared(const OrtApi& api);

  Arena arena;
  OrtCustomOpDomain* domain = nullptr;
  int users = 0;
  bool is_registered = false;
};

class Environment {
 public:
  explicit Environment(const OrtApiBase& runtime);
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  ~Environment();

  const OrtApiBase& base;
  const OrtApi& api;
  Owned<OrtEnv> env;
  Shared* shared = nullptr;
};

// Each opens when it is first needed.
class Sessions {
 public:
  Sessions(const Environment& environment, Bundle& bundle, Path folder, int threads);

  void open(const Graph& graph);
  // Writes the outputs in place, or into the graph's result tensors.
  void run(const Graph& graph);
  void drop_results() noexcept;

 private:
  OrtValue* value_of(Tensor& tensor) const;
  void describe(Tensor& result) const;

  const Environment& environment_;
  const OrtApi& api_;
  Bundle& bundle_;
  const Path folder_;
  const int threads_;
  std::map<const Graph*, Owned<OrtSession>> sessions_;
};

}  // namespace poolgrad::trainer
