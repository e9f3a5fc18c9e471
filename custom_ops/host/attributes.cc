// Reads a node's attributes.
#include <algorithm>
#include <utility>

#include "core/words.h"
#include "host/node.h"

namespace poolgrad {
namespace {

using Names = std::vector<std::string>;

// What other libraries call our settings.
constexpr char kSynonyms[] =
    "ceil count_include_padding data_format divisor exclude_pad include_pad kernel kernel_size ksize layout "
    "output_shape padding paddings pool_size rounding_type window_shape x_shape";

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

  bool read(const char* name, float& value) const {
    return !failure(api_, api_.KernelInfoGetAttribute_float(info_, name, &value)) || absent(name, "a float");
  }

  bool read(const char* name, Integers& values) const {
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
    std::string given(size, '\0');
    check(api_, api_.KernelInfoGetAttribute_string(info_, name, given.data(), &size));
    if (size > 1) value = given.substr(0, size - 1);  // an empty string leaves the default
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
struct InferenceAttributes {
  void read(const char* name, int64_t& value) const { copy(name, ORT_OP_ATTR_INT, &value, sizeof value); }
  void read(const char* name, float& value) const { copy(name, ORT_OP_ATTR_FLOAT, &value, sizeof value); }

  void read(const char* name, Integers& values) const {
    int64_t buffer[256];
    const size_t count = copy(name, ORT_OP_ATTR_INTS, buffer, sizeof buffer) / sizeof(int64_t);
    values.assign(buffer, buffer + count);
  }

  void read(const char* name, std::string& value) const {
    char buffer[2048] = {};  // only some versions of onnxruntime write the terminator
    if (copy(name, ORT_OP_ATTR_STRING, buffer, sizeof buffer - 1) > 0) value = buffer;
  }

  size_t copy(const char* name, OrtOpAttrType type, void* buffer, size_t capacity) const {
    const OrtOpAttr* attribute = nullptr;
    if (failure(api, api.ShapeInferContext_GetAttribute(context, name, &attribute)) || !attribute) return 0;
    size_t bytes = 0;
    check(api, api.ReadOpAttr(attribute, type, buffer, capacity, &bytes));
    return std::min(bytes, capacity);
  }

  const OrtApi& api;
  const OrtShapeInferContext* const context;
};

}  // namespace

Attributes read_attributes(const OrtApi& api, const OrtKernelInfo* info, const Signature& signature) {
  const KernelAttributes node(api, info);
  Attributes attributes = signature.attributes;
  Names suspects = words_of(kSynonyms);
  for (const Operator& op : operators()) {
    for (const Attribute& other : op.attributes) {
      if (std::count(suspects.begin(), suspects.end(), other.name) == 0) suspects.push_back(other.name);
    }
  }
  std::string expected;
  for (Attribute& attribute : attributes) {
    const std::string& name = attribute.name;
    expected += (expected.empty() ? "one of " : ", ") + name;
    if (!std::visit([&](auto& value) { return node.read(name.c_str(), value); }, attribute.value)) {
      add_typos(name, suspects);
    }
  }

  // The C API cannot list a node's attributes, so a misspelt one is found only by asking for it.
  for (const std::string& name : suspects) {
    if (attributes.find(name) || !node.has(name)) continue;
    fail("unknown attribute '", name, "', expected ", expected.empty() ? "none" : expected);
  }
  return attributes;
}

Attributes read_attributes(const OrtApi& api, const OrtShapeInferContext* context,
                           const Signature& signature) {
  const InferenceAttributes node{api, context};
  Attributes attributes = signature.attributes;
  for (Attribute& attribute : attributes) {
    std::visit([&](auto& value) { node.read(attribute.name.c_str(), value); }, attribute.value);
  }
  return attributes;
}

}  // namespace poolgrad
