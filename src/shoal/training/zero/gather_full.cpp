#include "shoal/training/zero/gather_full.h"

#include <numeric>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/layout/shares.h"

namespace shoal::zero {
namespace {

// One side of an all-to-all: the tensors to send to each rank, or to fill from it. Sender and receiver add
// them in the same order. They travel as bytes, so their dtypes may differ.
class Messages {
 public:
  explicit Messages(int ranks) : by_rank_(ranks), bytes_(ranks) {}

  void add(int rank, const at::Tensor& tensor) {
    by_rank_[rank].push_back(tensor.view(at::kByte));
    bytes_[rank] += static_cast<int64_t>(tensor.nbytes());
  }

  std::span<const int64_t> bytes() const { return bytes_; }

  at::Tensor make_buffer() const {
    return at::empty({std::accumulate(bytes_.begin(), bytes_.end(), int64_t{0})},
                     at::device(accelerator::device()).dtype(at::kByte));
  }

  // Calls `function` with each tensor and its view in the all-to-all's buffer.
  template <typename Function>
  void for_each(const at::Tensor& buffer, const Function& function) const {
    int64_t offset = 0;
    for (const std::vector<at::Tensor>& messages : by_rank_) {
      for (const at::Tensor& message : messages) {
        function(message, buffer.narrow(0, offset, message.numel()).view_as(message));
        offset += message.numel();
      }
    }
  }

 private:
  std::vector<std::vector<at::Tensor>> by_rank_;
  std::vector<int64_t> bytes_;
};

enum class Direction { Gather, Scatter };

// Scattering writes to every replica, but gathering reads only the replica that the receiver belongs to.
bool is_source(const layout::DeviceMesh& mesh, const GatherRequest& request, int holder) {
  const BufferKey& key = request.shard->key();
  const layout::AxisSet copies =
      request.shard->spec().split.cuts() ? key.replicated : key.replicated | key.split;
  return mesh.index(holder, copies) == mesh.index(request.rank, copies);
}

// A strided view of one side of the stripes. `flat` starts at element `first` of that side's tensor.
at::Tensor view_of(const at::Tensor& flat, int64_t first, const layout::Stripes& stripes,
                   layout::Stripes::Side side) {
  if (!flat.defined()) return {};
  return flat.as_strided({stripes.count, stripes.length}, {side.stride, 1},
                         flat.storage_offset() + side.begin - first);
}

void exchange(const ShardedModel& model, std::span<const GatherRequest> requests,
              std::span<const at::Tensor> full_ranges, Direction direction) {
  comm::Communicator& world = model.world();
  const layout::DeviceMesh& mesh = model.policy().mesh;
  const bool gathering = direction == Direction::Gather;
  Messages sent(world.size()), received(world.size());
  std::vector<std::function<void()>> writes;  // These run after the values have arrived.
  const auto move = [&](const GatherRequest& request, const at::Tensor& full, int holder) {
    const layout::TensorSpec& spec = request.shard->spec();
    const int split_rank = mesh.index(holder, request.shard->key().split);
    const layout::Range part =
        request.shard->range_on(holder).overlap(layout::share_within(spec, split_rank, request.range));
    if (part.empty()) return;
    at::Tensor shard;
    if (holder == world.rank() && gathering) {
      shard = request.shard->read(request.state, part);
    } else if (holder == world.rank()) {
      shard = at::empty({part.size()}, accelerator::options(request.shard->dtype(request.state)));
      writes.emplace_back([&request, part, shard] { request.shard->write(request.state, part, shard); });
    }
    for (const layout::Stripes& stripes : layout::stripes_of(spec, split_rank, part)) {
      const at::Tensor in_shard = view_of(shard, part.begin, stripes, stripes.share);
      const at::Tensor in_full = view_of(full, request.range.begin, stripes, stripes.whole);
      if (in_shard.defined() && in_full.defined()) {
        gathering ? in_full.copy_(in_shard) : in_shard.copy_(in_full);
      } else if (in_shard.defined()) {
        (gathering ? sent : received).add(request.rank, in_shard);
      } else {
        (gathering ? received : sent).add(holder, in_full);
      }
    }
  };
  for (size_t i = 0; i < requests.size(); ++i) {
    const bool mine = requests[i].rank == world.rank();
    for (int holder = 0; holder < mesh.size(); ++holder) {
      if ((mine || holder == world.rank()) && (!gathering || is_source(mesh, requests[i], holder))) {
        move(requests[i], mine ? full_ranges[i] : at::Tensor(), holder);
      }
    }
  }
  const at::Tensor outgoing = sent.make_buffer();
  const at::Tensor incoming = received.make_buffer();
  sent.for_each(outgoing, [](const at::Tensor& message, const at::Tensor& place) { place.copy_(message); });
  world.all_to_all(incoming, received.bytes(), outgoing, sent.bytes(), "gathering or scattering shards");
  received.for_each(incoming,
                    [](const at::Tensor& message, const at::Tensor& place) { message.copy_(place); });
  for (const auto& write : writes) write();
}

}  // namespace

std::vector<at::Tensor> gather_full(const ShardedModel& model, std::span<const GatherRequest> requests) {
  std::vector<at::Tensor> full_ranges(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    const GatherRequest& request = requests[i];
    if (request.rank != model.world().rank()) continue;
    full_ranges[i] =
        at::empty({request.range.size()}, accelerator::options(request.shard->dtype(request.state)));
  }
  exchange(model, requests, full_ranges, Direction::Gather);
  return full_ranges;
}

at::Tensor gather_full_tensor(const ShardedModel& model, const ParamShard& shard, ModelState state,
                              std::optional<int> only) {
  std::vector<GatherRequest> requests;
  for (int rank = 0; rank < model.world().size(); ++rank) {
    if (only.value_or(rank) == rank) {
      requests.push_back({&shard, state, {0, shard.spec().whole_elements()}, rank});
    }
  }
  for (const at::Tensor& values : gather_full(model, requests)) {
    if (values.defined()) return values.view(shard.spec().whole_shape());
  }
  return {};
}

void scatter_full(const ShardedModel& model, std::span<const GatherRequest> requests,
                  std::span<const at::Tensor> values) {
  exchange(model, requests, values, Direction::Scatter);
}

at::Tensor share_of(const layout::Split& split, const at::Tensor& full) {
  if (!split.cuts()) return full;
  std::vector<at::Tensor> parts;
  for (const layout::Range range : split.own())
    parts.push_back(full.narrow(split.axis, range.begin, range.size()));
  return at::cat(parts, split.axis);
}

}  // namespace shoal::zero
