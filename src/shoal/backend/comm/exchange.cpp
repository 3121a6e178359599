#include "shoal/backend/comm/exchange.h"

#include <utility>

#include "shoal/backend/comm/communicator.h"
#include "shoal/backend/comm/transport.h"
#include "shoal/core/error.h"
#include "shoal/core/strings.h"

namespace shoal::comm {
namespace {

using Clock = std::chrono::steady_clock;

// How often a waiting rank checks on the others.
constexpr std::chrono::milliseconds kWatchInterval(50);

// A longer gap between two checks means that the job was suspended, which does not count as a stall.
constexpr std::chrono::seconds kLongestGap(1);

std::string ranks_named(const std::vector<int>& ranks) { return "rank " + join(ranks, " and rank "); }

}  // namespace

Exchange::Exchange(int rank, std::vector<Member> members, std::unique_ptr<Region> region, Network* network,
                   std::chrono::seconds stall_timeout)
    : rank_(rank),
      members_(std::move(members)),
      region_(std::move(region)),
      network_(network),
      stall_timeout_(stall_timeout) {
  // All-to-all sends two counts for each rank in one message, and needs at least a cache line for each peer.
  require(size() <= kMaxMessageBytes / kCacheLine, size(), " ranks are too many; a job takes at most ",
          kMaxMessageBytes / kCacheLine);
  std::vector<Links::Address> addresses;
  for (int peer = 0; peer < size(); ++peer) {
    if (!members_[peer].local_rank)
      addresses.push_back({peer, members_[peer].global_rank, members_[peer].tag});
  }
  if (!addresses.empty()) {
    links_ = std::make_unique<Links>(*network_, addresses, members_[rank_].tag, kMaxMessageBytes);
  }
}

int64_t Exchange::outbox_offset(int sender, int receiver) const {
  return (receiver < sender ? receiver : receiver - 1) * max_bytes_per_peer();
}

void Exchange::send_to_all(const std::byte* bytes, int64_t length) {
  sent_bytes += length * (size() - 1);
  if (region_->size() > 1) copy_bytes(region_->outbox(), bytes, length);
  if (links_) links_->send_to_all(bytes, length);
}

void Exchange::send_to(int peer, const std::byte* bytes, int64_t length) {
  sent_bytes += length;
  if (members_[peer].local_rank) {
    copy_bytes(region_->outbox() + outbox_offset(rank_, peer), bytes, length);
  } else {
    links_->send_to(peer, bytes, length);
  }
}

const std::byte* Exchange::message_to_all(int sender) const {
  const std::optional<int> local_rank = members_[sender].local_rank;
  return local_rank ? region_->inbox(*local_rank) : links_->inbox(sender);
}

const std::byte* Exchange::message_to_me(int sender) const {
  return message_to_all(sender) + (members_[sender].local_rank ? outbox_offset(sender, rank_) : 0);
}

void Exchange::complete(const Call& call) {
  const Label label = label_of(call);
  region_->post(label);
  if (links_) links_->post(label);
  wait_for_peers(call);
  region_->finish_round();
  check_agreement();
}

void Exchange::wait_for_peers(const Call& call) {
  const Clock::time_point start = Clock::now();
  Clock::time_point last_watch = start;
  Clock::duration stalled{};
  const auto watch = [&] {
    const Clock::duration gap = Clock::now() - last_watch;
    if (gap < kWatchInterval) return;
    last_watch += gap;
    check_alive(call);
    if (call.signature.operation == Operation::Await && !has_arrived(call.signature.root)) return;
    stalled += std::min<Clock::duration>(gap, kLongestGap);
    if (stall_timeout_.count() > 0 && stalled >= stall_timeout_) check_none_is_late(call);
  };
  // The network comes first, since its transfers advance only while they are polled.
  while (links_ && !links_->poll()) {
    pause_between_polls(Clock::now() - start);
    watch();
  }
  for (int local_rank = 0; local_rank < region_->size(); ++local_rank) {
    if (region_->spin_for(local_rank)) continue;
    while (!region_->sleep_for(local_rank, kWatchInterval)) watch();
  }
}

bool Exchange::has_arrived(int peer) const {
  const std::optional<int> local_rank = members_[peer].local_rank;
  return local_rank ? region_->has_posted(*local_rank) : links_->has_arrived(peer);
}

void Exchange::check_alive(const Call& call) const {
  std::vector<int> lost;
  std::vector<int> silent;
  for (int peer = 0; peer < size(); ++peer) {
    const Member& member = members_[peer];
    if (peer == rank_) continue;
    if (member.local_rank ? region_->is_lost(*member.local_rank) : links_->is_lost(peer))
      lost.push_back(member.global_rank);
    if (!member.local_rank && network_->is_silent(member.global_rank)) silent.push_back(member.global_rank);
  }
  if (!silent.empty()) {
    fail("nothing has come from ", ranks_named(silent), " for ", network_->link_timeout().count(), " s",
         describe_wait(call),
         "; a link is cut, or a host is down or frozen (SHOAL_LINK_TIMEOUT sets a longer wait)");
  }
  if (!lost.empty()) throw PeerLost(concat(ranks_named(lost), " ended or left", describe_wait(call)));
}

void Exchange::check_none_is_late(const Call& call) const {
  std::vector<int> late;
  for (int peer = 0; peer < size(); ++peer) {
    if (!has_arrived(peer)) late.push_back(global_rank(peer));
  }
  ensure(late.empty(), ranks_named(late), " stalled for ", stall_timeout_.count(), " s", describe_wait(call),
         "; SHOAL_STALL_TIMEOUT sets a longer wait, or with 0 no limit");
}

std::string Exchange::describe_wait(const Call& call) const {
  const int64_t step = current_step;
  return concat(" while rank ", global_rank(rank_), " waited in the ", describe(call),
                step > 0 ? concat(", in step ", step) : "");
}

// Every rank compares with rank 0's call, so that all report the same error.
void Exchange::check_agreement() const {
  const auto label_from = [&](int peer) -> const Label& {
    const std::optional<int> local_rank = members_[peer].local_rank;
    return local_rank ? region_->label(*local_rank) : links_->label(peer);
  };
  const Label& first = label_from(0);
  for (int peer = 1; peer < size(); ++peer) {
    const Label& other = label_from(peer);
    if (other.signature != first.signature || other.what_hash != first.what_hash) {
      fail("the ranks disagree: rank ", global_rank(0), " called the ", describe(first.call()), ", but rank ",
           global_rank(peer), " called the ", describe(other.call()));
    }
  }
}

// On each host, the new group's ranks append a Region to the shared-memory file that they already have.
std::unique_ptr<Exchange> Exchange::split(const Call& call, int color) {
  struct Offer {
    int color;
    int tag;
  };
  const std::vector<Offer> offers = gather(call, Offer{color, links_ ? network_->new_tag() : 0});
  std::vector<Member> members;
  int new_rank = 0;
  int first_on_host = rank_;
  SharedMemoryHandle handle{.size = 0};
  for (int peer = 0; peer < size(); ++peer) {
    if (offers[peer].color != color) continue;
    if (peer == rank_) new_rank = static_cast<int>(members.size());
    members.push_back({.global_rank = global_rank(peer), .tag = offers[peer].tag});
    if (!members_[peer].local_rank) continue;
    members.back().local_rank = handle.size++;
    first_on_host = std::min(first_on_host, peer);
  }
  const Descriptor& file = region_->file();
  const int64_t start = first_on_host == rank_ ? extend_memory(file, Region::bytes_for(handle.size)) : 0;
  handle.start = gather(call, start)[first_on_host];
  handle.rank = *members[new_rank].local_rank;
  handle.memory = open_with_lock(file, handle.start + handle.rank);
  auto group = std::make_unique<Exchange>(
      new_rank, std::move(members), std::make_unique<Region>(std::move(handle), region_->has_own_core()),
      network_, stall_timeout_);
  complete(call);  // Until a rank holds its lock, the others would think that it had died.
  return group;
}

}  // namespace shoal::comm
