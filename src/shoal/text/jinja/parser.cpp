#include "shoal/text/jinja/parser.h"

#include <algorithm>

#include "shoal/text/jinja/expression_parser.h"

namespace shoal::text::jinja {
namespace {

class StatementParser {
 public:
  StatementParser(std::string_view source, Program& program, int& line)
      : in_(tokenize(source, line), program.names, line), program_(program), line_(line) {}

  void run() {
    while (in_.peek().kind != Token::Kind::End) program_.body.push_back(statement({}));
  }

 private:
  // Where a statement stands, which decides whether it is allowed.
  struct Place {
    bool in_loop = false;
    bool in_scope = false;
  };

  void close() { in_.expect(Token::Kind::Close, "the end of the tag"); }
  Slot variable() { return in_.slot_of(in_.expect(Token::Kind::Name, "a name")); }

  // Closes the current tag and reads statements, leaving the cursor on one of `enders`.
  Body body(const Statement& owner, Place place, std::initializer_list<std::string_view> enders) {
    const Nesting nesting(depth_, kMaxSyntaxNesting);
    close();
    Body statements;
    const auto is_next = [&](std::string_view ender) { return in_.at(ender, 1); };
    while (in_.peek().kind != Token::Kind::BlockOpen || std::ranges::none_of(enders, is_next)) {
      if (in_.peek().kind == Token::Kind::End) {
        line_ = owner.line;
        reject("this block has no '", *enders.begin(), "'");
      }
      statements.push_back(statement(place));
    }
    in_.next();
    return statements;
  }

  Body body_through(const Statement& owner, Place place, std::string_view ender) {
    Body statements = body(owner, place, {ender});
    in_.next();
    return statements;
  }

  Statement statement(Place place) {
    const Token& token = in_.next();
    Statement result{.kind = Statement::Kind::Output, .line = token.line};
    if (token.kind == Token::Kind::Text) {
      result.value = Expression{.kind = Expression::Kind::String, .line = token.line, .text = token.text};
      return result;
    }
    if (token.kind == Token::Kind::OutputOpen) {
      result.value = in_.expression_list();
    } else {
      read_block(result, place);
    }
    close();
    return result;
  }

  void read_block(Statement& result, Place place) {
    const std::string& word = in_.expect(Token::Kind::Name, "a statement");
    if (word == "if") {
      read_if(result, place);
    } else if (word == "for") {
      read_for(result, place);
    } else if (word == "set") {
      read_set(result);
    } else if (word == "macro") {
      if (place.in_scope) unsupported("a macro defined inside a loop, macro or block");
      read_macro(result);
    } else if (word == "generation") {
      result.kind = Statement::Kind::Generation;
      result.body = body_through(result, {.in_scope = true}, "endgeneration");
      program_.marks_generation = true;
    } else if (word == "break" || word == "continue") {
      require(place.in_loop, "'", word, "' is not directly inside a loop");
      result.kind = word == "break" ? Statement::Kind::Break : Statement::Kind::Continue;
    } else {
      require(!word.starts_with("end") && word != "else" && word != "elif", "unexpected '", word, "'");
      unsupported("the statement '", word, "'");
    }
  }

  void read_if(Statement& result, Place place) {
    result.kind = Statement::Kind::If;
    do {
      Expression condition = in_.expression_list(/*with_conditional=*/false);
      result.branches.push_back({std::move(condition), body(result, place, {"endif", "elif", "else"})});
    } while (in_.accept("elif"));
    if (in_.next().text == "else") result.otherwise = body_through(result, place, "endif");
  }

  void read_for(Statement& result, Place place) {
    result.kind = Statement::Kind::For;
    result.target = target();
    in_.expect("in");
    result.value = in_.expression_list(/*with_conditional=*/false);
    if (in_.accept("if")) result.filter = in_.expression();
    if (in_.accept("recursive")) unsupported("a recursive loop");
    result.body = body(result, {.in_loop = true, .in_scope = true}, {"endfor", "else"});
    if (in_.next().text == "else") result.otherwise = body_through(result, {place.in_loop, true}, "endfor");
  }

  void read_set(Statement& result) {
    result.target = target();
    if (!result.target.unpacks && in_.accept(".")) {
      result.target.attribute = in_.expect(Token::Kind::Name, "an attribute");
    }
    if (in_.accept("=")) {
      result.kind = Statement::Kind::Set;
      result.value = in_.expression_list();
    } else {
      if (in_.at("|")) unsupported("a filter on a 'set' block");
      result.kind = Statement::Kind::SetBlock;
      result.body = body_through(result, {.in_scope = true}, "endset");
    }
  }

  void read_macro(Statement& result) {
    result.kind = Statement::Kind::Macro;
    result.target.slots = {variable()};
    in_.expect("(");
    while (!in_.accept(")")) {
      result.parameters.push_back({variable(), std::nullopt});
      if (in_.accept("=")) result.parameters.back().fallback = in_.expression();
      if (!in_.at(")")) in_.expect(",");
    }
    result.body = body_through(result, {.in_scope = true}, "endmacro");
  }

  Target target() {
    const bool in_parentheses = in_.accept("(");
    Target result;
    do {
      if (in_.at("(")) unsupported("nested unpacking");
      result.slots.push_back(variable());
    } while (in_.accept(","));
    if (in_parentheses) in_.expect(")");
    result.unpacks = result.slots.size() > 1;
    return result;
  }

  ExpressionParser in_;
  Program& program_;
  int& line_;
  int depth_ = 0;
};

}  // namespace

Program parse(std::string_view source, const std::string& origin) {
  require(source.size() <= kMaxSourceBytes, origin, " is over ", kMaxSourceBytes >> 20,
          " MiB, too large for a chat template");
  Program program{.origin = origin};
  int line = 1;
  try {
    StatementParser(source, program, line).run();
  } catch (const InputError& error) {
    reject(origin, " line ", line, ": ", error.what());
  }
  return program;
}

}  // namespace shoal::text::jinja
