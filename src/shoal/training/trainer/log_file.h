#pragma once

#include <string>
#include <string_view>

#include "shoal/core/file.h"

namespace shoal::trainer {

// An append-only log whose failure must not end a run, so nothing here throws. After one warning, records
// that cannot be written wait in memory for the next flush. The file never ends in a partial record.
class LogFile {
 public:
  // The header is written first if the file is empty.
  explicit LogFile(fs::path path, std::string header = "")
      : path_(std::move(path)), header_(std::move(header)) {}

  void add(std::string_view record) { pending_ += record; }

  enum class Until { Written, OnDisk };
  void flush(Until until = Until::Written);

 private:
  fs::path path_;
  std::string header_;
  std::string pending_;
  bool has_warned_ = false;
};

}  // namespace shoal::trainer
