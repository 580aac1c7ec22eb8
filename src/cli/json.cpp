#include "cli/json.hpp"

#include <cmath>
#include <cstdio>

#include "base/error.hpp"

namespace regard::cli {

Json::Json(const std::string& text) : text_("\"") {
  constexpr std::string_view digits = "0123456789abcdef";
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < 0x20 || letter == '"' || letter == '\\') {
      text_ += sentence("\\u00", digits[code / 16], digits[code % 16]);
    } else {
      text_ += letter;
    }
  }
  text_ += '"';
}

Json::Json(double value) : text_(std::isfinite(value) ? sentence(value) : "null") {}

Json Json::object(const Members& members) {
  std::string inside;
  for (const auto& [name, value] : members)
    inside += sentence(inside.empty() ? "" : ", ", Json(name).text_, ": ", value.text_);
  Json result;
  result.text_ = '{' + inside + '}';
  return result;
}

Json Json::array(const std::vector<Json>& items) {
  std::string inside;
  for (const Json& item : items) inside += (inside.empty() ? "" : ", ") + item.text_;
  Json result;
  result.text_ = '[' + inside + ']';
  return result;
}

void Json::print() const { std::puts(text_.c_str()); }

}  // namespace regard::cli
