#include "shoal/zero/releasable.h"

namespace shoal::zero {
namespace {

// torch 2.11 cannot take a complaint back, so there the pointer is merely null.
template <typename Storage>
constexpr bool kCanComplain = requires(Storage& storage) { storage.clear_data_ptr_access_error_msg_(); };

// Makes reading the storage throw `complaint`, or no longer.
template <typename Storage>
void set_complaint([[maybe_unused]] Storage& storage,
                   [[maybe_unused]] const std::optional<std::string>& complaint) {
  if constexpr (kCanComplain<Storage>) {
    storage.clear_data_ptr_access_error_msg_();
    if (complaint) storage.release_data_and_set_meta_custom_data_ptr_error_msg_(complaint);
  }
}

}  // namespace

Releasable::Releasable(int64_t size, const at::TensorOptions& options, const std::string& what)
    : tensor_(at::empty({size}, options)),
      complaint_("ZeRO has released the " + what +
                 ", which exist only while their unit runs. From Python, use weights inside "
                 "zero.GatheredParameters, or declare them with zero.register_external_parameter") {}

bool Releasable::guards_reads() { return kCanComplain<c10::StorageImpl>; }

void Releasable::allocate() {
  if (present_) return;
  c10::StorageImpl& storage = *tensor_.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
  set_complaint(storage, std::nullopt);
  present_ = true;
}

void Releasable::release() {
  if (!present_) return;
  c10::StorageImpl& storage = *tensor_.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap({nullptr, tensor_.device()});
  set_complaint(storage, complaint_);
  present_ = false;
}

}  // namespace shoal::zero
