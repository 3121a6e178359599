#include "shoal/comm/local/shared_memory.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "shoal/base/error.h"
#include "shoal/base/parallel.h"
#include "shoal/comm/local/region.h"
#include "shoal/comm/reduce.h"

// Offsets and lengths are in bytes. A byte is copied into the region once, and is copied or summed straight
// out of it; a rank's own share does not pass through it.
namespace shoal::comm {
namespace {

constexpr int64_t kCacheLine = 64;

// An all-to-all needs, for each rank, a lane of one cache line and two counts.
constexpr int kMaxRanks = Region::kBufferBytes / (2 * kCacheLine);

// Up to here, the second wait of a split all-reduce costs more than every rank reading everything.
constexpr int64_t kDirectReduceBytes = 16 << 10;

struct Piece {
  int64_t offset;
  int64_t length;
};

// The part of [0, total) that lies in [offset, offset + length).
Piece clip(int64_t offset, int64_t length, int64_t total) {
  return {std::min(offset, total), std::clamp<int64_t>(total - offset, 0, length)};
}

// Visits [0, total) in pieces of `step`. An empty call gets one round too, in which the ranks compare it.
template <typename Visit>
void for_each_piece(int64_t total, int64_t step, const Visit& visit) {
  for (int64_t offset = 0; offset == 0 || offset < total; offset += step) visit(clip(offset, step, total));
}

class SharedMemory final : public Transport {
 public:
  explicit SharedMemory(Seat seat) : region_(std::move(seat)), sources_(region_.size()) {}

  int rank() const override { return region_.rank(); }
  int size() const override { return region_.size(); }

  void all_reduce(const Call& call, std::byte* values) override {
    // Between two ranks, splitting saves no traffic.
    if (size() <= 2 || call.bytes() <= kDirectReduceBytes) {
      for_each_piece(call.bytes(), Region::kBufferBytes,
                     [&](Piece piece) { reduce_everywhere(call, values + piece.offset, piece.length); });
      return;
    }
    for_each_piece(call.bytes(), lane_bytes() * size(), [&](Piece piece) {
      const int64_t share = round_up(ceil_div(piece.length, size()), kCacheLine);
      const auto slice_of = [&](int owner) {
        return clip(piece.offset + owner * share, share, piece.offset + piece.length);
      };
      std::byte* own = values + slice_of(rank()).offset;
      reduce_slices(call, own, values, slice_of);
      gather_slices(call, values, own, slice_of);
    });
  }

  void all_gather(const Call& call, std::byte* whole, const std::byte* part) override {
    const int64_t part_bytes = call.bytes() / size();
    for_each_piece(part_bytes, Region::kBufferBytes, [&](Piece piece) {
      gather_slices(call, whole, part + piece.offset, InEachPart{piece, part_bytes});
    });
  }

  void reduce_scatter(const Call& call, std::byte* part, const std::byte* whole) override {
    const int64_t part_bytes = call.bytes() / size();
    for_each_piece(part_bytes, lane_bytes(), [&](Piece piece) {
      reduce_slices(call, part + piece.offset, whole, InEachPart{piece, part_bytes});
    });
  }

  // The first round also carries each rank's counts, from which all learn how many rounds there are.
  void all_to_all(const Call& call, std::byte* received, std::span<const int64_t> receive_counts,
                  const std::byte* sent, std::span<const int64_t> send_counts) override {
    const int64_t header = round_up(static_cast<int64_t>(2 * send_counts.size_bytes()), kCacheLine);
    const int64_t lane = lane_bytes(header);
    std::copy(
        receive_counts.begin(), receive_counts.end(),
        std::copy(send_counts.begin(), send_counts.end(), reinterpret_cast<int64_t*>(region_.outbox())));
    for (int64_t offset = 0, longest = 1; offset < longest; offset += lane) {
      const auto for_each_run = [&](std::span<const int64_t> counts, const auto& visit) {
        int64_t start = 0;
        for (int peer = 0; peer < size(); ++peer) {
          const int64_t run = counts[peer] * call.element_bytes();
          const Piece piece = clip(offset, lane, run);
          visit(peer, Piece{start + piece.offset, piece.length});
          start += run;
        }
      };
      const std::byte* own = nullptr;
      for_each_run(send_counts, [&](int peer, Piece piece) {
        if (peer == rank()) {
          own = sent + piece.offset;
        } else {
          copy_bytes(region_.outbox() + header + lane_of(rank(), peer) * lane, sent + piece.offset,
                     piece.length);
        }
      });
      region_.exchange(call);
      if (offset == 0) longest = longest_agreed_run(call);
      for_each_run(receive_counts, [&](int peer, Piece piece) {
        const std::byte* from =
            peer == rank() ? own : region_.inbox(peer) + header + lane_of(peer, rank()) * lane;
        copy_bytes(received + piece.offset, from, piece.length);
      });
    }
  }

  void broadcast(const Call& call, std::byte* values) override {
    const int root = call.signature.root;
    for_each_piece(call.bytes(), Region::kBufferBytes, [&](Piece piece) {
      if (rank() == root) copy_bytes(region_.outbox(), values + piece.offset, piece.length);
      region_.exchange(call);
      if (rank() != root) copy_bytes(values + piece.offset, region_.inbox(root), piece.length);
    });
  }

