// Prints a Json with its verbatim numbers. The layout and the spelling of other values are the library's.

#include "shoal/core/json.h"

namespace shoal {
namespace {

struct Dumper {
  int indent;
  char indent_char;
  bool ensure_ascii;
  Json::error_handler_t error_handler;
  std::string out;

  void write(const Json& value, int level) {
    if (value.is_structured()) {
      write_members(value, level);
    } else if (const std::optional<std::string> number = verbatim_number(value)) {
      out += *number;
    } else {
      write_scalar(value);
    }
  }

  // Converting to LargeJson reaches the library's own serializer, which is not specialized for that type.
  void write_scalar(const LargeJson& value) { out += value.dump(-1, ' ', ensure_ascii, error_handler); }

  void write_members(const Json& value, int level) {
    out += value.is_object() ? '{' : '[';
    for (auto member = value.begin(); member != value.end(); ++member) {
      if (member != value.begin()) out += ',';
      break_line(level + 1);
      if (value.is_object()) {
        write_scalar(member.key());
        out += indent < 0 ? ":" : ": ";
      }
      write(*member, level + 1);
    }
    if (!value.empty()) break_line(level);
    out += value.is_object() ? '}' : ']';
  }

  void break_line(int level) {
    if (indent >= 0) out.append(1, '\n').append(static_cast<size_t>(indent) * level, indent_char);
  }
};

}  // namespace

std::string excerpt(const Json& value) {
  constexpr size_t kLongest = 60;
  // Escaped to ASCII, so that the cut splits no character.
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

}  // namespace shoal

template <>
void nlohmann::detail::serializer<shoal::Json>::dump(const shoal::Json& value, bool pretty_print,
                                                     bool ensure_ascii, unsigned indent_step,
                                                     [[maybe_unused]] unsigned current_indent) {
  shoal::Dumper dumper{pretty_print ? static_cast<int>(indent_step) : -1, indent_char, ensure_ascii,
                       error_handler};
  dumper.write(value, 0);
  o->write_characters(dumper.out.data(), dumper.out.size());
}
