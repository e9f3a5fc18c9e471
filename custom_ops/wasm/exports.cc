// What the JavaScript package calls; `src/kernels/kernel.ts` there is the other side. Tensors are described
// in doubles, which JavaScript reads fastest: the address, the rank and the sizes, and before them an
// output's type.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "core/block_pool.h"
#include "core/lookup.h"
#include "core/runner.h"
#include "wasm/pool.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define POOLGRAD_EXPORT extern "C" __attribute__((used, visibility("default")))

namespace poolgrad {
namespace {

struct Node {
  const Operator& op;
  Attributes attributes;
  Inputs inputs;
  std::vector<void*> data;
  std::optional<Runner> runner;
};

Pool pool;
BlockPool large_blocks(128 << 20);
std::string last_error;
std::vector<double> request, reply;

// Returns zero after an error.
template <class Work>
auto guarded(const Work& work) noexcept -> decltype(work()) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    last_error = "WebAssembly's memory is full";
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return {};
}

void* allocate(int64_t bytes) {
  constexpr int64_t kLarge = 64 << 10;
  if (bytes > INT32_MAX) throw std::bad_alloc();
  void* memory = bytes < kLarge ? std::aligned_alloc(kCacheLine, round_up(max(bytes, 1), kCacheLine))
                                : large_blocks.take(bytes);
  if (!memory && bytes >= kLarge) {
    large_blocks.shrink();
    memory = large_blocks.take(bytes);
  }
  return memory ? memory : throw std::bad_alloc();
}

void release(void* memory) {
  if (!large_blocks.give_back(static_cast<char*>(memory))) std::free(memory);
}

template <class Value>
bool set(Node& node, const char* name, const Value& value) {
  for (Attribute& attribute : node.attributes) {
    if (attribute.name != name || !std::holds_alternative<Value>(attribute.value)) continue;
    attribute.value = value;
    return true;
  }
  return false;
}

// An input whose bit is set in `spare` may be overwritten.
const double* run(Node& node, uint32_t spare) {
  const double* given = request.data();
  const Operator& op = node.op;
  Inputs& inputs = node.inputs;
  std::vector<void*>& data = node.data;
  for (size_t i = 0; i < data.size(); ++i) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    data[i] = reinterpret_cast<void*>(static_cast<uintptr_t>(given[0]));
    const double* sizes = given + 2;
    given = sizes + static_cast<int>(given[1]);
    Shape& shape = inputs.shapes[i];
    shape.assign(sizes, given);
    if (!op.input(i).holds_sizes) continue;
    if (shape.size() != 1) fail(op.input(i).name, " has rank ", rank_of(shape), ", expected a 1-D tensor");
    inputs.sizes[i].assign(static_cast<int64_t*>(data[i]), static_cast<int64_t*>(data[i]) + shape[0]);
  }

  std::vector<std::unique_ptr<void, decltype(&release)>> fresh;
  reply.assign(1, 0);
  const auto make_output = [&](size_t output, const Shape& shape) {
    const ElementType type = op.output(output).type.value_or(inputs.type);
    const auto lender = std::find_if(op.in_place.begin(), op.in_place.end(), [&](const InPlace& pair) {
      return static_cast<size_t>(pair.output) == output && (spare >> pair.input & 1) &&
             inputs.shapes[pair.input] == shape && op.input(pair.input).type.value_or(inputs.type) == type;
    });
    const int64_t bytes = checked_count("a result's shape", shape) * element_size(type);
    void* memory = lender != op.in_place.end() ? data[lender->input]
                                               : fresh.emplace_back(allocate(bytes), release).get();
    reply.insert(reply.end(),
                 {static_cast<double>(type), static_cast<double>(reinterpret_cast<uintptr_t>(memory)),
                  static_cast<double>(shape.size())});
    reply.insert(reply.end(), shape.begin(), shape.end());
    ++reply[0];
    return memory;
  };
  if (!node.runner) node.runner.emplace(op, node.attributes, pool.threads());
  node.runner->run(inputs, data.data(), make_output, pool);
  for (auto& memory : fresh) static_cast<void>(memory.release());  // NOLINT(bugprone-unused-return-value)
  return reply.data();
}

}  // namespace

POOLGRAD_EXPORT const char* poolgrad_error() { return last_error.c_str(); }

POOLGRAD_EXPORT bool poolgrad_use_threads(int threads) {
  return guarded([&] { return pool.grow(threads), true; });
}

POOLGRAD_EXPORT void* poolgrad_allocate(double bytes) {
  return guarded([&] { return allocate(static_cast<int64_t>(std::min(bytes, 0x1p32))); });
}

POOLGRAD_EXPORT void poolgrad_free(void* memory) { release(memory); }

// Copies `count` runs of so many bytes. JavaScript's own copies within shared memory go a word at a time.
POOLGRAD_EXPORT void poolgrad_copy(char* to, size_t to_step, const char* from, size_t from_step, size_t count,
                                   size_t bytes) {
  for (size_t i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, bytes);
}

// Null if no kernel takes inputs of these types.
POOLGRAD_EXPORT void* poolgrad_create_node(const char* name, const ElementType* types, size_t count) {
  return guarded([&] {
    const auto [op, type] = definition_for(name, {types, types + count});
    // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): `guarded` catches it
    return new Node{op, op.attributes, {type, Shapes(count), Shapes(count)}, std::vector<void*>(count), {}};
  });
}

POOLGRAD_EXPORT void poolgrad_destroy_node(void* node) { delete static_cast<Node*>(node); }

// `kind` is ONNX's AttributeType. False if the operator has no such attribute.
POOLGRAD_EXPORT bool poolgrad_set_attribute(void* handle, const char* name, int kind, const void* value,
                                            size_t bytes) {
  constexpr int kFloat = 1, kInt = 2, kString = 3, kInts = 7;
  constexpr size_t kInt64Bytes = 8;
  Node& node = *static_cast<Node*>(handle);
  const auto* integers = static_cast<const int64_t*>(value);
  return guarded([&] {
    switch (kind) {
      case kFloat: return set(node, name, *static_cast<const float*>(value));
      case kInt: return set(node, name, *integers);
      case kInts: return set(node, name, Integers(integers, integers + bytes / kInt64Bytes));
      case kString: return bytes == 0 || set(node, name, std::string(static_cast<const char*>(value), bytes));
      default: return false;
    }
  });
}

// Where the inputs of the next run are to be described.
POOLGRAD_EXPORT double* poolgrad_request(size_t length) {
  return guarded([&] { return request.resize(length), request.data(); });
}

// The number of outputs and their descriptions, until the next run. The caller frees those that are new.
POOLGRAD_EXPORT const double* poolgrad_run(void* node, uint32_t spare) {
  return guarded([&] { return run(*static_cast<Node*>(node), spare); });
}

}  // namespace poolgrad
