#include "shoal/text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

#include "shoal/text/jinja/builtins.h"

namespace shoal::text::jinja {
namespace {

// A higher level binds tighter. Unlike most languages, Jinja puts `~` between sums and products.
constexpr int kComparisonLevel = 0;
constexpr int kProductLevel = 3;
constexpr struct {
  std::string_view word;
  Operator operation;
  int level;
} kOperators[] = {
    {"==", Operator::Equal, 0},       {"!=", Operator::NotEqual, 0}, {"<", Operator::Less, 0},
    {"<=", Operator::LessEqual, 0},   {">", Operator::Greater, 0},   {">=", Operator::GreaterEqual, 0},
    {"in", Operator::In, 0},          {"+", Operator::Add, 1},       {"-", Operator::Subtract, 1},
    {"~", Operator::Concatenate, 2},  {"*", Operator::Multiply, 3},  {"/", Operator::Divide, 3},
    {"//", Operator::FloorDivide, 3}, {"%", Operator::Modulo, 3},
};

// An initializer list would copy whole trees.
template <typename... Expressions>
std::vector<Expression> moved(Expressions&&... expressions) {
  std::vector<Expression> operands;
  operands.reserve(sizeof...(expressions));
  (operands.push_back(std::move(expressions)), ...);  // NOLINT(bugprone-move-forwarding-reference)
  return operands;
}

}  // namespace

ExpressionParser::ExpressionParser(std::vector<Token> tokens, std::vector<std::string>& names, int& line)
    : tokens_(std::move(tokens)), names_(names), line_(line) {
  for (Slot slot = 0; slot < names.size(); ++slot) slots_[names[slot]] = slot;
}

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  line_ = token.line;
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.kind == Token::Kind::Name || token.kind == Token::Kind::Symbol) && token.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) reject("expected '", word, "' but found '", next().text, "'");
}

const std::string& ExpressionParser::expect(Token::Kind kind, std::string_view description) {
  const Token& token = next();
  require(token.kind == kind, "expected ", description, " but found '", token.text, "'");
  return token.text;
}

Slot ExpressionParser::slot_of(const std::string& name) {
  const auto [entry, is_new] = slots_.try_emplace(name, names_.size());
  if (is_new) names_.push_back(name);
  return entry->second;
}

// A long chain such as a + b + c makes a tall tree without any recursion here, so height has its own limit.
Expression ExpressionParser::make(Expression::Kind kind, std::vector<Expression> operands) const {
  int height = 0;
  for (const Expression& operand : operands) height = std::max(height, operand.height);
  require(height < kMaxEvaluationDepth, "an expression is more than ", kMaxEvaluationDepth, " levels deep");
  return {.kind = kind, .line = line_, .operands = std::move(operands), .height = height + 1};
}

Expression ExpressionParser::constant(Value value) const {
  return {.kind = Expression::Kind::Constant, .line = line_, .constant = std::move(value)};
}

Expression ExpressionParser::binary(Operator operation, Expression left, Expression right) const {
  Expression result = make(Expression::Kind::Operation, moved(left, right));
  result.operators = {operation};
  return result;
}

std::optional<Operator> ExpressionParser::accept_operator(int level) {
  if (at("**")) unsupported("the operator '", next().text, "'");
  if (level == kComparisonLevel && at("not") && at("in", 1)) {
    position_ += 2;
    return Operator::NotIn;
  }
  for (const auto& candidate : kOperators) {
    if (candidate.level == level && accept(candidate.word)) return candidate.operation;
  }
  return std::nullopt;
}

Expression ExpressionParser::expression_list(bool with_conditional) {
  const auto one = [&] { return with_conditional ? expression() : disjunction(); };
  Expression first = one();
  if (!at(",")) return first;
  std::vector<Expression> items = moved(first);
  while (accept(",") && !at(")") && peek().kind != Token::Kind::Close) items.push_back(one());
  return make(Expression::Kind::Tuple, std::move(items));
}

Expression ExpressionParser::expression() {
  const Nesting nesting(depth_, kMaxSyntaxNesting);
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : constant({});
    result = make(Expression::Kind::Conditional, moved(condition, result, otherwise));
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression result = conjunction();
  while (accept("or")) result = make(Expression::Kind::Or, moved(result, conjunction()));
  return result;
}

Expression ExpressionParser::conjunction() {
  Expression result = negation();
  while (accept("and")) result = make(Expression::Kind::And, moved(result, negation()));
  return result;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) return comparison();
  const Nesting nesting(depth_, kMaxSyntaxNesting);
  return make(Expression::Kind::Not, moved(negation()));
}

Expression ExpressionParser::comparison() {
  std::vector<Expression> operands = moved(arithmetic(kComparisonLevel + 1));
  std::vector<Operator> operators;
  while (const std::optional<Operator> operation = accept_operator(kComparisonLevel)) {
    operators.push_back(*operation);
    operands.push_back(arithmetic(kComparisonLevel + 1));
  }
  if (operators.empty()) return std::move(operands[0]);
  Expression result = make(Expression::Kind::Operation, std::move(operands));
  result.operators = std::move(operators);
  return result;
}

Expression ExpressionParser::arithmetic(int level) {
  const auto operand = [&] { return level == kProductLevel ? with_filters(unary()) : arithmetic(level + 1); };
  Expression result = operand();
  while (const std::optional<Operator> operation = accept_operator(level)) {
    result = binary(*operation, std::move(result), operand());
  }
  return result;
}

