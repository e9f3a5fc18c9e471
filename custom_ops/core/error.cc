#include "core/error.h"

#include <cstdio>

namespace poolgrad {

std::string text(int64_t number) { return std::to_string(number); }

std::string text(const std::vector<int64_t>& numbers) {
  constexpr size_t kMostShown = 12;
  std::string list = "[";
  for (size_t i = 0; i < numbers.size() && i < kMostShown; ++i) {
    list += (i == 0 ? "" : ", ") + text(numbers[i]);
  }
  return list + (numbers.size() > kMostShown ? ", ...]" : "]");
}

std::string decimal(double number) {
  char digits[32];
  std::snprintf(digits, sizeof digits, "%g", number);
  return digits;
}

std::string printable(const std::string& raw) {
  constexpr size_t kMostShown = 200;
  constexpr char kHex[] = "0123456789abcdef";
  std::string shown;
  for (const char letter : raw.substr(0, kMostShown)) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte >= ' ' && byte <= '~') {
      shown += letter;
    } else {
      shown += {'\\', 'x', kHex[byte >> 4], kHex[byte & 15]};
    }
  }
  return raw.size() > kMostShown ? shown + "..." : shown;
}

}  // namespace poolgrad
