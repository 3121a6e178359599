#include "shoal/io/checkpoint/tensor_file.h"

#include <fcntl.h>

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"

namespace shoal::checkpoint {

at::Tensor read_range(const hub::WeightFiles& files, const std::string& name, layout::Range range) {
  return read_runs(files, name, {&range, 1});
}

at::Tensor read_runs(const hub::WeightFiles& files, const std::string& name,
                     std::span<const layout::Range> runs) {
  const hub::StoredTensor* stored = files.find(name);
  ensure(stored != nullptr, "no file holds ", name);
  int64_t count = 0;
  for (const layout::Range run : runs) count += run.size();
  at::Tensor values = at::empty({count}, accelerator::scalar_type(stored->dtype));
  std::span rest(static_cast<std::byte*>(values.data_ptr()), values.nbytes());
  for (const layout::Range run : runs) {
    const size_t bytes = run.size() * bytes_of(stored->dtype);
    files.read(name, run.begin, rest.first(bytes));
    rest = rest.subspan(bytes);
  }
  return values;
}

TensorFileWriter::TensorFileWriter(const fs::path& folder, const hub::PlannedFile& plan,
                                   hub::Metadata metadata)
    : file_(folder / plan.name, File::Mode::Replace) {
  metadata["format"] = "pt";
  const std::string header = hub::safetensors_header(plan.tensors, metadata);
  write(std::as_bytes(std::span(header)));
}

void TensorFileWriter::append(const at::Tensor& values, DType dtype) {
  const at::Tensor stored = values.to(at::kCPU, accelerator::scalar_type(dtype)).contiguous();
  write({static_cast<const std::byte*>(stored.data_ptr()), stored.nbytes()});
}

void TensorFileWriter::copy(const hub::WeightFiles& files, const std::string& name) {
  const hub::StoredTensor tensor = files.unquantized(name);
  for (const layout::Range chunk : layout::chunks_of({0, tensor.elements()})) {
    if (tensor.other_dtype.empty()) {
      append(read_range(files, name, chunk), tensor.dtype);
      continue;
    }
    std::vector<std::byte> bytes(chunk.size() * tensor.element_bytes());
    files.read(name, chunk.begin, bytes);
    write(bytes);
  }
}

FileRecord TensorFileWriter::finish() {
  file_.sync();
  return {file_.path().filename(), file_.size(), checksum_.value()};
}

void TensorFileWriter::write(std::span<const std::byte> bytes) {
  checksum_.add(bytes);
  file_.write(bytes);
  // Starts the write-back now, so that it overlaps with gathering the next chunk. finish() reports errors.
  ::sync_file_range(file_.descriptor(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

void write_index_if_sharded(const fs::path& folder, const std::string& stem,
                            std::span<const hub::PlannedFile> plan) {
  if (plan.size() > 1) {
    write_file_atomically(folder / hub::weight_index_name(stem), hub::weight_index_text(plan));
  }
}

}  // namespace shoal::checkpoint
