#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "shoal/io/grammar/rules.h"

// Expressions for JSON's numbers. Each function returns nothing if no number fits.
namespace shoal::grammar {

// Both ends are included. The type holds every 64-bit integer and every double exactly.
struct Interval {
  long double lowest = -std::numeric_limits<long double>::infinity();
  long double highest = std::numeric_limits<long double>::infinity();
};

// Each number is within the interval as written, and also once it is rounded to a double.
std::optional<std::string> json_number(const Interval& interval);

std::optional<std::string> json_integer(const Interval& interval);

// It is an InputError if the multiples are too many to list and too irregular for a rule.
std::optional<std::string> json_multiple(int64_t factor, const Interval& interval, Rules& rules);

}  // namespace shoal::grammar
