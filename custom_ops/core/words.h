// Splits text without streams. On Windows, libc++'s table of spaces is lost once the host calls setlocale.
#pragma once

#include <string>
#include <vector>

namespace poolgrad {

inline std::vector<std::string> words_of(const std::string& line) {
  constexpr const char* kSpaces = " \t\n\v\f\r";
  std::vector<std::string> words;
  for (size_t end = 0, start = 0; (start = line.find_first_not_of(kSpaces, end)) != std::string::npos;) {
    end = line.find_first_of(kSpaces, start);
    words.push_back(line.substr(start, end - start));
  }
  return words;
}

}  // namespace poolgrad
