#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shoal/core/json.h"

// The table of every ds_config key that Shoal recognizes, and of what it does with each.
namespace shoal::config {

enum class KeyKind {
  Section,      // Holds other keys.
  Applied,      // Read by resolve_settings.
  NoEffect,     // Cannot change the result, whatever it holds.
  Unsupported,  // Rejected, unless it is turned off or has one of the key's `harmless` values.
  Feature,      // A section that is rejected if it, or a section inside it, is enabled.
  Foreign,      // Not a DeepSpeed key, but a mistake common enough to get its own advice.
};

struct Key {
  std::string section;  // A dotted path; empty at the top level.
  std::string name;
  KeyKind kind;
  std::string_view reason;  // Shown when the key is reported as having no effect.
  std::string_view remedy;  // Shown when the key is rejected or foreign.
  std::vector<std::string> harmless;
  bool enables = false;  // A section whose presence implies "enabled": true.

  std::string path() const;
};

// Reasons for having no effect that both the table and the resolve_*.cpp files give.
inline constexpr std::string_view kTurnedOff = "turned off";
inline constexpr std::string_view kTuningHint = "speed and memory hints that Shoal does not need";
inline constexpr std::string_view kKnownLayouts =
    "Shoal works out the shares, the axes and the sums of gradients itself";

const std::vector<Key>& all_keys();

// Null if `section` has no such key. A deprecated spelling finds the current key.
const Key* find_key(std::string_view section, std::string_view name);

// Whether the key or section at this dotted path affects the trained weights by more than rounding.
bool decides_result(std::string_view path);

// Advice for an unknown key, which may be misspelled or in the wrong section.
struct Suggestion {
  std::string fix;  // Empty if there is no suggestion.
  bool decides_result = false;
  bool is_misspelled = false;  // Otherwise it is in the wrong place.
};

Suggestion suggest_key(std::string_view section, std::string_view name, const Json& value);

// Whether the dotted path is that section, or lies in it.
bool is_within(std::string_view path, std::string_view section);

std::string join_path(std::string_view section, std::string_view name);

}  // namespace shoal::config
