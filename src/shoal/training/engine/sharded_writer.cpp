#include "shoal/training/engine/sharded_writer.h"

#include <algorithm>
#include <optional>

#include "shoal/backend/comm/numbers.h"
#include "shoal/core/layout/balance.h"
#include "shoal/io/checkpoint/tensor_file.h"
#include "shoal/training/zero/gather_full.h"

namespace shoal::engine {
namespace {

struct FileJob {
  hub::PlannedFile plan;
  std::span<const SavedTensor> tensors;  // The rest of the plan's tensors are copied.
  const TensorSet* set;
  int writer = 0;
};

struct ChunkJob {
  size_t file;
  const SavedTensor* tensor;
  layout::Range range;
};

// Gives each file a writer. Returns, for each rank, the chunks of its files in the order of writing.
std::vector<std::vector<ChunkJob>> assign_chunks(std::vector<FileJob>& files, int ranks) {
  std::vector<double> bytes(files.size());
  for (size_t file = 0; file < files.size(); ++file) {
    for (const hub::StoredTensor& tensor : files[file].plan.tensors) {
      bytes[file] += static_cast<double>(tensor.bytes());
    }
  }
  const std::vector<int> writers = layout::balance(bytes, ranks);
  std::vector<std::vector<ChunkJob>> queues(ranks);
  for (size_t file = 0; file < files.size(); ++file) {
    files[file].writer = writers[file];
    for (const SavedTensor& tensor : files[file].tensors) {
      for (const layout::Range chunk : layout::chunks_of({0, tensor.shard->spec().whole_elements()})) {
        queues[writers[file]].push_back({file, &tensor, chunk});
      }
    }
  }
  return queues;
}

// Runs one collective, in which each rank with work left receives its next chunk. Returns this rank's chunk,
// if it has one.
at::Tensor gather_round(const zero::ShardedModel& model, const std::vector<std::vector<ChunkJob>>& queues,
                        size_t round) {
  std::vector<zero::GatherRequest> requests;
  for (int rank = 0; rank < std::ssize(queues); ++rank) {
    if (round >= queues[rank].size()) continue;
    const ChunkJob& job = queues[rank][round];
    requests.push_back({job.tensor->shard, job.tensor->field, job.range, rank});
  }
  for (const at::Tensor& values : zero::gather_full(model, requests)) {
    if (values.defined()) return values;
  }
  return {};
}

}  // namespace

std::vector<hub::StoredTensor> TensorSet::headers() const {
  std::vector<hub::StoredTensor> stored;
  stored.reserve(tensors.size());
  for (const SavedTensor& tensor : tensors) {
    stored.push_back({tensor.name, tensor.shard->spec().whole_shape(), tensor.dtype});
    if (tensor.transposes) std::ranges::reverse(stored.back().shape);
  }
  for (const std::string& name : copied) stored.push_back(source->unquantized(name));
  return stored;
}

std::vector<checkpoint::FileRecord> write_tensors(const zero::ShardedModel& model, const fs::path& folder,
                                                  std::span<const TensorSet> sets) {
  comm::Communicator& world = model.world();
  std::vector<FileJob> files;
  for (const TensorSet& set : sets) {
    if (set.tensors.empty()) continue;
    const std::vector<hub::PlannedFile> plans =
        hub::plan_weight_files(set.headers(), set.max_file_bytes, set.stem);
    if (world.rank() == 0) checkpoint::write_index_if_sharded(folder, set.stem, plans);
    std::span<const SavedTensor> rest = set.tensors;
    for (const hub::PlannedFile& plan : plans) {
      const size_t count = std::min(plan.tensors.size(), rest.size());
      files.push_back({plan, rest.first(count), &set});
      rest = rest.subspan(count);
    }
  }

  const std::vector<std::vector<ChunkJob>> queues = assign_chunks(files, world.size());
  const std::vector<ChunkJob>& mine = queues[world.rank()];
  size_t rounds = 0;
  for (const std::vector<ChunkJob>& queue : queues) rounds = std::max(rounds, queue.size());
  std::vector<std::optional<checkpoint::TensorFileWriter>> writers(files.size());
  const auto writer_of = [&](size_t file) -> checkpoint::TensorFileWriter& {
    if (!writers[file]) writers[file].emplace(folder, files[file].plan, files[file].set->metadata);
    return *writers[file];
  };
  std::vector<at::Tensor> held;  // The chunks so far of a matrix that is to be transposed.
  for (size_t round = 0; round < rounds; ++round) {
    at::Tensor values = gather_round(model, queues, round);
    if (round >= mine.size()) continue;
    const auto& [file, tensor, range] = mine[round];
    if (tensor->transposes) {
      const layout::TensorSpec& spec = tensor->shard->spec();
      held.push_back(values);
      if (range.end < spec.whole_elements()) continue;
      values = at::cat(std::exchange(held, {})).view(spec.whole_shape()).t().flatten();
    }
    writer_of(file).append(values, tensor->dtype);
  }

  std::vector<int64_t> findings(2 * files.size());  // Each file's size and checksum, from its one writer.
  for (size_t file = 0; file < files.size(); ++file) {
    const FileJob& job = files[file];
    if (job.writer != world.rank()) continue;
    for (const hub::StoredTensor& tensor : std::span(job.plan.tensors).subspan(job.tensors.size())) {
      writer_of(file).copy(*job.set->source, tensor.name);
    }
    const checkpoint::FileRecord record = writer_of(file).finish();
    findings[2 * file] = record.bytes;
    findings[2 * file + 1] = static_cast<int64_t>(record.checksum);
  }
  comm::all_reduce_numbers<int64_t>(world, findings, comm::Reduction::Sum, "written files");
  std::vector<checkpoint::FileRecord> records;
  records.reserve(files.size());
  for (size_t file = 0; file < files.size(); ++file) {
    records.push_back(
        {files[file].plan.name, findings[2 * file], static_cast<uint64_t>(findings[2 * file + 1])});
  }
  return records;
}

}  // namespace shoal::engine
