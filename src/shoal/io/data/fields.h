#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/json.h"

namespace shoal::data {

// Typed access to the fields of a row or a message. A missing field or a wrong type is an InputError. The
// JSON parser turns a string with a lone surrogate into a discarded value.

// Whether the value is null or NaN, which is how a table saved as JSON (by pandas, say) marks an empty cell.
bool is_absent(const Json& value);

const Json* find_field(const Json& object, std::string_view name);

const std::string& string_field(const Json& object, std::string_view name);

// Empty if absent.
std::string optional_string_field(const Json& object, std::string_view name);

const Json& list_field(const Json& object, std::string_view name);

std::vector<int32_t> integers_field(const Json& object, std::string_view name);

// Whether it is absent or holds nothing but white space.
bool is_blank(const Json& value);

// Whether the object has the field, and it is not blank.
bool has_content(const Json& object, std::string_view name);

// Whether each string in `value`, trimmed, is part of some string in `whole`.
bool occurs_in(const Json& value, const Json& whole);

// The value as JSON, shortened for an error message.
std::string excerpt(const Json& value);

// The names of the fields, quoted, for a message.
std::string field_names(const Json& object);

}  // namespace shoal::data
