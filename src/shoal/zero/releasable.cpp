#include "shoal/zero/releasable.h"

namespace shoal::zero {

Releasable::Releasable(int64_t size, const at::TensorOptions& options, const std::string& what)
    : tensor_(at::empty({size}, options)),
      complaint_("ZeRO has released the " + what + "; use them only while their unit is entered") {}

void Releasable::allocate() {
  if (present_) return;
  c10::StorageImpl& storage = *tensor_.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
  storage.clear_data_ptr_access_error_msg_();
  present_ = true;
}

void Releasable::release() {
  if (!present_) return;
  c10::StorageImpl& storage = *tensor_.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap({nullptr, tensor_.device()});
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(complaint_);
  present_ = false;
}

}  // namespace shoal::zero
