// As much JSON as a bundle needs. The library links to no other, and must not depend on the locale.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace poolgrad::trainer {

// Each accessor throws an Error if the value is of another kind.
class Json {
 public:
  using Members = std::map<std::string, Json>;

  static Json parse(std::string_view source);
  static Json of(double number);
  static Json of(std::string words);
  static Json of(std::vector<Json> items);
  static Json of(const Members& members);
  std::string dump() const;

  bool is_null() const { return kind_ == Kind::Word && text_ == "null"; }
  bool is_list() const { return kind_ == Kind::List; }
  bool is_object() const { return kind_ == Kind::Object; }
  bool is_true() const { return kind_ == Kind::Word && text_ == "true"; }
  double number() const;
  int64_t integer() const;
  std::vector<int64_t> integers() const;
  const std::string& string() const;
  const std::vector<Json>& items() const;
  Members members() const;
  // Null if the object lacks the key.
  const Json& operator[](std::string_view key) const;

 private:
  class Parser;
  // A number stays the word that it was, so that it is written back exactly.
  enum class Kind { Word, String, List, Object };
  void expect(Kind kind, const char* what) const;

  Kind kind_ = Kind::Word;
  std::string text_ = "null";
  std::vector<std::string> keys_;
  std::vector<Json> items_;
};

}  // namespace poolgrad::trainer
