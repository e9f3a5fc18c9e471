// What a bundle's manifest says. docs/format.md describes it.
#pragma once

#include <map>
#include <optional>

#include "trainer/files.h"
#include "trainer/json.h"
#include "trainer/tensor.h"

namespace poolgrad::trainer {

inline constexpr char kManifestFile[] = "manifest.json";
inline constexpr char kStateFile[] = "state.safetensors";
inline constexpr char kFrozenFile[] = "frozen.data";

struct Named {
  std::string name;
  Tensor* tensor;
};

struct Input : Named {
  int type = 0;
  std::optional<Dims> dims;
  std::vector<Range> ranges;
  const Tensor* fallback = nullptr;
  int64_t batch_axis = -1;
  bool is_tied = false;    // It has as many samples as the batch.
  bool is_answer = false;  // One of it must not stand for several samples.
  std::string refusal;     // of its last feed
};

struct Stored : Named {
  enum class Role { Weight, Statistic, Moment, Accumulator, Other };
  Role role = Role::Other;
  Range range;
  std::vector<Tensor*> followers;  // a weight's float32 copy and its average
  Tensor* gradient = nullptr;      // the one that an accumulator sums
};

struct Graph {
  struct Output : Named {
    bool is_in_place;
  };
  std::string file;
  std::vector<Named> inputs;
  std::vector<Output> outputs;
  std::vector<std::pair<Tensor*, Tensor*>> copies;  // from results into the state, once a run counts
};

// The constructor checks all that the trainer relies on, and touches no file.
class Bundle {
 public:
  explicit Bundle(std::string_view manifest);
  Bundle(const Bundle&) = delete;
  Bundle& operator=(const Bundle&) = delete;

  // Points the frozen tensors into the contents of their file.
  void attach(std::string_view frozen);
  void verify(const Path& folder, const std::string& file) const;
  Tensor& tensor(const std::string& slot);
  const Graph& graph(const std::string& name) const;

  struct Summary {
    int64_t bytes, checksum;
  };
  std::map<std::string, Summary> files;
  std::vector<Input> inputs;
  std::vector<Stored> state;  // in the order of the file
  std::vector<Stored> scalars;
  std::map<std::string, Graph> graphs;
  std::vector<Tensor*> results;
  Json facts;  // those of the step, the loss and the state file

 private:
  Tensor& declare(const std::string& slot, const Json& entry);
  Stored read_stored(const Json& entry);
  Input read_input(const Json& entry);
  Graph read_graph(const Json& entry);
  Tensor& result(const std::string& slot);

  std::map<std::string, Tensor> tensors_;
  std::vector<std::pair<Tensor*, uint64_t>> frozen_;
};

// Says which file an Error of `read` is about.
template <class Read>
auto reading(const Path& path, Read read) {
  std::ifstream stream = open_to_read(path);
  try {
    return read(stream);
  } catch (const Error& error) {
    fail("cannot use ", shown(path), ": ", error.what());
  }
}

}  // namespace poolgrad::trainer
