#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/io/config/keys.h"
#include "shoal/io/config/sourced.h"

namespace shoal::config {

using Pair = std::array<double, 2>;

// Reads a value as leniently as DeepSpeed does, or rejects it in the name of `source`.
template <typename T>
T convert(const Json& value, const std::string& source, Range range = {});

// A config file as it is written, with no key checked.
Json read_config(const fs::path& path);

// Whether a key's name marks it as a comment.
bool is_comment(std::string_view name);

// A config file, checked against the table of keys. It tracks which keys have been read, so that none
// goes by in silence. Paths are dotted and use current spellings.
class ConfigFile {
 public:
  // No path is an empty config. Given `text`, the path only names it. Rejects every unsupported feature in
  // one error.
  ConfigFile(const std::optional<fs::path>& path, const std::optional<std::string>& text, bool strict);

  // A script may keep settings of its own at the top level of its config, and apply them itself.
  bool is_from_script() const { return is_from_script_; }

  // Whether the file has this key, or any key that is applied inside this section.
  bool has(std::string_view path) const;
  bool is_auto(std::string_view path) const;

  // Nothing if the key is missing, null or "auto". T is bool, int64_t, double, Pair, std::string or Json.
  template <typename T>
  Given<T> read(std::string_view path, Range range = {});

  // Reports a key, or the unread keys of a section, as having no effect.
  void dismiss(std::string_view path, std::string_view reason);

  // The same for something inside a value, which the table of keys does not reach.
  void note(std::string_view spelled, std::string_view reason);

  // Has finish() reject the unread keys of a section, which `owner` has no use for.
  void refuse_unread(std::string_view section, std::string_view owner);

  void warn(std::string_view message);

  // Logs the keys that have no effect. Rejects those that were meant to change the result and do not, and in
  // strict mode all warnings. That comes last, since an optimizer's unknown type explains its unknown keys.
  void finish() const;

 private:
  struct Entry {
    std::string path;
    std::string spelled;  // The path as the file has it.
    Json value;
    bool read = false;
  };

  void visit_section(const Json& members, const std::string& section, const std::string& spelled);
  void visit(const Key& key, const Json& value, const std::string& spelled);
  void visit_unknown(const std::string& section, const std::string& name, const Json& members,
                     const std::string& spelled);
  void keep(const std::string& path, const Json& value, const std::string& spelled);

  std::string name_;
  bool strict_;
  bool is_from_script_;
  bool uses_unsupported_ = false;
  std::vector<Entry> entries_;                              // The keys that are applied.
  std::map<std::string, std::vector<std::string>> unused_;  // Spelled paths, by why they have no effect.
  std::vector<std::string> refusals_;
  std::vector<std::string> strict_errors_;
};

}  // namespace shoal::config