Expression ExpressionParser::unary() {
  if (!at("-") && !at("+")) return with_postfixes(primary());
  const Nesting nesting(depth_, kMaxSyntaxNesting);
  const Operator operation = next().text == "-" ? Operator::Subtract : Operator::Add;
  return binary(operation, constant(int64_t{0}), unary());
}

Expression ExpressionParser::primary() {
  const Token::Kind kind = peek().kind;
  if (kind == Token::Kind::Name) return named();
  if (kind == Token::Kind::Integer || kind == Token::Kind::Real) return number();
  if (kind == Token::Kind::String) {
    Expression result = make(Expression::Kind::String);
    while (peek().kind == Token::Kind::String) result.text += next().text;
    return result;
  }
  if (accept("[")) return collection(Expression::Kind::List, "]");
  if (accept("{")) return collection(Expression::Kind::Mapping, "}");
  if (!accept("(")) reject("expected a value but found '", next().text, "'");
  Expression inner = at(")") ? make(Expression::Kind::Tuple) : expression_list();
  expect(")");
  return inner;
}

Expression ExpressionParser::named() {
  const std::string& name = next().text;
  if (name == "true" || name == "True") return constant(true);
  if (name == "false" || name == "False") return constant(false);
  if (name == "none" || name == "None") return constant(Value::None{});
  return {.kind = Expression::Kind::Variable, .line = line_, .text = name, .slot = slot_of(name)};
}

Expression ExpressionParser::number() {
  const Token& token = next();
  const auto read = [&](auto value) {
    const char* begin = token.text.data();
    if (std::from_chars(begin, begin + token.text.size(), value).ec != std::errc()) {
      unsupported("a number as large as ", token.text);
    }
    return constant(value);
  };
  return token.kind == Token::Kind::Integer ? read(int64_t{0}) : read(0.0);
}

Expression ExpressionParser::collection(Expression::Kind kind, std::string_view closer) {
  std::vector<Expression> operands;
  while (!accept(closer)) {
    operands.push_back(expression());
    if (kind == Expression::Kind::Mapping) {
      expect(":");
      operands.push_back(expression());
    }
    if (!at(closer)) expect(",");
  }
  return make(kind, std::move(operands));
}

Expression ExpressionParser::with_postfixes(Expression object) {
  while (at(".") || at("[") || at("(")) {
    if (accept(".")) {
      object = member(std::move(object));
    } else if (accept("[")) {
      object = subscript(std::move(object));
    } else {
      object = call(Expression::Kind::Call, std::move(object), nullptr);
    }
  }
  return object;
}

Expression ExpressionParser::member(Expression object) {
  if (peek().kind == Token::Kind::Integer) return make(Expression::Kind::Item, moved(object, number()));
  const std::string& name = expect(Token::Kind::Name, "an attribute");
  Expression result = at("(") ? call(Expression::Kind::Method, std::move(object), find_method(name))
                              : make(Expression::Kind::Attribute, moved(object));
  result.text = name;
  return result;
}

Expression ExpressionParser::subscript(Expression object) {
  const auto bound = [&] { return at(":") || at("]") ? constant(Value::None{}) : expression(); };
  Expression start = at(":") ? bound() : expression();
  if (accept("]")) return make(Expression::Kind::Item, moved(object, start));
  require(accept(":"), "expected ']' but found '", peek().text, "'");
  Expression stop = bound();
  Expression step = accept(":") ? bound() : constant(Value::None{});
  expect("]");
  return make(Expression::Kind::Slice, moved(object, start, stop, step));
}

Expression ExpressionParser::with_filters(Expression subject) {
  while (at("|") || at("is")) {
    if (next().text == "is") {
      subject = test(std::move(subject));
    } else {
      const Builtin& filter = filter_named(expect(Token::Kind::Name, "a filter"));
      subject = call(Expression::Kind::Builtin, std::move(subject), &filter);
    }
  }
  return subject;
}

Expression ExpressionParser::test(Expression subject) {
  const Nesting nesting(depth_, kMaxSyntaxNesting);
  const bool negated = accept("not");
  const Builtin& builtin = test_named(expect(Token::Kind::Name, "a test"));
  // One argument may go without parentheses, as in `x is equalto 1`.
  const bool has_bare_argument = builtin.num_required == 1 && !at("(");
  Expression result = has_bare_argument
                          ? make(Expression::Kind::Builtin, moved(subject, with_postfixes(primary())))
                          : call(Expression::Kind::Builtin, std::move(subject), nullptr);
  result.builtin = &builtin;
  if (negated) return make(Expression::Kind::Not, moved(result));
  return result;
}

// Reads the arguments in parentheses, if there are any.
Expression ExpressionParser::call(Expression::Kind kind, Expression first, const Builtin* builtin) {
  std::vector<Expression> operands = moved(first);
  std::vector<std::string> keywords;
  const bool has_arguments = accept("(");
  while (has_arguments && !accept(")")) {
    if (at("*") || at("**")) unsupported("unpacking arguments with '", next().text, "'");
    if (at("=", 1)) {
      keywords.push_back(expect(Token::Kind::Name, "an argument's name"));
      next();
    } else {
      require(keywords.empty(), "an argument without a name follows one with a name");
    }
    operands.push_back(expression());
    if (!at(")")) expect(",");
  }
  Expression result = make(kind, std::move(operands));
  result.keywords = std::move(keywords);
  result.builtin = builtin;
  return result;
}

}  // namespace shoal::text::jinja
