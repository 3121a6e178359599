#include "shoal/training/zero/regroup.h"

#include <numeric>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/layout/shares.h"

namespace shoal::zero {
namespace {

// Tensors to send to each rank, or to fill from it, in an order that both sides share. They travel as
// bytes, so their dtypes may differ.
class Parcels {
 public:
  explicit Parcels(int ranks) : by_rank_(ranks), bytes_(ranks) {}

  void add(int rank, const at::Tensor& tensor) {
    by_rank_[rank].push_back(tensor.view(at::kByte));
    bytes_[rank] += static_cast<int64_t>(tensor.nbytes());
  }

  std::span<const int64_t> bytes() const { return bytes_; }

  at::Tensor make_buffer() const {
    return at::empty({std::accumulate(bytes_.begin(), bytes_.end(), int64_t{0})},
                     at::device(accelerator::device()).dtype(at::kByte));
  }

  // Calls visit(parcel, its place in the buffer).
  template <typename Visit>
  void for_each(const at::Tensor& buffer, const Visit& visit) const {
    int64_t offset = 0;
    for (const std::vector<at::Tensor>& parcels : by_rank_) {
      for (const at::Tensor& parcel : parcels) {
        visit(parcel, buffer.narrow(0, offset, parcel.numel()).view_as(parcel));
        offset += parcel.numel();
      }
    }
  }

 private:
  std::vector<std::vector<at::Tensor>> by_rank_;
  std::vector<int64_t> bytes_;
};

enum class Direction { ToWholes, ToPieces };

// Every holder takes part in distributing, but collecting needs only the nearest copy.
bool is_needed(const layout::Mesh& mesh, const Request& request, int holder) {
  return mesh.replica_of(holder) == mesh.replica_of(request.rank) &&
         (request.piece->spec().split.cuts() ||
          mesh.tensor_rank_of(holder) == mesh.tensor_rank_of(request.rank));
}

// One side of the stripes, in a flat tensor that starts at element `first` of that side.
at::Tensor view_of(const at::Tensor& flat, int64_t first, const layout::Stripes& stripes,
                   layout::Stripes::Side side) {
  if (!flat.defined()) return {};
  return flat.as_strided({stripes.count, stripes.length}, {side.stride, 1},
                         flat.storage_offset() + side.begin - first);
}

void exchange(const ShardedModel& model, std::span<const Request> requests,
              std::span<const at::Tensor> wholes, Direction direction) {
  comm::Communicator& world = model.world();
  const layout::Mesh& mesh = model.policy().mesh;
  const bool collecting = direction == Direction::ToWholes;
  Parcels sent(world.size()), received(world.size());
  std::vector<std::function<void()>> writes;  // Once the values have arrived.
  const auto move = [&](const Request& request, const at::Tensor& whole, int holder) {
    const layout::TensorSpec& spec = request.piece->spec();
    const int tensor_rank = mesh.tensor_rank_of(holder);
    const layout::Range part =
        request.piece->range_on(holder).overlap(layout::share_within(spec, tensor_rank, request.range));
    if (part.empty()) return;
    at::Tensor piece;
    if (holder == world.rank() && collecting) {
      piece = request.piece->read(request.field, part);
    } else if (holder == world.rank()) {
      piece = at::empty({part.size()}, accelerator::options(request.piece->dtype(request.field)));
      writes.emplace_back([&request, part, piece] { request.piece->write(request.field, part, piece); });
    }
    for (const layout::Stripes& stripes : layout::stripes_of(spec, tensor_rank, part)) {
      const at::Tensor in_piece = view_of(piece, part.begin, stripes, stripes.share);
      const at::Tensor in_whole = view_of(whole, request.range.begin, stripes, stripes.whole);
      if (in_piece.defined() && in_whole.defined()) {
        collecting ? in_whole.copy_(in_piece) : in_piece.copy_(in_whole);
      } else if (in_piece.defined()) {
        (collecting ? sent : received).add(request.rank, in_piece);
      } else {
        (collecting ? received : sent).add(holder, in_whole);
      }
    }
  };
  for (size_t i = 0; i < requests.size(); ++i) {
    const bool mine = requests[i].rank == world.rank();
    for (int holder = 0; holder < mesh.size(); ++holder) {
      if ((mine || holder == world.rank()) && (!collecting || is_needed(mesh, requests[i], holder))) {
        move(requests[i], mine ? wholes[i] : at::Tensor(), holder);
      }
    }
  }
  const at::Tensor outgoing = sent.make_buffer();
  const at::Tensor incoming = received.make_buffer();
  sent.for_each(outgoing, [](const at::Tensor& parcel, const at::Tensor& place) { place.copy_(parcel); });
  world.all_to_all(incoming, received.bytes(), outgoing, sent.bytes(), "regrouping of pieces");
  received.for_each(incoming, [](const at::Tensor& parcel, const at::Tensor& place) { parcel.copy_(place); });
  for (const auto& write : writes) write();
}

}  // namespace

std::vector<at::Tensor> collect(const ShardedModel& model, std::span<const Request> requests) {
  std::vector<at::Tensor> wholes(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    const Request& request = requests[i];
    if (request.rank != model.world().rank()) continue;
    wholes[i] = at::empty({request.range.size()}, accelerator::options(request.piece->dtype(request.field)));
  }
  exchange(model, requests, wholes, Direction::ToWholes);
  return wholes;
}

at::Tensor collect_whole(const ShardedModel& model, const Piece& piece, Field field,
                         std::optional<int> only) {
  std::vector<Request> requests;
  for (int rank = 0; rank < model.world().size(); ++rank) {
    if (only.value_or(rank) == rank) {
      requests.push_back({&piece, field, {0, piece.spec().whole_elements()}, rank});
    }
  }
  for (const at::Tensor& values : collect(model, requests)) {
    if (values.defined()) return values.view(piece.spec().whole_shape());
  }
  return {};
}

void distribute(const ShardedModel& model, std::span<const Request> requests,
                std::span<const at::Tensor> values) {
  exchange(model, requests, values, Direction::ToPieces);
}

at::Tensor share_of(const layout::Split& split, const at::Tensor& whole) {
  if (!split.cuts()) return whole;
  std::vector<at::Tensor> parts;
  for (const layout::Range range : split.own())
    parts.push_back(whole.narrow(split.axis, range.begin, range.size()));
  return at::cat(parts, split.axis);
}

}  // namespace shoal::zero
