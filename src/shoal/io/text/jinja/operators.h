#pragma once

#include "shoal/io/text/jinja/value.h"

// Jinja's operators, with Python's semantics.
namespace shoal::text::jinja {

enum class Operator {
  Add,
  Subtract,
  Multiply,
  Divide,
  FloorDivide,
  Modulo,
  Power,
  Concatenate,
  Equal,
  NotEqual,
  Less,
  LessEqual,
  Greater,
  GreaterEqual,
  In,
  NotIn
};

Value operate(Operator operation, const Value& left, const Value& right, Budget& budget);

Value negate(const Value& number, Budget& budget);

}  // namespace shoal::text::jinja
