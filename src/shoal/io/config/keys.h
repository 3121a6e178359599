#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/json.h"

namespace shoal::config {

enum class Treatment {
  Section,      // Holds other keys.
  Applied,      // Read by resolve_settings.
  NoEffect,     // Cannot change the result, whatever it holds.
  Unsupported,  // Refused, unless it is turned off or holds a harmless value.
  Feature,      // A section that is refused if it, or a section inside it, is enabled.
  Foreign,      // Not DeepSpeed's, but common enough to get advice of its own.
};

struct Key {
  std::string section;  // A dotted path; empty at the top level.
  std::string name;
  Treatment treatment;
  std::string_view reason;  // Why it has no effect, when it has none.
  std::string_view remedy;  // What to do when it is refused or foreign.
  std::vector<std::string> harmless;
  bool enables = false;  // A section whose presence sets its key "enabled".

  std::string path() const;
};

// Reasons that the resolvers give too.
inline constexpr std::string_view kTurnedOff = "turned off";
inline constexpr std::string_view kTuningHint = "speed and memory hints that Shoal does not need";
inline constexpr std::string_view kKnownLayouts =
    "Shoal works out the shares, the axes and the sums of gradients itself";

// Every key that Shoal knows.
const std::vector<Key>& all_keys();

// Null if `section` has no such key. Old spellings find the current key.
const Key* find_key(std::string_view section, std::string_view name);

// Whether the key or section at this dotted path decides the trained weights, beyond rounding.
bool decides_result(std::string_view path);

// What a key that find_key does not know was probably meant to be.
struct Guess {
  std::string fix;  // Empty if there is no guess.
  bool decides_result = false;
  bool is_misspelled = false;  // Otherwise it is in the wrong place.
};

Guess guess_key(std::string_view section, std::string_view name, const Json& value);

// Whether the dotted path is that section, or lies in it.
bool is_within(std::string_view path, std::string_view section);

std::string join_path(std::string_view section, std::string_view name);

}  // namespace shoal::config
