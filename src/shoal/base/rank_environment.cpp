#include "shoal/base/rank_environment.h"

#include <charconv>

#include "shoal/base/error.h"
#include "shoal/base/strings.h"

namespace shoal {
namespace {

std::optional<int> integer_variable(const char* name, int minimum) {
  const std::optional<std::string> text = environment(name);
  if (!text) return std::nullopt;
  return parse_variable(name, *text, minimum);
}

}  // namespace

std::optional<RankInfo> rank_from_environment() {
  const std::optional<int> rank = integer_variable("RANK", 0);
  const std::optional<int> size = integer_variable("WORLD_SIZE", 1);
  if (!rank && !size) return std::nullopt;
  require(rank && size, "only ", rank ? "RANK" : "WORLD_SIZE",
          " is set in the environment; set both RANK and WORLD_SIZE, or neither");
  const RankInfo info{.rank = *rank,
                      .world_size = *size,
                      .local_rank = integer_variable("LOCAL_RANK", 0).value_or(*rank),
                      .local_size = integer_variable("LOCAL_WORLD_SIZE", 1).value_or(*size)};
  require(info.rank < info.world_size, "RANK=", info.rank, " must be below WORLD_SIZE=", info.world_size);
  require(info.local_size <= info.world_size, "LOCAL_WORLD_SIZE=", info.local_size,
          " must not exceed WORLD_SIZE=", info.world_size);
  require(info.local_rank < info.local_size, "LOCAL_RANK=", info.local_rank, " must be below the ",
          info.local_size, " ranks of this host");
  return info;
}

std::string job_from_environment() {
  if (const std::optional<std::string> job = environment("SHOAL_JOB")) return *job;
  const std::optional<std::string> address = environment("MASTER_ADDR");
  const std::optional<std::string> port = environment("MASTER_PORT");
  require(address && port,
          "the ranks cannot find each other; give them all one SHOAL_JOB, or MASTER_ADDR and MASTER_PORT");
  return concat(*address, ":", *port);
}

int parse_variable(std::string_view name, std::string_view text, int minimum) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  require(error == std::errc() && end == text.end() && value >= minimum, "the environment variable ", name,
          " is \"", text, "\"; it must be a whole number of at least ", minimum);
  return value;
}

}  // namespace shoal
