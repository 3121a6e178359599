#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shoal/text/jinja/operators.h"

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
    And,          // left, right
    Or,           // left, right
    Operation,    // left, right, and more only in a chain such as `a < b <= c`
    Conditional,  // condition, if true, if false
    Call,         // function, arguments...
    Method,       // object, arguments...
    Builtin,      // subject of a filter or test, arguments...
  };

  Kind kind;
  int line;
  std::vector<Expression> operands;
  std::vector<std::string> keywords;  // The names of the last arguments.
  std::string text;                   // A string's value, or the name of a variable, attribute or method.
  Value constant;
  Slot slot = 0;
  std::vector<Operator> operators;   // One between each two operands.
  const Builtin* builtin = nullptr;  // Null for a method that is not supported.
  int height = 1;
};

using Body = std::vector<Statement>;

// What `set` or `for` assigns to.
struct Target {
  std::vector<Slot> slots;
  bool unpacks = false;
  std::string attribute;  // Not empty in `set space.attribute = ...`.
};

struct Branch {
  Expression condition;
  Body body;
};

struct Parameter {
  Slot slot;
  std::optional<Expression> fallback;
};

struct Statement {
  enum class Kind { Output, If, For, Set, SetBlock, Macro, Generation, Break, Continue };

  Kind kind;
  int line;
  Target target;                      // For, Set, SetBlock, Macro
  std::optional<Expression> value;    // Output, For, Set
  std::optional<Expression> filter;   // For
  std::vector<Branch> branches;       // If
  std::vector<Parameter> parameters;  // Macro
  Body body;                          // For, SetBlock, Macro, Generation
  Body otherwise;                     // If, For
};

struct Program {
  static constexpr Slot kLoopSlot = 0;

  std::string origin;  // Names the template in errors.
  std::vector<std::string> names = {"loop"};
  Body body;
  bool marks_generation = false;
};

}  // namespace shoal::text::jinja
