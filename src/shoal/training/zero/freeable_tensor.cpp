#include "shoal/training/zero/freeable_tensor.h"

namespace shoal::zero {
namespace {

// The flag that makes reading a storage throw is private, and torch 2.11 has a method to set it but none to
// clear it. An explicit template instantiation may name a private member, so this one exposes the flag.
bool& throws_on_read(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* kFlag>
struct FlagAccess {
  friend bool& throws_on_read(c10::StorageImpl& storage) { return storage.*kFlag; }
};

template struct FlagAccess<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

}  // namespace

FreeableTensor::FreeableTensor(int64_t size, const at::TensorOptions& options, const std::string& what)
    : tensor_(at::empty({size}, options)),
      error_message_("ZeRO has released the " + what +
                     ", which exist only while their unit runs. From Python, use weights inside "
                     "zero.GatheredParameters, or declare them with zero.register_external_parameter") {}

void FreeableTensor::alloc_storage() {
  if (allocated_) return;
  c10::StorageImpl& storage = *tensor_.storage().unsafeGetStorageImpl();
  at::DataPtr bytes = storage.allocator()->allocate(storage.nbytes());
  throws_on_read(storage) = false;
  storage.set_data_ptr_noswap(std::move(bytes));  // This also refreshes the storage's access checks.
  allocated_ = true;
}

void FreeableTensor::free_storage() {
  if (!allocated_) return;
  c10::StorageImpl& storage = *tensor_.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap({nullptr, tensor_.device()});
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(error_message_);
  allocated_ = false;
}

}  // namespace shoal::zero
