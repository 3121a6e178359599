#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/io/text/jinja/operators.h"

// The syntax tree of a template.
namespace shoal::text::jinja {

// A variable's index in Program::names.
using Slot = size_t;

struct Expression {
  // Each comment lists the operands.
  enum class Kind {
    Constant,
    String,
    Variable,
    List,         // items...
    Tuple,        // items...
    Mapping,      // key, value, key, value...
    Attribute,    // object
    Item,         // object, key
    Slice,        // object, start, stop, step
    Not,          // operand
    Negative,     // operand
    And,          // left, right
    Or,           // left, right
    Operation,    // left, right, and more only in a chain such as `a < b <= c`
    Conditional,  // condition, if true, if false
    Call,         // function, arguments...
    Builtin,      // subject of a filter or test, arguments...
  };

  Kind kind;
  int line;
  std::vector<Expression> operands;
  std::vector<std::string> keywords;  // For each argument its name, "*" or "**". Empty for a plain one.
  std::string text;  // A string's value, the name of a variable or attribute, or why a builtin is unknown.
  Value constant;
  Slot slot = 0;
  std::vector<Operator> operators;   // One between each two operands.
  const Builtin* builtin = nullptr;  // Null for an unknown filter or test.
  int height = 1;
};

using Body = std::vector<Statement>;

// What `set`, `for` or `with` assigns to.
struct Target {
  Slot slot = 0;
  std::string attribute;  // Not empty in `set space.attribute = ...`.
  bool unpacks = false;
  std::vector<Target> parts;  // What it unpacks into.
};

struct Branch {
  Expression condition;
  Body body;
};

struct Parameter {
  std::string name;
  Slot slot;
  std::optional<Expression> fallback;
};

struct Statement {
  // Each comment lists the members in use.
  enum class Kind {
    Text,        // value
    Output,      // value
    If,          // branches, otherwise
    For,         // target, value, filter, is_recursive, body, otherwise
    Set,         // target, value
    SetBlock,    // target, filter, body
    Filter,      // filter, body
    Macro,       // target, name, parameters, takes_*, body
    Call,        // value, and the caller's name, parameters, takes_* and body
    With,        // target and value if there are any, body
    Block,       // body, which sees only the variables of the top level
    Autoescape,  // value, body
    Generation,  // body
    Import,      // name, which is the statement's word
    Break,
    Continue,
  };

  Kind kind;
  int line;
  Target target;
  std::optional<Expression> value;
  std::optional<Expression> filter;
  std::vector<Branch> branches;
  std::string name;
  std::vector<Parameter> parameters;
  bool takes_caller = false;
  bool takes_varargs = false;
  bool takes_kwargs = false;
  bool is_recursive = false;
  Body body;
  Body otherwise;
};

struct Program {
  static constexpr Slot kLoopSlot = 0;
  static constexpr Slot kCallerSlot = 1;
  static constexpr Slot kVarargsSlot = 2;
  static constexpr Slot kKwargsSlot = 3;
  static constexpr Slot kBodySlot = 4;  // A block's text, for its filter. No template can name it.

  std::string origin;  // Names the template in errors.
  std::vector<std::string> names = {"loop", "caller", "varargs", "kwargs", "(body)"};
  Body body;
  bool marks_generation = false;
};

// Parses a Jinja template. Bad or unsupported syntax is an InputError that starts with `origin` and the line.
Program parse(std::string_view source, const std::string& origin);

}  // namespace shoal::text::jinja
