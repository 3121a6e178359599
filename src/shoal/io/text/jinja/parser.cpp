#include <algorithm>

#include "shoal/io/text/jinja/builtins.h"
#include "shoal/io/text/jinja/expression_parser.h"
#include "shoal/io/text/jinja/syntax.h"

namespace shoal::text::jinja {
namespace {

class StatementParser {
 public:
  StatementParser(std::string_view source, Program& program, int& line)
      : in_(tokenize(source, line), program.names, line), program_(program), line_(line) {}

  void run() {
    while (in_.peek().kind != Token::Kind::End) program_.body.push_back(statement(false));
    if (in_.unknown().empty()) return;
    line_ = in_.unknown()[0].first;
    reject(in_.unknown()[0].second);
  }

 private:
  using Kind = Statement::Kind;

  void close() { in_.expect(Token::Kind::Close, "the end of the tag"); }

  const std::string& name() {
    const std::string& word = in_.expect(Token::Kind::Name, "a name");
    for (const std::string_view constant : {"true", "false", "none", "True", "False", "None"}) {
      require(word != constant, "cannot assign to '", word, "'");
    }
    return word;
  }

  // Closes the current tag and reads statements, leaving the cursor on one of `enders`.
  Body body(const Statement& owner, bool in_loop, std::initializer_list<std::string_view> enders) {
    const Nesting nesting(depth_, kMaxSyntaxNesting);
    in_.accept(":");
    close();
    Body statements;
    const auto is_next = [&](std::string_view ender) { return in_.at(ender, 1); };
    while (in_.peek().kind != Token::Kind::BlockOpen || std::ranges::none_of(enders, is_next)) {
      if (in_.peek().kind == Token::Kind::End) {
        line_ = owner.line;
        reject("this block has no '", *enders.begin(), "'");
      }
      statements.push_back(statement(in_loop));
    }
    in_.next();
    return statements;
  }

  Body body_through(const Statement& owner, bool in_loop, std::string_view ender) {
    Body statements = body(owner, in_loop, {ender});
    in_.next();
    return statements;
  }

  Statement statement(bool in_loop) {
    const Token& token = in_.next();
    Statement result{.kind = Statement::Kind::Output, .line = token.line};
    if (token.kind == Token::Kind::Text) {
      result.kind = Kind::Text;
      result.value = Expression{.kind = Expression::Kind::String, .line = token.line, .text = token.text};
      return result;
    }
    if (token.kind == Token::Kind::OutputOpen) {
      result.value = in_.expression_list();
    } else {
      read_block(result, in_loop);
    }
    close();
    return result;
  }

  void read_block(Statement& result, bool in_loop) {
    const std::string& word = in_.expect(Token::Kind::Name, "a statement");
    if (word == "if") return read_if(result, in_loop);
    if (word == "for") return read_for(result, in_loop);
    if (word == "set") return read_set(result, in_loop);
    if (word == "with") return read_with(result, in_loop);
    if (word == "macro") return read_macro(result);
    if (word == "call") return read_call(result);
    if (word == "block") return read_named_block(result);
    if (word == "print") return read_print(result);
    if (word == "filter") {
      result.kind = Kind::Filter;
      result.filter = in_.block_filters();
      result.body = body_through(result, in_loop, "endfilter");
    } else if (word == "autoescape") {
      result.kind = Kind::Autoescape;
      result.value = in_.expression();
      result.body = body_through(result, in_loop, "endautoescape");
    } else if (word == "generation") {
      result.kind = Kind::Generation;
      result.body = body_through(result, false, "endgeneration");
      program_.marks_generation = true;
    } else if (word == "break" || word == "continue") {
      require(in_loop, "'", word, "' is not directly inside a loop");
      result.kind = word == "break" ? Kind::Break : Kind::Continue;
    } else if (word == "include" || word == "import" || word == "from" || word == "extends") {
      result.kind = Kind::Import;
      result.name = word;
      while (in_.peek().kind != Token::Kind::Close) in_.next();
    } else {
      require(!word.starts_with("end") && word != "else" && word != "elif", "unexpected '", word, "'");
      reject(no_such("statement", word));
    }
  }

  void read_if(Statement& result, bool in_loop) {
    result.kind = Kind::If;
    const size_t num_unknown = in_.unknown().size();
    do {
      Expression condition = in_.expression_list(/*with_conditional=*/false);
      result.branches.push_back({std::move(condition), body(result, in_loop, {"endif", "elif", "else"})});
    } while (in_.accept("elif"));
    if (in_.next().text == "else") result.otherwise = body_through(result, in_loop, "endif");
    in_.unknown().resize(num_unknown);
  }

