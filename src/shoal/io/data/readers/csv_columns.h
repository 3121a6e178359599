#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shoal/io/data/rows.h"

namespace shoal::data {

// What a column of a CSV file is called in its rows, and how its cells become values.
class CsvColumn {
 public:
  // `heading` is the header's cell, in any letter case and with any spaces around it.
  CsvColumn(std::string_view heading, const ReadOptions& options);

  // Empty if the heading is blank.
  const std::string& name() const { return name_; }

  // Whether the name is a field of some format, or is in --columns. Such names tell the header from a title.
  bool is_known() const { return is_known_; }

  bool is_read() const { return kind_ != Kind::Skipped; }

  // An empty cell gives null.
  Json value_of(const std::string& cell) const;

 private:
  enum class Kind : uint8_t {
    Skipped,
    Text,
    TextOrMessages,  // JSON Lines could hold either, and a cell cannot say which it is.
    List,            // A list or an object, which must be written as JSON.
    Setting,         // JSON if it parses, and otherwise text.
  };

  std::string name_;
  bool is_known_ = false;
  Kind kind_ = Kind::Text;
};

}  // namespace shoal::data
