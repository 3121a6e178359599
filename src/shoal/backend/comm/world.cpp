#include "shoal/backend/comm/world.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/comm/communicator.h"
#include "shoal/backend/comm/device_backend.h"
#include "shoal/backend/comm/exchange.h"
#include "shoal/backend/comm/host_count.h"
#include "shoal/backend/comm/local/shared_memory.h"
#include "shoal/core/error.h"
#include "shoal/core/rank_environment.h"
#include "shoal/core/resources.h"
#include "shoal/core/strings.h"

namespace shoal::comm {
namespace {

std::unique_ptr<Region> connect_region(const RendezvousOptions& options) {
  return std::make_unique<Region>(rendezvous(options, Region::bytes_for(options.size)),
                                  options.size <= cores_of_all_ranks());
}

// Treats every peer as remote, for use before the ranks know which of them share a host.
Exchange exchange_over(Network& network, const RankInfo& info, const Timeouts& timeouts) {
  std::vector<Exchange::Member> members(info.world_size);
  for (int rank = 0; rank < info.world_size; ++rank) {
    members[rank] = {.global_rank = rank, .tag = Network::kFirstGroupTag};
  }
  members[info.rank].local_rank = 0;
  auto alone = std::make_unique<Region>(SharedMemoryHandle{create_memory(Region::bytes_for(1))},
                                        /*has_own_core=*/false);
  return {info.rank, std::move(members), std::move(alone), &network, timeouts.stall};
}

Network& join_network(const RankInfo& info, const Timeouts& timeouts) {
  if (!has_mpi_launcher()) refuse_several_hosts();
  try {
    return Network::join({info.rank, info.world_size}, timeouts);
  } catch (const InputError& error) {
    reject("the job of ", describe_rank_variables(), " spans several hosts: ", error.what());
  }
}

std::shared_ptr<Communicator> join_hosts(const RankInfo& info, const Timeouts& timeouts) {
  Network& network = join_network(info, timeouts);
  struct Introduction {
    uint64_t host;
    int64_t tag;
  };
  const Introduction own{host_identity(), network.new_tag()};
  const std::vector<Introduction> all =
      exchange_over(network, info, timeouts).gather({.what = "finding the hosts"}, own);

  std::vector<Exchange::Member> members(info.world_size);
  int local_size = 0;
  for (int rank = 0; rank < info.world_size; ++rank) {
    members[rank] = {.global_rank = rank, .tag = static_cast<int>(all[rank].tag)};
    if (all[rank].host == own.host) members[rank].local_rank = local_size++;
  }
  std::unique_ptr<Region> region =
      connect_region({concat(job_from_environment(), " on host ", own.host), *members[info.rank].local_rank,
                      local_size, timeouts.join});
  return communicator_over(collectives_over(std::make_unique<Exchange>(
      info.rank, std::move(members), std::move(region), &network, timeouts.stall)));
}

std::string describe_mpi() {
  try {
    load_mpi_module();
    return "usable between hosts, under mpirun or srun";
  } catch (const InputError& error) {
    return concat("not usable: ", error.what());
  }
}

// This is the only place that chooses a transport. Keep describe_transports() in step with it.
std::shared_ptr<Communicator> join_on_cpus(const RankInfo& info, const Timeouts& timeouts) {
  if (info.local_size < info.world_size || environment(kHostGroup)) return join_hosts(info, timeouts);
  return join_local_ranks(job_from_environment(), info.rank, info.world_size, timeouts);
}

}  // namespace

std::vector<std::pair<std::string, std::string>> describe_transports() {
  return {{"shared memory", "usable within a host"}, {"mpi", describe_mpi()}};
}

RankInfo find_rank_info() {
  const RankInfo given = rank_from_environment().value_or(RankInfo());
  if (given.knows_host) return given;
  count_ranks_on_host(given);
  return *rank_from_environment();
}

std::shared_ptr<Communicator> join_world() {
  const RankInfo info = find_rank_info();
  if (info.world_size == 1) return single_rank();
  const Timeouts timeouts = timeouts_from_environment();
  const Module* vendor = accelerator::vendor_module();
  const DeviceBackend* backend = vendor == nullptr ? nullptr : backend_of(*vendor);
  if (backend == nullptr) return join_on_cpus(info, timeouts);
  const at::Device device = accelerator::device();
  return staged_on(device,
                   backend->join(info, device, timeouts, [&] { return join_on_cpus(info, timeouts); }));
}

std::shared_ptr<Communicator> join_local_ranks(const std::string& job, int rank, int size,
                                               const Timeouts& timeouts) {
  std::unique_ptr<Region> region = connect_region({job, rank, size, timeouts.join});
  std::vector<Exchange::Member> members(size);
  for (int peer = 0; peer < size; ++peer) members[peer] = {.global_rank = peer, .local_rank = peer};
  return communicator_over(collectives_over(
      std::make_unique<Exchange>(rank, std::move(members), std::move(region), nullptr, timeouts.stall)));
}

}  // namespace shoal::comm
