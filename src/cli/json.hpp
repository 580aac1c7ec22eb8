// JSON text, built from the inside out.
#pragma once

#include <concepts>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace regard::cli {

class Json {
 public:
  using Members = std::vector<std::pair<std::string, Json>>;

  // These convert implicitly, so that an object reads as a list of names and values.
  // NOLINTBEGIN(google-explicit-constructor)
  Json() = default;
  Json(const std::string& text);
  Json(const char* text) : Json(std::string(text)) {}
  Json(bool value) : text_(value ? "true" : "false") {}
  Json(double value);
  Json(std::integral auto value) : text_(std::to_string(value)) {}
  // NOLINTEND(google-explicit-constructor)

  static Json object(const Members& members);
  static Json array(const std::vector<Json>& items);

  template <class T>
  static Json of(const std::map<std::string, T>& members) {
    return object({members.begin(), members.end()});
  }

  void print() const;

 private:
  std::string text_ = "null";
};

}  // namespace regard::cli
