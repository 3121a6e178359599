#include <algorithm>
#include <utility>
#include <vector>

#include "shoal/backend/comm/exchange.h"
#include "shoal/backend/comm/transport.h"
#include "shoal/core/error.h"
#include "shoal/core/parallel.h"

// Offsets and lengths are in bytes. Data is copied into a message once, and the receiver copies or sums
// straight from there. A rank's own share never goes through a message.
namespace shoal::comm {
namespace {

// Up to this size, every rank reading everything is faster than reduce-scatter plus all-gather.
constexpr int64_t kDirectReduceBytes = 16 << 10;

// A chunk of this size is still in the core's cache when it is summed.
constexpr int64_t kCachedBytes = 64 << 10;

// A larger tensor is unlikely to be in the cache, so it is prefetched.
constexpr int64_t kUncachedBytes = 2 << 20;

struct Chunk {
  int64_t offset;
  int64_t length;
};

// Intersects [offset, offset + length) with [0, total).
Chunk clip(int64_t offset, int64_t length, int64_t total) {
  return {std::min(offset, total), std::clamp<int64_t>(total - offset, 0, length)};
}

// Visits [0, total) in chunks of `step`. An empty call still gets one round, so that mismatches are noticed.
template <typename Visit>
void for_each_chunk(int64_t total, int64_t step, const Visit& visit) {
  for (int64_t offset = 0; offset == 0 || offset < total; offset += step) visit(clip(offset, step, total));
}

class Collectives final : public Transport {
 public:
  explicit Collectives(std::unique_ptr<Exchange> exchange)
      : exchange_(std::move(exchange)), sources_(exchange_->size()) {}

  int rank() const override { return exchange_->rank(); }
  int size() const override { return exchange_->size(); }

  void all_reduce(const Call& call, std::byte* values) override {
    // With two ranks, reduce-scatter plus all-gather would save no traffic.
    if (size() <= 2 || call.bytes() <= kDirectReduceBytes) {
      for_each_chunk(call.bytes(), exchange_->spans_hosts() ? Exchange::kMaxMessageBytes : kCachedBytes,
                     [&](Chunk chunk) { reduce_everywhere(call, values + chunk.offset, chunk.length); });
      return;
    }
    for_each_chunk(call.bytes(), exchange_->max_bytes_per_peer() * size(), [&](Chunk chunk) {
      const int64_t share = round_up(ceil_div(chunk.length, size()), kCacheLine);
      const auto slice_of = [&](int owner) {
        return clip(chunk.offset + owner * share, share, chunk.offset + chunk.length);
      };
      std::byte* own = values + slice_of(rank()).offset;
      reduce_slices(call, own, values, slice_of);
      gather_slices(call, values, own, slice_of);
    });
  }

  void all_gather(const Call& call, std::byte* whole, const std::byte* part) override {
    const int64_t part_bytes = call.bytes() / size();
    for_each_chunk(part_bytes, Exchange::kMaxMessageBytes, [&](Chunk chunk) {
      gather_slices(call, whole, part + chunk.offset, InEachPart{chunk, part_bytes});
    });
  }

  void reduce_scatter(const Call& call, std::byte* part, const std::byte* whole) override {
    const int64_t part_bytes = call.bytes() / size();
    for_each_chunk(part_bytes, exchange_->max_bytes_per_peer(), [&](Chunk chunk) {
      reduce_slices(call, part + chunk.offset, whole, InEachPart{chunk, part_bytes});
    });
  }

  // The first round exchanges the split sizes, from which every rank learns how many rounds follow.
  void all_to_all(const Call& call, std::byte* received, std::span<const int64_t> receive_counts,
                  const std::byte* sent, std::span<const int64_t> send_counts) override {
    const int64_t longest = longest_split(call, send_counts, receive_counts);
    const int64_t per_peer = exchange_->max_bytes_per_peer();
    for (int64_t offset = 0; offset < longest; offset += per_peer) {
      const auto for_each_split = [&](std::span<const int64_t> counts, const auto& visit) {
        int64_t start = 0;
        for (int peer = 0; peer < size(); ++peer) {
          const int64_t run = counts[peer] * call.element_bytes();
          const Chunk chunk = clip(offset, per_peer, run);
          visit(peer, Chunk{start + chunk.offset, chunk.length});
          start += run;
        }
      };
      const std::byte* own = nullptr;
      for_each_split(send_counts, [&](int peer, Chunk chunk) {
        if (peer == rank()) {
          own = sent + chunk.offset;
        } else {
          exchange_->send_to(peer, sent + chunk.offset, chunk.length);
        }
      });
      exchange_->complete(call);
      for_each_split(receive_counts, [&](int peer, Chunk chunk) {
        copy_bytes(received + chunk.offset, peer == rank() ? own : exchange_->message_to_me(peer),
                   chunk.length);
      });
    }
  }

