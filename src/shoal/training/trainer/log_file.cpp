#include "shoal/training/trainer/log_file.h"

#include <optional>
#include <utility>

#include "shoal/core/log.h"

namespace shoal::trainer {

void LogFile::flush(Until until) {
  if (pending_.empty() && until == Until::Written) return;
  std::optional<int64_t> size_before;
  try {
    File file(path_, File::Mode::Append);
    size_before = file.size();
    if (size_before == 0) file.write(header_);
    file.write(pending_);
    pending_.clear();
    size_before.reset();
    if (until == Until::OnDisk && fs::is_regular_file(path_)) file.sync();
  } catch (const std::runtime_error& error) {
    std::error_code ignored;
    if (size_before) fs::resize_file(path_, *size_before, ignored);
    if (!std::exchange(has_warned_, true))
      log_warning(error.what(), "; training goes on, and will try again");
  }
}

}  // namespace shoal::trainer
