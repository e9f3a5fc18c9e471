#include "kernels/error.h"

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

}  // namespace poolgrad
