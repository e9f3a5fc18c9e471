#include "ops/attributes.h"

#include <algorithm>
#include <utility>

#include "ops/ort.h"

namespace poolgrad {
namespace {

using Ints = std::vector<int64_t>;
using Names = std::vector<std::string>;

// Calls visit(name, field) for each attribute that `op` takes.
template <class Visit>
void for_each_attribute(Op op, Attributes& attributes, Visit visit) {
  if (has_window(op)) {
    visit("kernel_shape", attributes.kernel_shape);
    visit("strides", attributes.strides);
    visit("pads", attributes.pads);
    visit("dilations", attributes.dilations);
    visit("auto_pad", attributes.auto_pad);
    visit("ceil_mode", attributes.ceil_mode);
  } else if (!is_gradient(op)) {
    visit("output_size", attributes.output_size);
  }
  visit("channels_last", attributes.channels_last);
  if (op == Op::AveragePoolGrad) {
    visit("count_include_pad", attributes.count_include_pad);
    visit("divisor_override", attributes.divisor_override);
  }
  if (op == Op::MaxPoolGradFromIndices) visit("storage_order", attributes.storage_order);
}

// The attributes of our other ops, and the names that other libraries give the same settings.
constexpr const char* kLikelyNames[] = {
    "auto_pad",
    "ceil_mode",
    "count_include_pad",
    "dilations",
    "divisor_override",
    "kernel_shape",
    "output_size",
    "pads",
    "storage_order",
    "strides",
    "ceil",
    "count_include_padding",
    "data_format",
    "divisor",
    "exclude_pad",
    "include_pad",
    "kernel",
    "kernel_size",
    "ksize",
    "layout",
    "output_shape",
    "padding",
    "paddings",
    "pool_size",
    "rounding_type",
    "window_shape",
    "x_shape",
};

// Adds the slips of the hand: a letter dropped, doubled, in capitals or swapped with the next, and a plural.
void add_typos(const std::string& name, Names& typos) {
  for (size_t i = 0; i < name.size(); ++i) {
    typos.push_back(std::string(name).erase(i, 1));
    typos.push_back(std::string(name).insert(i, 1, name[i]));
    std::string changed = name;
    changed[i] = name[i] == '_' ? '-' : static_cast<char>(name[i] - 'a' + 'A');
    typos.push_back(changed);
    if (i > 0 && name[i - 1] != name[i]) {
      changed = name;
      std::swap(changed[i - 1], changed[i]);
      typos.push_back(changed);
    }
  }
  typos.push_back(name + "s");
}

class KernelAttributes {
 public:
  KernelAttributes(const OrtApi& api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  // onnxruntime gives a missing attribute and one of another type the same error code. Its wording does
  // differ, so compare that with the wording for a name that is surely missing.
  bool has(const std::string& name) const {
    const std::optional<std::string> complaint = integer_complaint(name);
    if (!complaint) return true;
    std::string missing = missing_complaint_;
    for (size_t at = 0; (at = missing.find(kSurelyMissing, at)) != std::string::npos; at += name.size()) {
      missing.replace(at, sizeof kSurelyMissing - 1, name);
    }
    return *complaint != missing;
  }

  // Each returns whether the attribute is there, and refuses it if it has another type.
  bool read(const char* name, int64_t& value) const {
    return !failure(api_, api_.KernelInfoGetAttribute_int64(info_, name, &value)) ||
           absent(name, "an integer");
  }

  bool read(const char* name, Ints& values) const {
    size_t count = 0;
    if (failure(api_, api_.KernelInfoGetAttributeArray_int64(info_, name, nullptr, &count))) {
      return absent(name, "a list of integers");
    }
    // An attribute of any other type reads as an empty list.
    if (count == 0) fail(name, " is empty or has the wrong type, expected a list of integers");
    values.resize(count);
    check(api_, api_.KernelInfoGetAttributeArray_int64(info_, name, values.data(), &count));
    return true;
  }

  bool read(const char* name, std::string& value) const {
    size_t size = 0;
    if (failure(api_, api_.KernelInfoGetAttribute_string(info_, name, nullptr, &size))) {
      return absent(name, "a string");
    }
    value.resize(size);
    check(api_, api_.KernelInfoGetAttribute_string(info_, name, value.data(), &size));
    value.resize(size - 1);
    return true;
  }

 private:
  static constexpr char kSurelyMissing[] = "onnx_poolgrad:no-such-attribute";

  std::optional<std::string> integer_complaint(const std::string& name) const {
    int64_t ignored;
    return failure(api_, api_.KernelInfoGetAttribute_int64(info_, name.c_str(), &ignored));
  }

  bool absent(const char* name, const char* expected) const {
    if (has(name)) fail(name, " has the wrong type, expected ", expected);
    return false;
  }

  const OrtApi& api_;
  const OrtKernelInfo* const info_;
  const std::string missing_complaint_ = integer_complaint(kSurelyMissing).value_or("");
};

// A list or string too long for these buffers is invalid anyway, and the kernel will say why.
class InferenceAttributes {
 public:
  InferenceAttributes(const OrtApi& api, const OrtShapeInferContext* context)
      : api_(api), context_(context) {}

  void read(const char* name, int64_t& value) const { copy(name, ORT_OP_ATTR_INT, &value, sizeof value); }

  void read(const char* name, Ints& values) const {
    int64_t buffer[2 * kMaxAxes];
    values.assign(buffer, buffer + copy(name, ORT_OP_ATTR_INTS, buffer, sizeof buffer) / sizeof(int64_t));
  }

  void read(const char* name, std::string& value) const {
    char buffer[32] = {};  // only some versions of onnxruntime write the terminator
    copy(name, ORT_OP_ATTR_STRING, buffer, sizeof buffer - 1);
    value = buffer;
  }

 private:
  size_t copy(const char* name, OrtOpAttrType type, void* buffer, size_t capacity) const {
    const OrtOpAttr* attribute = nullptr;
    if (failure(api_, api_.ShapeInferContext_GetAttribute(context_, name, &attribute)) || !attribute)
      return 0;
    size_t bytes = 0;
    check(api_, api_.ReadOpAttr(attribute, type, buffer, capacity, &bytes));
    return std::min(bytes, capacity);
  }

  const OrtApi& api_;
  const OrtShapeInferContext* const context_;
};

}  // namespace

Attributes read_attributes(const OrtApi& api, const OrtKernelInfo* info, Op op) {
  const KernelAttributes node(api, info);
  Attributes attributes;
  Names known;
  Names suspects(std::begin(kLikelyNames), std::end(kLikelyNames));
  for_each_attribute(op, attributes, [&](const char* name, auto& field) {
    known.emplace_back(name);
    if (!node.read(name, field)) add_typos(name, suspects);
  });

  // The C API cannot list a node's attributes, so a misspelt one is found only by asking for it.
  for (const std::string& name : suspects) {
    if (std::find(known.begin(), known.end(), name) != known.end() || !node.has(name)) continue;
    std::string expected;
    for (const std::string& option : known) expected += (expected.empty() ? "" : ", ") + option;
    fail("unknown attribute '", name, "', expected one of ", expected);
  }
  return attributes;
}

Attributes read_attributes(const OrtApi& api, const OrtShapeInferContext* context, Op op) {
  const InferenceAttributes node(api, context);
  Attributes attributes;
  for_each_attribute(op, attributes, [&](const char* name, auto& field) { node.read(name, field); });
  return attributes;
}

}  // namespace poolgrad
