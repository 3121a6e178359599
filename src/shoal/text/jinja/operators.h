#pragma once

#include "shoal/text/jinja/value.h"

namespace shoal::text::jinja {

enum class Operator {
  Add,
  Subtract,
  Multiply,
  Divide,
  FloorDivide,
  Modulo,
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

// `object[key]`, without methods. What is absent is undefined.
Value item_of(const Value& object, const Value& key, Budget& budget);

// `object[start:stop:step]`; a part that is left out is none.
Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget);

}  // namespace shoal::text::jinja
