// Refusals, and the text that goes into them.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace poolgrad {

// Bad input. The message names the value and what was expected; the op wrapper adds the op and the node.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline std::string text(const char* words) { return words; }
inline std::string text(const std::string& words) { return words; }
std::string text(int64_t number);
std::string text(const std::vector<int64_t>& numbers);
std::string decimal(double number);

// Text from a model, cut short and with anything but plain ASCII escaped, so that it is safe to print.
std::string printable(const std::string& raw);

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error((text(parts) + ...));
}

}  // namespace poolgrad
