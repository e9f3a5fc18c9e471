// Fuzzes the reader of bundles. An input is a manifest, a zero byte and a state file.
#include <sstream>

#include "trainer/batch.h"
#include "trainer/bounds.h"
#include "trainer/state_file.h"

using namespace poolgrad;
using namespace poolgrad::trainer;

namespace {

// The right checksum lets a changed manifest reach the code behind that check.
std::string signed_again(std::string_view manifest) {
  const size_t start = manifest.find("\"contents\"");
  if (start == std::string_view::npos) return std::string(manifest);
  manifest.remove_prefix(start);
  return R"({"format":1,"checksum":)" + text(checksum(manifest)) + "," + std::string(manifest);
}

void read(std::string_view manifest, const std::string& state) {
  Bundle bundle(signed_again(manifest));
  bundle.attach(state);
  std::istringstream stream(state);
  const StateFile file(bundle, stream);
  Optimizer(bundle.facts["optimizer"]).after({}, 1, 1);
  for (const Stored& stored : bundle.state) {
    if (stored.tensor->data) stored.range.check(stored.name, *stored.tensor);
  }
  for (const Input& input : bundle.inputs) {
    Dims dims = input.dims.value_or(Dims{2});
    for (int64_t& size : dims) size = size < 0 ? 2 : size;
    if (bytes_of(input.type, dims) > state.size()) continue;
    feed(bundle, input.name, input.type, dims.data(), dims.size(), state.data());
  }
  check_batch(bundle, nullptr);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const size_t end = input.find('\0');
  try {
    read(input.substr(0, end), std::string(input.substr(end + 1)));
  } catch (const Error&) {
    return 0;  // A refusal is what a bad bundle should get. Any other exception is a finding.
  }
  return 0;
}
