#include "shoal/io/grammar/translation.h"

#include "shoal/core/strings.h"
#include "shoal/io/grammar/budget.h"
#include "shoal/io/grammar/schema.h"
#include "shoal/io/grammar/strings.h"

namespace shoal::grammar {
namespace {

constexpr int64_t kMostSourceBytes = 256 << 10;

int64_t size_of(const Format& format) {
  int64_t bytes = 1 + std::ssize(format.source);
  if (format.kind == Format::Kind::JsonSchema) bytes += std::ssize(format.schema->dump());
  for (const Format& part : format.parts) bytes += size_of(part);
  return bytes;
}

class Translation {
 public:
  Translation(const text::Tokenizer& tokenizer, int64_t vocabulary_size)
      : tokenizer_(tokenizer), vocabulary_size_(vocabulary_size) {}

  std::string rules_of(const Format& format) {
    rules_.define("root", translate(format));
    return rules_.text();
  }

 private:
  std::string translate(const Format& format) {
    if (format.name.empty()) return expression_for(format);
    try {
      const int64_t bytes = size_of(format);
      require(bytes <= kMostSourceBytes, "it has ", format_bytes(bytes), ", but the limit is ",
              format_bytes(kMostSourceBytes), "; shorten it");
      Budget::spend(bytes);
      return expression_for(format);
    } catch (const InputError& error) {
      reject(format.name, ": ", error.what());
    }
  }

  std::string expression_for(const Format& format) {
    switch (format.kind) {
      case Format::Kind::Text:
        return quote(format.source);
      case Format::Kind::Markup:
        return with_control_tokens(format.source);
      case Format::Kind::AnyText:
        return free_text(format.parts);
      case Format::Kind::Whitespace:
        return rules_.add(R"(Regex("[ \t\r\n]{0,8}"))");
      case Format::Kind::JsonSchema:
        return add_schema(*format.schema, format.source, rules_);
      case Format::Kind::Regex:
        return text_matching(format.source);
      case Format::Kind::Ebnf:
        return rules_.add_gbnf(format.source);
      case Format::Kind::Sequence: {
        std::vector<std::string> parts = translate_each(format.parts);
        std::erase(parts, quote(""));  // So that formats which differ only in empty parts share a grammar.
        return parts.empty() ? quote("") : join(parts, " ");
      }
      case Format::Kind::OneOf:
        require(!format.parts.empty(), "there is nothing to choose from; give at least one choice");
        return any_of(translate_each(format.parts));
      case Format::Kind::Repeat:
        return repeated(rules_.add(translate(format.parts.front())), format.least, format.most);
    }
    fail("a format has no known kind");
  }

  std::vector<std::string> translate_each(const std::vector<Format>& parts) {
    std::vector<std::string> expressions;
    expressions.reserve(parts.size());
    for (const Format& part : parts) expressions.push_back(translate(part));
    return expressions;
  }

  std::string with_control_tokens(std::string_view text) const {
    std::string expression;
    size_t done = 0;
    for (const auto& [id, begin, end] : tokenizer_.encode_with_offsets(text, /*add_special_tokens=*/false)) {
      if (!tokenizer_.is_control(id) || id >= vocabulary_size_) continue;
      expression += concat(quote(text.substr(done, begin - done)), " Token(", id, ") ");
      done = end;
    }
    return expression + quote(text.substr(done));
  }

  // This macro matches bytes and not characters, so control tokens must be excluded by their stand-in.
  std::string free_text(const std::vector<Format>& excluded) {
    std::string list = quote(kControlBytes.substr(1));
    for (const Format& marker : excluded) {
      if (!marker.source.empty()) list += ", " + quote(marker.source);
    }
    return rules_.add("TagDispatch(loop_after_dispatch=false, excludes=(" + list + ",))");
  }

  const text::Tokenizer& tokenizer_;
  int64_t vocabulary_size_;
  Rules rules_;
};

}  // namespace

std::string to_rules(const Format& format, const text::Tokenizer& tokenizer, int64_t vocabulary_size) {
  return Translation(tokenizer, vocabulary_size).rules_of(format);
}

}  // namespace shoal::grammar
