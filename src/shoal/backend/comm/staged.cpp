#include "shoal/backend/comm/communicator.h"

namespace shoal::comm {
namespace {

class Staged final : public Communicator {
 public:
  Staged(at::Device device, std::shared_ptr<Communicator> group)
      : device_(device), group_(std::move(group)) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }
  bool is_async() const override { return !device_.is_cpu(); }

  void all_reduce(const at::Tensor& values, Reduction reduction, std::string_view what) override {
    in_place(values, [&](const at::Tensor& staged) { group_->all_reduce(staged, reduction, what); });
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& part, std::string_view what) override {
    out_of_place(whole, part,
                 [&](const at::Tensor& to, const at::Tensor& from) { group_->all_gather(to, from, what); });
  }

  void reduce_scatter(const at::Tensor& part, const at::Tensor& whole, std::string_view what) override {
    out_of_place(part, whole, [&](const at::Tensor& to, const at::Tensor& from) {
      group_->reduce_scatter(to, from, what);
    });
  }

  void all_to_all(const at::Tensor& received, std::span<const int64_t> receive_counts, const at::Tensor& sent,
                  std::span<const int64_t> send_counts, std::string_view what) override {
    out_of_place(received, sent, [&](const at::Tensor& to, const at::Tensor& from) {
      group_->all_to_all(to, receive_counts, from, send_counts, what);
    });
  }

  void broadcast(const at::Tensor& values, int root, std::string_view what) override {
    in_place(values, [&](const at::Tensor& staged) { group_->broadcast(staged, root, what); });
  }

  void barrier(std::string_view what) override { group_->barrier(what); }
  void await(int root, std::string_view what) override { group_->await(root, what); }

  std::shared_ptr<Communicator> split(int color, std::string_view what) override {
    return staged_on(device_, group_->split(color, what));
  }

 private:
  // An undefined tensor is passed through, so that the wrapped group reports it.
  bool is_on_device(const at::Tensor& tensor) const {
    return !tensor.defined() || tensor.device() == device_;
  }

  at::Tensor staging_buffer(const at::Tensor& tensor) const {
    return at::empty(tensor.sizes(), tensor.options().device(device_).pinned_memory(device_.is_cpu()));
  }

  template <typename Collective>
  void in_place(const at::Tensor& values, const Collective& collective) {
    if (is_on_device(values)) return collective(values);
    if (size() == 1) return;
    const at::Tensor staged = staging_buffer(values).copy_(values);
    collective(staged);
    values.copy_(staged);
  }

  template <typename Collective>
  void out_of_place(const at::Tensor& to, const at::Tensor& from, const Collective& collective) {
    if (is_on_device(to) && is_on_device(from)) return collective(to, from);
    if (size() == 1) {
      to.view(-1).copy_(from.view(-1));
      return;
    }
    const at::Tensor staged = staging_buffer(to);
    collective(staged, staging_buffer(from).copy_(from));
    to.copy_(staged);
  }

  at::Device device_;
  std::shared_ptr<Communicator> group_;
};

}  // namespace

std::shared_ptr<Communicator> staged_on(at::Device device, std::shared_ptr<Communicator> group) {
  return std::make_shared<Staged>(device, std::move(group));
}

}  // namespace shoal::comm
