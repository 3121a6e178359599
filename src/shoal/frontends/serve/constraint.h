#pragma once

#include <optional>

#include "shoal/frontends/serve/protocols.h"
#include "shoal/io/grammar/format.h"

// Reads the fields that say what an answer must look like.
namespace shoal::serve {

struct AnswerFormat {
  grammar::Format format;
  const char* field;  // The one that asked for it.
};

// Reads `response_format`, which the route calls `field`, and the body's fields that do the same in vLLM,
// llama.cpp and SGLang. Returns nothing if the answer is free.
std::optional<AnswerFormat> read_answer_format(const Json& response_format, const char* field,
                                               const Body& body);

// Compiles what `describe` returns, whose parts' names start with one of the `fields` in quotes. A fault in
// it is an ApiError that points to that field.
grammar::GrammarPtr compile_format(const ServedModel& model, std::initializer_list<const char*> fields,
                                   const std::function<void()>& poll, std::string_view cache_salt,
                                   const std::function<grammar::Format()>& describe);

}  // namespace shoal::serve