  void broadcast(const Call& call, std::byte* values) override {
    const int root = call.signature.root;
    for_each_chunk(call.bytes(), Exchange::kMaxMessageBytes, [&](Chunk chunk) {
      if (rank() == root) exchange_->send_to_all(values + chunk.offset, chunk.length);
      exchange_->complete(call);
      if (rank() != root) copy_bytes(values + chunk.offset, exchange_->message_to_all(root), chunk.length);
    });
  }

  void barrier(const Call& call) override { exchange_->complete(call); }

  std::unique_ptr<Transport> split(const Call& call, int color) override {
    return collectives_over(exchange_->split(call, color));
  }

 private:
  // Locates the same chunk within each rank's part of the full tensor.
  struct InEachPart {
    Chunk chunk;
    int64_t part_bytes;

    Chunk operator()(int owner) const { return {owner * part_bytes + chunk.offset, chunk.length}; }
  };

  // Runs one round, in which every rank reduces all of `values`.
  void reduce_everywhere(const Call& call, std::byte* values, int64_t length) {
    exchange_->send_to_all(values, length);
    exchange_->complete(call);
    for (int peer = 0; peer < size(); ++peer) {
      sources_[peer] = peer == rank() ? values : exchange_->message_to_all(peer);
    }
    reduce_sources(call, values, length);
  }

  // Runs one round, in which each rank r reduces slice_of(r) of all ranks' `whole` into its `result`.
  template <typename SliceOf>
  void reduce_slices(const Call& call, std::byte* result, const std::byte* whole, const SliceOf& slice_of) {
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      const Chunk slice = slice_of(peer);
      exchange_->send_to(peer, whole + slice.offset, slice.length);
    }
    exchange_->complete(call);
    const Chunk own = slice_of(rank());
    for (int peer = 0; peer < size(); ++peer) {
      sources_[peer] = peer == rank() ? whole + own.offset : exchange_->message_to_me(peer);
    }
    reduce_sources(call, result, own.length);
  }

  // Runs one round, which copies the `own` of each rank r to slice_of(r) of all ranks' `whole`.
  template <typename SliceOf>
  void gather_slices(const Call& call, std::byte* whole, const std::byte* own, const SliceOf& slice_of) {
    exchange_->send_to_all(own, slice_of(rank()).length);
    exchange_->complete(call);
    for (int peer = 0; peer < size(); ++peer) {
      const Chunk slice = slice_of(peer);
      copy_bytes(whole + slice.offset, peer == rank() ? own : exchange_->message_to_all(peer), slice.length);
    }
  }

  void reduce_sources(const Call& call, std::byte* result, int64_t length) const {
    reducer_for(call.signature.type, call.signature.reduction)(
        result, sources_, length / call.element_bytes(), call.bytes() > kUncachedBytes);
  }

  // Every rank checks every pair of counts, so that either all ranks throw or none does.
  int64_t longest_split(const Call& call, std::span<const int64_t> send_counts,
                        std::span<const int64_t> receive_counts) {
    std::vector<int64_t> own(send_counts.begin(), send_counts.end());
    own.insert(own.end(), receive_counts.begin(), receive_counts.end());
    exchange_->send_to_all(reinterpret_cast<const std::byte*>(own.data()), std::span(own).size_bytes());
    exchange_->complete(call);
    const auto counts_of = [&](int peer) {
      return peer == rank() ? own.data() : reinterpret_cast<const int64_t*>(exchange_->message_to_all(peer));
    };
    int64_t longest = 0;
    for (int sender = 0; sender < size(); ++sender) {
      for (int receiver = 0; receiver < size(); ++receiver) {
        const int64_t sent = counts_of(sender)[receiver];
        const int64_t expected = counts_of(receiver)[size() + sender];
        if (sent != expected) {
          fail("the ranks disagree in the ", describe(call), ": rank ", exchange_->global_rank(sender),
               " sends ", sent, ", but rank ", exchange_->global_rank(receiver), " expects ", expected);
        }
        longest = std::max(longest, sent);
      }
    }
    return longest * call.element_bytes();
  }

  std::unique_ptr<Exchange> exchange_;
  std::vector<const std::byte*> sources_;  // One for each rank. It is a member so that calls do not allocate.
};

}  // namespace

std::unique_ptr<Transport> collectives_over(std::unique_ptr<Exchange> exchange) {
  return std::make_unique<Collectives>(std::move(exchange));
}

}  // namespace shoal::comm
