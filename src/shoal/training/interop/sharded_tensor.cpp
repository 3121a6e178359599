#include "shoal/training/interop/sharded_tensor.h"

#include "shoal/backend/accelerator/device.h"
#include "shoal/core/parallel.h"

namespace shoal::interop {

ShardedTensor::ShardedTensor(const at::Tensor& tensor, at::ScalarType type, bool slice_on_host,
                             const std::string& what, std::shared_ptr<comm::Communicator> world)
    : what_(what),
      world_(std::move(world)),
      shape_(tensor.sizes().vec()),
      slice_(at::empty({ceil_div(tensor.numel(), world_->size())},
                       at::device(slice_on_host ? at::kCPU : accelerator::device()).dtype(type))),
      whole_(slice_.numel() * world_->size(), slice_.options().device(accelerator::device()), what) {
  tensor.set_data(shaped(whole_.tensor()).copy_(tensor.detach()));
  reshard();
}

bool ShardedTensor::holds(const at::Tensor& tensor) const {
  // is_alias_of would read the released pointer.
  return tensor.storage().unsafeGetStorageImpl() == whole_.tensor().storage().unsafeGetStorageImpl();
}

at::Tensor ShardedTensor::shaped(const at::Tensor& flat) const {
  return flat.narrow(0, 0, c10::multiply_integers(shape_)).view(shape_);
}

at::Tensor ShardedTensor::own_slice(const at::Tensor& flat) const {
  return flat.slice(0, world_->rank() * slice_.numel(), (world_->rank() + 1) * slice_.numel());
}

at::Tensor ShardedTensor::read() const {
  const at::Tensor flat = at::empty(whole_.tensor().sizes(), whole_.tensor().options());
  world_->all_gather(flat, slice_, what_);
  return shaped(flat);
}

void ShardedTensor::write(const at::Tensor& values) {
  const at::Tensor own = own_slice(values.detach().reshape(-1));  // The last ranks' may be short.
  slice_.narrow(0, 0, own.numel()).copy_(own);
}

void ShardedTensor::unshard() {
  whole_.alloc_storage();
  world_->all_gather(whole_.tensor(), slice_, what_);
}

void ShardedTensor::reshard() {
  world_->broadcast(whole_.tensor(), 0, what_);
  write(whole_.tensor());
  whole_.free_storage();
}

}  // namespace shoal::interop
