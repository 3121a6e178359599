#include "shoal/training/deepspeed/torch_file.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/error.h"

namespace shoal::deepspeed {
namespace {

constexpr int64_t kMaxPickleBytes = 1 << 28;

std::string read_pickle(const fs::path& path, const ZipMembers& members) {
  const auto pickle = members.find("data.pkl"), order = members.find("byteorder");
  require(pickle != members.end(), path, " has no data.pkl, so torch.save did not write it");
  require(pickle->second->bytes <= kMaxPickleBytes, path, " holds a pickle of over ", kMaxPickleBytes,
          " bytes; save it with less client state");
  require(order == members.end() || (order->second->bytes == 6 && order->second->read() == "little"), path,
          " is not little-endian; load it with torch on this machine and save it again");
  return pickle->second->read();
}

// Returns (storage, offset, shape, strides, ...), unwrapping a Parameter or a tensor that has attributes.
Value tensor_arguments(const Value& value) {
  const bool is_parameter = value.name().starts_with("torch._utils._rebuild_parameter");
  const Value call = is_parameter ? value.arguments().item(0) : value;
  const bool wrapped = call.name() == "torch._tensor._rebuild_from_type_v2";
  const Value builder = wrapped ? call.arguments().item(0) : call;
  builder.expect(builder.name() == "torch._utils._rebuild_tensor_v2", "a tensor");
  return wrapped ? call.arguments().item(2) : call.arguments();
}

bool is_contiguous(const Shape& shape, const Value& strides) {
  if (shape.elements == 0) return true;
  int64_t stride = shape.elements;
  for (size_t axis = 0; axis < shape.sizes.size(); ++axis) {
    stride /= shape.sizes[axis];
    if (shape.sizes[axis] > 1 && strides.item(axis).count() != stride) return false;
  }
  return true;
}

DType dtype_of_storage(const Value& type) {
  if (type.name() == "torch.HalfStorage") return DType::Fp16;
  if (type.name() == "torch.BFloat16Storage") return DType::Bf16;
  type.expect(type.name() == "torch.FloatStorage", "a storage of fp32, fp16 or bf16");
  return DType::Fp32;
}

}  // namespace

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

Shape read_shape(const Value& value) {
  Shape shape;
  for (const Value& size : (value.name() == "torch.Size" ? value.arguments().item(0) : value).items()) {
    shape.sizes.push_back(size.count());
    value.expect(shape.sizes.size() <= 8 && size.count() <= kMaxCount / std::max<int64_t>(shape.elements, 1),
                 "a plausible shape");
    shape.elements *= size.count();
  }
  return shape;
}

TorchFile::TorchFile(const fs::path& path)
    : members_(list_zip(path)),
      pickle_(read_pickle(path, members_), concat(path)),
      root_(pickle_.root(), concat(path)) {}

TorchFile::Tensor TorchFile::tensor(const Value& value) const {
  const Value arguments = tensor_arguments(value);
  const int64_t offset = arguments.item(1).count();
  const Shape shape = read_shape(arguments.item(2));
  value.expect(is_contiguous(shape, arguments.item(3)), "contiguous");
  const Extent extent = storage(arguments.item(0)).part({offset, offset + shape.elements});
  value.expect(extent.range.size() == shape.elements, "no larger than its data");
  return {shape, extent};
}

// The reference is ("storage", its class, its key, its device, its size).
Extent TorchFile::storage(const Value& reference) const {
  const DType dtype = dtype_of_storage(reference.arguments().item(1));
  const auto member = members_.find("data/" + reference.arguments().item(2).text());
  reference.expect(member != members_.end(), "a member of the archive");
  return {member->second, dtype, {0, member->second->bytes / bytes_of(dtype)}};
}

}  // namespace shoal::deepspeed
