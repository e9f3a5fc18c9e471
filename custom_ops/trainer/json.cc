#include "trainer/json.h"

#include <algorithm>
#include <charconv>
#include <locale>
#include <sstream>

#include "core/error.h"

namespace poolgrad::trainer {
namespace {

constexpr int kDeepest = 16;

void append_utf8(std::string& words, uint32_t point) {
  const int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  words += static_cast<char>((more ? 0xff80U >> more : 0) | point >> 6 * more);
  for (int i = more - 1; i >= 0; --i) words += static_cast<char>(0x80 | (point >> 6 * i & 0x3f));
}

std::string in_quotes(const std::string& words) {
  std::string result = "\"";
  for (const char letter : words) {
    if (const auto byte = static_cast<unsigned char>(letter); byte < ' ') {
      result += {'\\', 'u', '0', '0', "01"[byte >> 4], "0123456789abcdef"[byte & 15]};
    } else {
      result.append(letter == '"' || letter == '\\', '\\') += letter;
    }
  }
  return result + '"';
}

}  // namespace

class Json::Parser {
 public:
  explicit Parser(std::string_view source) : rest_(source) {}

  Json whole() {
    Json result = value(0);
    skip_blanks();
    if (!rest_.empty()) refuse();
    return result;
  }

 private:
  [[noreturn]] void refuse() const {
    if (rest_.empty()) fail("its JSON ends too soon");
    fail("its JSON breaks off at '", printable(std::string(rest_.substr(0, 20))), "'");
  }

  std::string_view take(size_t count) {
    if (count > rest_.size()) refuse();
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view take_all(const char* letters) {
    return take(std::min(rest_.find_first_not_of(letters), rest_.size()));
  }

  void skip_blanks() { take_all(" \t\r\n"); }

  bool takes(char mark) {
    skip_blanks();
    return !rest_.empty() && rest_[0] == mark && !take(1).empty();
  }

  Json value(int depth) {
    if (depth > kDeepest) refuse();
    if (takes('"')) return of(rest_of_string());
    Json result;
    const bool is_object = takes('{');
    if (!is_object && !takes('[')) {
      result.text_ = take_all("0123456789+-.Eeaflnrstu");
      if (result.text_.empty()) refuse();
      return result;
    }
    result.kind_ = is_object ? Kind::Object : Kind::List;
    while (!takes(is_object ? '}' : ']')) {
      if (!result.items_.empty() && !takes(',')) refuse();
      if (is_object) {
        if (!takes('"')) refuse();
        result.keys_.push_back(rest_of_string());
        if (!takes(':')) refuse();
      }
      result.items_.push_back(value(depth + 1));
    }
    return result;
  }

  uint32_t code_unit() {
    const std::string digits(take(4));
    uint32_t unit = 0;
    if (std::from_chars(digits.data(), digits.data() + 4, unit, 16).ptr != digits.data() + 4) refuse();
    return unit;
  }

  std::string rest_of_string() {
    std::string words;
    for (char letter = take(1)[0]; letter != '"'; letter = take(1)[0]) {
      if (letter != '\\') {
        words += letter;
      } else if (letter = take(1)[0]; letter != 'u') {
        const size_t place = std::string_view("bfnrt").find(letter);
        words += place == std::string_view::npos ? letter : "\b\f\n\r\t"[place];
      } else if (const uint32_t unit = code_unit(); unit >> 10 != 0xd800 >> 10) {
        append_utf8(words, unit);
      } else {
        if (take(2) != "\\u") refuse();
        append_utf8(words, 0x10000 + ((unit & 0x3ff) << 10 | (code_unit() & 0x3ff)));
      }
    }
    return words;
  }

  std::string_view rest_;
};

Json Json::parse(std::string_view source) { return Parser(source).whole(); }

Json Json::of(double number) {
  std::ostringstream digits;
  digits.imbue(std::locale::classic());
  digits.precision(17);
  digits << number;
  Json result;
  result.text_ = digits.str();
  return result;
}

Json Json::of(std::string words) {
  Json result;
  result.kind_ = Kind::String;
  result.text_ = std::move(words);
  return result;
}

Json Json::of(std::vector<Json> items) {
  Json result;
  result.kind_ = Kind::List;
  result.items_ = std::move(items);
  return result;
}

Json Json::of(const Members& members) {
  Json result;
  result.kind_ = Kind::Object;
  for (const auto& [key, member] : members) {
    result.keys_.push_back(key);
    result.items_.push_back(member);
  }
  return result;
}

std::string Json::dump() const {
  if (kind_ == Kind::Word) return text_;
  if (kind_ == Kind::String) return in_quotes(text_);
  std::string result = is_object() ? "{" : "[";
  for (size_t i = 0; i < items_.size(); ++i) {
    result += (i ? "," : "") + (is_object() ? in_quotes(keys_[i]) + ":" : "") + items_[i].dump();
  }
  return result + (is_object() ? "}" : "]");
}

void Json::expect(Kind kind, const char* what) const {
  if (kind_ != kind) fail("it has ", printable(dump()), " in place of ", what);
}

double Json::number() const {
  expect(Kind::Word, "a number");
  std::istringstream digits(text_);
  digits.imbue(std::locale::classic());
  double result = 0;
  if (!(digits >> std::noskipws >> result) || !digits.eof())
    fail("it has ", printable(text_), " in place of a number");
  return result;
}

int64_t Json::integer() const {
  expect(Kind::Word, "a whole number");
  int64_t result = 0;
  const char* const end = text_.data() + text_.size();
  if (const auto read = std::from_chars(text_.data(), end, result);
      read.ptr != end || read.ec != std::errc()) {
    fail("it has ", printable(text_), " in place of a whole number");
  }
  return result;
}

std::vector<int64_t> Json::integers() const {
  std::vector<int64_t> result;
  for (const Json& item : items()) result.push_back(item.integer());
  return result;
}

const std::string& Json::string() const {
  expect(Kind::String, "a string");
  return text_;
}

const std::vector<Json>& Json::items() const {
  expect(Kind::List, "a list");
  return items_;
}

Json::Members Json::members() const {
  expect(Kind::Object, "an object");
  Members result;
  for (size_t i = 0; i < keys_.size(); ++i) result.emplace(keys_[i], items_[i]);
  return result;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  expect(Kind::Object, "an object");
  const auto found = std::find(keys_.begin(), keys_.end(), key);
  return found == keys_.end() ? null : items_[found - keys_.begin()];
}

}  // namespace poolgrad::trainer
