#pragma once

#include <gmock/gmock.h>

#include <cstdlib>

#include "shoal/core/error.h"
#include "shoal/core/file.h"

namespace shoal::testing {

// A temporary folder that goes with its owner.
class ScratchFolder {
 public:
  ScratchFolder() {
    std::string name = fs::temp_directory_path() / "shoal-test-XXXXXX";
    ensure(::mkdtemp(name.data()) != nullptr, "cannot create ", name);
    path_ = name;
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

  fs::path write(const std::string& name, std::string_view contents) const {
    File(path_ / name, File::Mode::Replace).write(contents);
    return path_ / name;
  }

 private:
  fs::path path_;
};

// EXPECT_THAT([&] { ... }, is_rejected_with("part of the message"));
inline auto is_rejected_with(const std::string& text) {
  return ::testing::ThrowsMessage<InputError>(::testing::HasSubstr(text));
}

}  // namespace shoal::testing
