#pragma once

#include <functional>
#include <optional>

#include "shoal/io/grammar/format.h"
#include "shoal/io/text/chat/formats.h"

// Describes a reply that may call tools, from the same ToolCallFormat that text::MessageParser reads.
namespace shoal::grammar {

struct CallRules {
  const Json& tools;  // Those that the model may call, in OpenAI's form. There is at least one.
  std::string name;   // What errors call them.
  bool is_forced;
  bool allows_several;
  bool follows_all_schemas;           // Otherwise a tool that is not "strict" takes any arguments.
  const std::function<void()>& poll;  // As for Compiler::compile().
};

// What follows reasoning(): calls or, unless they are forced, an answer with that `content`. If the content
// is free, calls may also follow it. The parser needs Guarantees::has_exact_openers.
Format calls_or_answer(const text::ReplyFormat& reply, const text::ToolCallFormat& format,
                       const CallRules& rules, std::optional<Format> content);

}  // namespace shoal::grammar
