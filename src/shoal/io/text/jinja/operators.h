#pragma once

#include <optional>

#include "shoal/io/text/jinja/value.h"

// Jinja's operators, including `.` and `[]`, with Python's semantics.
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

// Attribute access, indexing and slicing. A missing member is undefined, but accessing a member of an
// undefined value is an error.

// What Python's getattr finds: a method or a property, but never a key.
std::optional<Value> own_attribute(const Value& object, const Value& name, Budget& budget);

// `object.name` tries an attribute and then a key; `object[key]` tries them the other way round.
Value attribute_of(const Value& object, const Value& name, Budget& budget);
Value subscript_of(const Value& object, const Value& key, Budget& budget);

// Follows a filter's `attribute` argument: none, an index, or a path such as "function.name" or "parts.0".
// `fallback`, if given, replaces any step that is undefined.
Value follow(Value object, const Value& path, Budget& budget, const Value* fallback = nullptr);

// An index if the text is all digits, and otherwise the text.
Value key_named(std::string_view text, Budget& budget);

// `object[start:stop:step]`; a part that is left out is none.
Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step, Budget& budget);

}  // namespace shoal::text::jinja