  void read_for(Statement& result, bool in_loop) {
    result.kind = Kind::For;
    result.target = targets(/*with_attributes=*/false);
    in_.expect("in");
    result.value = in_.expression_list(/*with_conditional=*/false);
    if (in_.accept("if")) result.filter = in_.expression();
    result.is_recursive = in_.accept("recursive");
    result.body = body(result, true, {"endfor", "else"});
    if (in_.next().text == "else") {
      result.otherwise = body_through(result, in_loop && !result.is_recursive, "endfor");
    }
  }

  void read_set(Statement& result, bool in_loop) {
    result.target = targets(/*with_attributes=*/true);
    if (in_.accept("=")) {
      result.kind = Kind::Set;
      result.value = in_.expression_list();
    } else {
      result.kind = Kind::SetBlock;
      if (in_.accept("|")) result.filter = in_.block_filters();
      result.body = body_through(result, in_loop, "endset");
    }
  }

  // `with a = 1, b = 2` is read as `a, b = 1, 2`.
  void read_with(Statement& result, bool in_loop) {
    result.kind = Kind::With;
    result.target.unpacks = true;
    std::vector<Expression> values;
    while (in_.peek().kind != Token::Kind::Close) {
      if (!values.empty()) in_.expect(",");
      result.target.parts.push_back(targets(/*with_attributes=*/false));
      in_.expect("=");
      values.push_back(in_.expression());
    }
    result.value = in_.make(Expression::Kind::Tuple, std::move(values));
    result.body = body_through(result, in_loop, "endwith");
  }

  // Nothing can extend a chat template, so a block is only a scope.
  void read_named_block(Statement& result) {
    const std::string& label = name();
    result.kind = in_.accept("scoped") ? Kind::With : Kind::Block;
    result.body = body_through(result, false, "endblock");
    in_.accept(label);
  }

  void read_print(Statement& result) {
    result.kind = Kind::With;
    while (in_.peek().kind != Token::Kind::Close) {
      if (!result.body.empty()) in_.expect(",");
      result.body.push_back({.kind = Kind::Output, .line = line_, .value = in_.expression()});
    }
  }

  void read_macro(Statement& result) {
    result.kind = Kind::Macro;
    result.name = name();
    result.target.slot = in_.slot_of(result.name);
    read_parameters(result);
    read_macro_body(result, "endmacro");
  }

  void read_call(Statement& result) {
    result.kind = Kind::Call;
    result.name = "caller";
    if (in_.at("(")) read_parameters(result);
    result.value = in_.expression();
    require(result.value->kind == Expression::Kind::Call, "expected a macro and its arguments after 'call'");
    read_macro_body(result, "endcall");
  }

  void read_parameters(Statement& macro) {
    in_.expect("(");
    while (!in_.accept(")")) {
      const bool needs_fallback = !macro.parameters.empty() && macro.parameters.back().fallback;
      const std::string& word = name();
      macro.parameters.push_back({word, in_.slot_of(word), std::nullopt});
      if (in_.accept("=")) macro.parameters.back().fallback = in_.expression();
      require(!needs_fallback || macro.parameters.back().fallback, "the parameter '", word,
              "' needs a default");
      if (!in_.at(")")) in_.expect(",");
    }
  }

  // A macro takes a caller or further arguments only if its body reads them.
  void read_macro_body(Statement& macro, std::string_view ender) {
    const auto watch = [&](Slot slot) {
      return [&, slot, before = in_.num_reads(slot)] {
        return in_.num_reads(slot) > before &&
               std::ranges::count(macro.parameters, slot, &Parameter::slot) == 0;
      };
    };
    const auto reads_caller = watch(Program::kCallerSlot);
    const auto reads_varargs = watch(Program::kVarargsSlot);
    const auto reads_kwargs = watch(Program::kKwargsSlot);
    macro.body = body_through(macro, false, ender);
    macro.takes_caller = reads_caller();
    macro.takes_varargs = reads_varargs();
    macro.takes_kwargs = reads_kwargs();
  }

  Target targets(bool with_attributes) {
    Target first = target(with_attributes);
    if (!in_.at(",")) return first;
    Target result{.unpacks = true};
    result.parts.push_back(std::move(first));
    while (in_.accept(",") && !in_.at(")")) result.parts.push_back(target(with_attributes));
    return result;
  }

  Target target(bool with_attributes) {
    if (in_.accept("(")) {
      const Nesting nesting(depth_, kMaxSyntaxNesting);
      Target inner = targets(/*with_attributes=*/false);
      in_.expect(")");
      return inner;
    }
    Target result{.slot = in_.slot_of(name())};
    if (with_attributes && in_.accept(".")) result.attribute = in_.expect(Token::Kind::Name, "an attribute");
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
