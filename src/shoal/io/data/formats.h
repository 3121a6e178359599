#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/io/data/chat.h"
#include "shoal/io/data/sample.h"

namespace shoal::data {

// A text that is trained from `prompt_bytes` on.
struct PlainText {
  std::string text;
  size_t prompt_bytes = 0;
};

// What a row says, whichever format it said it in.
struct Example {
  std::variant<Sample, PlainText, Chat> content;
  uint32_t format = 0;   // One bit, so that the formats of many rows combine with |.
  uint32_t columns = 0;  // A bit for each column mapping that applied.
};

// Tells the formats apart by their fields, after renaming those that --columns maps.
class RowFormats {
 public:
  // The `ignored_fields` are removed from every row and message.
  explicit RowFormats(const std::map<std::string, std::string>& columns,
                      std::vector<std::string> ignored_fields = {});

  Example read(Json row) const;

  // Given the `columns` of all rows, rejects a mapping that none of them used.
  void require_all_used(uint32_t columns) const;

  static std::string names(uint32_t formats);

 private:
  void remove_ignored(Json& row) const;
  uint32_t rename_columns(Json& row) const;

  // The file's name for the field, if one of these `columns` maps it.
  std::optional<std::string_view> column_of(std::string_view field, uint32_t columns) const;

  std::vector<std::pair<std::string, std::string>> columns_;  // Our field and the file's.
  std::vector<std::string> ignored_fields_;
};

}  // namespace shoal::data
