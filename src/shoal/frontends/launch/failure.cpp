#include "shoal/frontends/launch/failure.h"

#include "shoal/core/log.h"
#include "shoal/frontends/launch/report.h"

namespace shoal::launch {

int report_failure(const std::exception& error) {
  const Failure failure = failure_from(error);
  if (!send_to_launcher(failure)) {
    mute_log(false);  // This may be the only rank that knows the cause.
    log_line(concat("error: ", failure.message));
  }
  return failure.exit_code;
}

}  // namespace shoal::launch
