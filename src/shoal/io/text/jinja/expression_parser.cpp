#include "shoal/io/text/jinja/expression_parser.h"

#include <algorithm>

#include "shoal/io/text/jinja/builtins.h"
#include "shoal/io/text/jinja/numbers.h"

namespace shoal::text::jinja {
namespace {

// A higher level binds tighter. Unlike most languages, Jinja puts `~` between sums and products.
constexpr int kComparisonLevel = 0;
constexpr int kPowerLevel = 4;
constexpr struct {
  std::string_view word;
  Operator operation;
  int level;
} kOperators[] = {
    {"==", Operator::Equal, 0},       {"!=", Operator::NotEqual, 0}, {"<", Operator::Less, 0},
    {"<=", Operator::LessEqual, 0},   {">", Operator::Greater, 0},   {">=", Operator::GreaterEqual, 0},
    {"in", Operator::In, 0},          {"+", Operator::Add, 1},       {"-", Operator::Subtract, 1},
    {"~", Operator::Concatenate, 2},  {"*", Operator::Multiply, 3},  {"/", Operator::Divide, 3},
    {"//", Operator::FloorDivide, 3}, {"%", Operator::Modulo, 3},    {"**", Operator::Power, 4},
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
  const size_t num_unknown = unknown_.size();
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : constant({});
    result = make(Expression::Kind::Conditional, moved(condition, result, otherwise));
    unknown_.resize(num_unknown);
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
  const auto operand = [&] { return level == kPowerLevel ? with_filters(unary()) : arithmetic(level + 1); };
  Expression result = operand();
  while (const std::optional<Operator> operation = accept_operator(level)) {
    result = binary(*operation, std::move(result), operand());
  }
  return result;
}

Expression ExpressionParser::unary() {
  if (!at("-") && !at("+")) return with_postfixes(primary());
  const Nesting nesting(depth_, kMaxSyntaxNesting);
  if (next().text == "-") return make(Expression::Kind::Negative, moved(unary()));
  return binary(Operator::Add, constant(int64_t{0}), unary());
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
  const Slot slot = slot_of(name);
  ++num_reads_[slot];
  return {.kind = Expression::Kind::Variable, .line = line_, .text = name, .slot = slot};
}

Expression ExpressionParser::number() {
  const Token& token = next();
  if (token.kind == Token::Kind::Real) return constant(*parse_real(token.text));
  const std::optional<Value> integer = parse_integer(token.text, 0);
  require(integer.has_value(), "'", token.text, "' is not a number");
  return constant(*integer);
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
      object = call(std::move(object));
    }
  }
  return object;
}

Expression ExpressionParser::member(Expression object) {
  if (peek().kind == Token::Kind::Integer) return make(Expression::Kind::Item, moved(object, number()));
  const std::string& name = expect(Token::Kind::Name, "an attribute");
  Expression result = make(Expression::Kind::Attribute, moved(object));
  result.text = name;
  return result;
}

Expression ExpressionParser::subscript(Expression object) {
  const auto bound = [&] { return at(":") || at("]") ? constant(Value::None{}) : expression(); };
  Expression start = at(":") ? bound() : expression_list();
  if (accept("]")) return make(Expression::Kind::Item, moved(object, start));
  require(accept(":"), "expected ']' but found '", peek().text, "'");
  Expression stop = bound();
  Expression step = accept(":") ? bound() : constant(Value::None{});
  expect("]");
  return make(Expression::Kind::Slice, moved(object, start, stop, step));
}

Expression ExpressionParser::with_filters(Expression subject) {
  while (at("|") || at("is") || at("(")) {
    if (at("(")) {
      subject = call(std::move(subject));
    } else {
      subject = next().text == "is" ? test(std::move(subject)) : filter(std::move(subject));
    }
  }
  return subject;
}

Expression ExpressionParser::block_filters() {
  Expression result = filter({.kind = Expression::Kind::Variable, .line = line_, .slot = Program::kBodySlot});
  while (accept("|")) result = filter(std::move(result));
  return result;
}

Expression ExpressionParser::filter(Expression subject) {
  const std::string name = dotted_name("a filter");
  return as_builtin(call(std::move(subject)), find_filter(name), "filter", name);
}

Expression ExpressionParser::test(Expression subject) {
  const Nesting nesting(depth_, kMaxSyntaxNesting);
  const bool negated = accept("not");
  const std::string name = dotted_name("a test");
  const Builtin* builtin = find_test(name);
  // One argument may go without parentheses, as in `x is equalto 1`.
  const bool may_take_one = !builtin || builtin->num_required == 1;
  const bool starts_value = peek().kind == Token::Kind::Symbol
                                ? at("[") || at("{")
                                : peek().kind != Token::Kind::Close && !at("and") && !at("or") && !at("else");
  Expression use = call(std::move(subject));
  if (may_take_one && starts_value) {
    use = make(Expression::Kind::Call, moved(use.operands[0], with_postfixes(primary())));
    use.keywords = {""};
  }
  Expression result = as_builtin(std::move(use), builtin, "test", name);
  if (negated) return make(Expression::Kind::Not, moved(result));
  return result;
}

std::string ExpressionParser::dotted_name(std::string_view description) {
  std::string name = expect(Token::Kind::Name, description);
  while (accept(".")) name += "." + expect(Token::Kind::Name, description);
  return name;
}

Expression ExpressionParser::as_builtin(Expression use, const Builtin* builtin, std::string_view kind,
                                        const std::string& name) {
  use.kind = Expression::Kind::Builtin;
  use.builtin = builtin;
  if (!builtin) use.text = unknown_.emplace_back(line_, no_such(kind, name)).second;
  return use;
}

// Reads the arguments in parentheses, if there are any.
Expression ExpressionParser::call(Expression first) {
  std::vector<Expression> operands = moved(first);
  std::vector<std::string> keywords;
  const bool has_arguments = accept("(");
  while (has_arguments && !accept(")")) {
    if (at("*") || at("**")) {
      keywords.push_back(next().text);
    } else if (at("=", 1)) {
      keywords.push_back(expect(Token::Kind::Name, "an argument's name"));
      next();
    } else {
      require(keywords.empty() || keywords.back().empty(),
              "an argument without a name follows one with a name");
      keywords.emplace_back();
    }
    operands.push_back(expression());
    if (!at(")")) expect(",");
  }
  Expression result = make(Expression::Kind::Call, std::move(operands));
  result.keywords = std::move(keywords);
  return result;
}

}  // namespace shoal::text::jinja
