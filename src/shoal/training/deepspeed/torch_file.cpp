#include "shoal/training/deepspeed/torch_file.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"

namespace shoal::deepspeed {

Extent Extent::part(layout::Range wanted) const {
  return {member, dtype, range.overlap({range.begin + wanted.begin, range.begin + wanted.end})};
}

at::Tensor Extent::read() const {
  at::Tensor values = at::empty({range.size()}, accelerator::scalar_type(dtype));
  File(member->archive, File::Mode::Read)
      .read_at(member->offset + range.begin * bytes_of(dtype),
               {static_cast<std::byte*>(values.data_ptr()), values.nbytes()});
  return values;
}

TorchFile::TorchFile(const fs::path& path)
    : members_(hub::list_zip(path)),
      pickle_(hub::read_pickle(path, members_), concat(path)),
      root_(pickle_.root(), concat(path), "this is not a ZeRO checkpoint that Shoal can import") {}

TorchFile::Tensor TorchFile::tensor(const Value& value) const {
  const hub::PickledTensor pickled(value);
  const hub::StoredTensor& stored = pickled.tensor;
  value.expect(pickled.is_contiguous(), "contiguous");
  value.expect(stored.other_dtype.empty(), "in fp32, fp16 or bf16");
  const auto member = members_.find("data/" + pickled.storage);
  value.expect(member != members_.end(), "a member of the archive");
  const Extent storage{member->second, stored.dtype, {0, member->second->bytes / stored.element_bytes()}};
  const Extent extent = storage.part({pickled.view.offset, pickled.view.offset + stored.elements()});
  value.expect(extent.range.size() == stored.elements(), "no larger than its data");
  return {{stored.shape, stored.elements()}, extent};
}

}  // namespace shoal::deepspeed