  void barrier(const Call& call) override { region_.exchange(call); }

  std::unique_ptr<Transport> split(const Call& call, int color) override {
    const auto tell = [&](int64_t number) {
      *reinterpret_cast<int64_t*>(region_.outbox()) = number;
      region_.exchange(call);
    };
    const auto told_by = [&](int peer) { return *reinterpret_cast<const int64_t*>(region_.inbox(peer)); };
    tell(color);
    std::vector<int> members;
    for (int peer = 0; peer < size(); ++peer) {
      if (told_by(peer) == color) members.push_back(peer);
    }
    Seat seat{.rank = static_cast<int>(std::find(members.begin(), members.end(), rank()) - members.begin()),
              .size = static_cast<int>(members.size())};
    tell(seat.rank == 0 ? extend_memory(region_.seat().memory, Region::bytes_for(seat.size)) : 0);
    seat.start = told_by(members[0]);
    seat.memory = reserve_seat(region_.seat().memory, seat.start + seat.rank);
    region_.exchange(call);  // A rank that has not yet taken its seat would be taken for lost.
    return std::make_unique<SharedMemory>(std::move(seat));
  }

 private:
  // Finds the same piece in each rank's part of a whole.
  struct InEachPart {
    Piece piece;
    int64_t part_bytes;

    Piece operator()(int owner) const { return {owner * part_bytes + piece.offset, piece.length}; }
  };

  // Where each peer gets other data, a buffer is cut into a lane for each.
  int64_t lane_bytes(int64_t reserved = 0) const {
    return (Region::kBufferBytes - reserved) / std::max(1, size() - 1) / kCacheLine * kCacheLine;
  }

  static int lane_of(int sender, int receiver) { return receiver < sender ? receiver : receiver - 1; }

  // One round, in which every rank reduces all of `values`.
  void reduce_everywhere(const Call& call, std::byte* values, int64_t length) {
    copy_bytes(region_.outbox(), values, length);
    region_.exchange(call);
    for (int peer = 0; peer < size(); ++peer) sources_[peer] = peer == rank() ? values : region_.inbox(peer);
    reduce_sources(call, values, length);
  }

  // One round, in which each rank r reduces slice_of(r) of every `whole` into its `result`.
  template <typename SliceOf>
  void reduce_slices(const Call& call, std::byte* result, const std::byte* whole, const SliceOf& slice_of) {
    const int64_t lane = lane_bytes();
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      const Piece slice = slice_of(peer);
      copy_bytes(region_.outbox() + lane_of(rank(), peer) * lane, whole + slice.offset, slice.length);
    }
    region_.exchange(call);
    const Piece own = slice_of(rank());
    for (int peer = 0; peer < size(); ++peer) {
      sources_[peer] =
          peer == rank() ? whole + own.offset : region_.inbox(peer) + lane_of(peer, rank()) * lane;
    }
    reduce_sources(call, result, own.length);
  }

  // One round, in which the `own` of each rank r goes to slice_of(r) of every `whole`.
  template <typename SliceOf>
  void gather_slices(const Call& call, std::byte* whole, const std::byte* own, const SliceOf& slice_of) {
    copy_bytes(region_.outbox(), own, slice_of(rank()).length);
    region_.exchange(call);
    for (int peer = 0; peer < size(); ++peer) {
      const Piece slice = slice_of(peer);
      copy_bytes(whole + slice.offset, peer == rank() ? own : region_.inbox(peer), slice.length);
    }
  }

  void reduce_sources(const Call& call, std::byte* result, int64_t length) const {
    reducer_for(call.signature.type, call.signature.reduction)(result, sources_,
                                                               length / call.element_bytes());
  }

  // Every rank checks every pair of counts, so that all throw or none does.
  int64_t longest_agreed_run(const Call& call) const {
    const auto counts_of = [&](int peer) { return reinterpret_cast<const int64_t*>(region_.inbox(peer)); };
    int64_t longest = 0;
    for (int sender = 0; sender < size(); ++sender) {
      for (int receiver = 0; receiver < size(); ++receiver) {
        const int64_t sent = counts_of(sender)[receiver];
        const int64_t expected = counts_of(receiver)[size() + sender];
        if (sent != expected) {
          fail("the ranks disagree in the ", describe(call), ": rank ", sender, " sends ", sent,
               ", but rank ", receiver, " expects ", expected);
        }
        longest = std::max(longest, sent);
      }
    }
    return longest * call.element_bytes();
  }

  Region region_;
  std::vector<const std::byte*> sources_;  // One for each rank; kept here so that a call allocates nothing.
};

}  // namespace

std::unique_ptr<Transport> shared_memory_transport(const Meeting& meeting) {
  require(meeting.size <= kMaxRanks, meeting.size, " ranks are too many; one host takes at most ", kMaxRanks);
  return std::make_unique<SharedMemory>(meet(meeting, Region::bytes_for(meeting.size)));
}

}  // namespace shoal::comm
