#include "shoal/comm/world.h"

#include "shoal/base/error.h"
#include "shoal/base/rank_environment.h"
#include "shoal/base/strings.h"
#include "shoal/comm/local/shared_memory.h"

namespace shoal::comm {
namespace {

std::chrono::seconds join_timeout() {
  const std::optional<std::string> text = environment("SHOAL_JOIN_TIMEOUT");
  return text ? std::chrono::seconds(parse_variable("SHOAL_JOIN_TIMEOUT", *text, 1)) : kDefaultJoinTimeout;
}

}  // namespace

std::shared_ptr<Communicator> join_world() {
  const std::optional<RankInfo> info = rank_from_environment();
  if (!info || info->world_size == 1) return single_rank();
  require(info->local_size == info->world_size && info->local_rank == info->rank,
          "a job that spans several hosts is not supported (RANK=", info->rank,
          ", WORLD_SIZE=", info->world_size, ", LOCAL_RANK=", info->local_rank,
          ", LOCAL_WORLD_SIZE=", info->local_size, "); start all ranks on one host");
  return join_local_ranks(job_from_environment(), info->rank, info->world_size, join_timeout());
}

std::shared_ptr<Communicator> join_local_ranks(const std::string& job, int rank, int size,
                                               std::chrono::seconds timeout) {
  return communicator_over(shared_memory_transport({job, rank, size, timeout}));
}

}  // namespace shoal::comm
