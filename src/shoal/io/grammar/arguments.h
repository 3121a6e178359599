#pragma once

#include <functional>
#include <memory>

#include "shoal/io/grammar/format.h"
#include "shoal/io/text/chat/formats.h"

// Describes a call's arguments in any ArgumentSyntax, so that text::read_tool_calls() reads back an instance
// of the tool's schema.
namespace shoal::grammar {

// Builds the formats of one request's tools, whose total size it limits.
class ArgumentFormats {
 public:
  // `poll` is as for Compiler::compile().
  ArgumentFormats(const text::ToolCallFormat& format, const std::function<void()>& poll)
      : format_(format), poll_(poll) {}

  // `function` is a tool's, in OpenAI's form. Errors, here and from the compiler, start with `name`.
  Format of(const Json& function, std::string name);

  // Any arguments.
  Format any() const;

 private:
  Format members(const Json::json_pointer& object, text::Markers brackets, std::string_view assignment,
                 int depth);
  Format key(const std::string& name) const;
  Format value(const Json::json_pointer& pointer, int depth);
  std::optional<Format> literal_structure(const Json::json_pointer& pointer, int depth);
  Format tag(Format key, Format value) const;
  Format quoted(Format text) const;
  Format any_string() const;
  void spend(int64_t bytes);

  const text::ToolCallFormat& format_;
  const std::function<void()>& poll_;
  int64_t bytes_ = 0;

  // Of the tool that is being described.
  std::shared_ptr<const Json> schema_;
  std::string name_;
  bool is_strict_ = false;
};

// One or more items, with white space and the separator between them.
Format separated(Format item, std::string_view separator);

}  // namespace shoal::grammar
