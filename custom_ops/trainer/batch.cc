#include "trainer/batch.h"

#include <algorithm>
#include <cstring>

namespace poolgrad::trainer {
namespace {

constexpr size_t kHighestRank = 32;

std::string expectation(const Bundle& bundle) {
  std::string list;
  for (const Input& input : bundle.inputs) {
    list += (list.empty() ? "" : ", ") + quoted_name(input.name) + ": " + traits_of(input.type).name;
    if (input.dims) list += " " + text(*input.dims);
  }
  return "; the graph expects " + list;
}

void fill(Tensor& tensor, int type, const Dims& dims, const void* data) {
  const size_t bytes = bytes_of(type, dims);
  if (!data && bytes > 0) fail("the data is NULL");
  if (tensor.storage.empty() || !tensor.data || tensor.dims != dims) {
    tensor.type = type;
    tensor.dims = dims;
    tensor.bytes = bytes;
    tensor.allocate();
  }
  if (bytes > 0) std::memcpy(tensor.data, data, bytes);
}

void take(const Bundle& bundle, Input& input, int type, const int64_t* sizes, size_t rank, const void* data) {
  if (type != input.type) fail("its type is ", traits_of(type).name, expectation(bundle));
  if (rank > kHighestRank) fail("its rank is ", static_cast<int64_t>(rank), expectation(bundle));
  if (!sizes && rank > 0) fail("the dims are NULL");
  const Dims dims(sizes, sizes + rank);
  const auto fits = [](int64_t size, int64_t expected) { return expected < 0 || size == expected; };
  if (input.dims && !std::equal(dims.begin(), dims.end(), input.dims->begin(), input.dims->end(), fits)) {
    fail("its shape is ", dims, expectation(bundle));
  }
  fill(*input.tensor, type, dims, data);
}

bool reads(const Graph* graph, const Input& input) {
  return !graph || std::any_of(graph->inputs.begin(), graph->inputs.end(),
                               [&](const Named& port) { return port.tensor == input.tensor; });
}

// -1 if the input has no batch axis.
int64_t samples_in(const Input& input) {
  const Dims& dims = input.tensor->dims;
  return static_cast<uint64_t>(input.batch_axis) < dims.size() ? dims[input.batch_axis] : -1;
}

}  // namespace

void feed(Bundle& bundle, const std::string& name, int type, const int64_t* dims, size_t rank,
          const void* data) {
  const auto input = std::find_if(bundle.inputs.begin(), bundle.inputs.end(),
                                  [&](const Input& each) { return each.name == name; });
  if (input == bundle.inputs.end()) fail("there is no input called ", quoted_name(name), expectation(bundle));
  try {
    input->refusal = "its last feed ran out of memory";
    take(bundle, *input, type, dims, rank, data);
    input->refusal.clear();
  } catch (const Error& error) {
    input->refusal = error.what();
    fail("cannot feed ", quoted_name(name), ": ", input->refusal);
  }
}

int64_t check_batch(const Bundle& bundle, const Graph* reader) {
  const Input* lead = nullptr;  // The manifest lists first the input by which samples are counted.
  for (const Input& input : bundle.inputs) {
    if (!reads(reader, input)) continue;
    if (!input.refusal.empty()) fail(quoted_name(input.name), " was refused, as ", input.refusal);
    if (input.tensor->storage.empty()) {
      if (!input.fallback) fail(quoted_name(input.name), " has not been fed", expectation(bundle));
      input.tensor->become_view_of(*input.fallback);
      continue;
    }
    for (const Range& range : input.ranges) range.check(input.name, *input.tensor);
    const int64_t samples = samples_in(input);
    if (samples < 0) continue;
    if (!lead) lead = &input;
    if (samples != samples_in(*lead) && (input.is_tied || (input.is_answer && samples < 2))) {
      fail("the numbers of samples differ: ", samples_in(*lead), " in ", quoted_name(lead->name), ", ",
           samples, " in ", quoted_name(input.name));
    }
  }
  if (lead && samples_in(*lead) == 0) fail("the batch is empty");
  return lead ? samples_in(*lead) : 1;
}

}  // namespace poolgrad::trainer
