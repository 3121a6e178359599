#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/json.h"

namespace shoal::grammar {

// A set of texts, described as a tree. Build one with the functions below, which check nothing: errors come
// from Compiler::compile(). Only markup() matches a control token, such as <|im_start|>.
struct Format {
  enum class Kind { Text, Markup, AnyText, Whitespace, JsonSchema, Regex, Ebnf, Sequence, OneOf, Repeat };

  Kind kind = Kind::Sequence;
  std::string source;  // The text, the regular expression, the EBNF, or a JSON pointer into `schema`.
  std::shared_ptr<const Json> schema;
  std::string name;  // What errors call it, such as "response_format".
  std::vector<Format> parts;
  int least = 0;
  std::optional<int> most;
};

// Exactly this text, in ordinary tokens.
Format literal(std::string text);

// Exactly this text from a chat template. Each control token that it spells is that token. Leave out the
// token that ends the reply: the request's end tokens are allowed wherever the whole format is complete.
Format markup(std::string text);

// Any text, even an empty one, that contains none of these markers.
Format any_text(const std::vector<std::string>& excluded);

// Up to 8 spaces, tabs and line breaks.
Format whitespace();

// An instance of the schema, with no white space around it.
Format json_schema(Json schema, std::string name);

// An instance of the part of a schema at a JSON pointer, such as "/properties/city".
Format json_schema(std::shared_ptr<const Json> schema, std::string name, std::string pointer);

Format json_object();

// The whole text matches the pattern.
Format regex(std::string pattern, std::string name);

// A grammar in llama.cpp's GBNF notation, which starts at the rule `root`.
Format ebnf(std::string rules, std::string name);

Format choices(const std::vector<std::string>& texts, std::string name);

// With no parts, a sequence is the empty text.
Format sequence(std::vector<Format> parts);
Format one_of(std::vector<Format> alternatives);
Format repeat(Format part, int least, std::optional<int> most = std::nullopt);
inline Format maybe(Format part) { return repeat(std::move(part), 0, 1); }

}  // namespace shoal::grammar
