#pragma once

#include <unordered_map>

#include "shoal/io/text/jinja/lexer.h"
#include "shoal/io/text/jinja/syntax.h"

namespace shoal::text::jinja {

// A cursor over tokens that reads expressions. The statement parser builds on it.
class ExpressionParser {
 public:
  // Variable names are added to `names`. `line` is kept at the cursor's line, for error messages.
  ExpressionParser(std::vector<Token> tokens, std::vector<std::string>& names, int& line);

  const Token& peek(size_t ahead = 0) const;
  const Token& next();

  // A word is a name or a symbol.
  bool at(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const std::string& expect(Token::Kind kind, std::string_view description);

  Slot slot_of(const std::string& name);

  Expression expression();

  // Also parses `a, b` as a tuple. `with_conditional` is false where a following `if` is not the
  // expression's.
  Expression expression_list(bool with_conditional = true);

  // The filters of a block, from the name of the first.
  Expression block_filters();

  Expression make(Expression::Kind kind, std::vector<Expression> operands = {}) const;

  // How often the variable has been read so far.
  size_t num_reads(Slot slot) { return num_reads_[slot]; }

  // The line and error message of each unknown filter or test. The parser removes those under a condition,
  // since Jinja reports them only if they are reached.
  std::vector<std::pair<int, std::string>>& unknown() { return unknown_; }

 private:
  Expression constant(Value value) const;
  Expression binary(Operator operation, Expression left, Expression right) const;
  std::optional<Operator> accept_operator(int level);

  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(int level);
  Expression unary();
  Expression primary();
  Expression named();
  Expression number();
  Expression collection(Expression::Kind kind, std::string_view closer);
  Expression with_postfixes(Expression object);
  Expression with_filters(Expression subject);
  Expression member(Expression object);
  Expression subscript(Expression object);
  Expression filter(Expression subject);
  Expression test(Expression subject);
  std::string dotted_name(std::string_view description);
  Expression as_builtin(Expression use, const Builtin* builtin, std::string_view kind,
                        const std::string& name);
  Expression call(Expression first);

  std::vector<Token> tokens_;
  size_t position_ = 0;
  std::vector<std::string>& names_;
  std::unordered_map<std::string, Slot> slots_;
  std::unordered_map<Slot, size_t> num_reads_;
  std::vector<std::pair<int, std::string>> unknown_;
  int& line_;
  int depth_ = 0;
};

}  // namespace shoal::text::jinja
