#include "shoal/backend/comm/world.h"

#include "native/module.h"
#include "shoal/backend/accelerator/detection.h"
#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/accelerator/host_arena.h"
#include "shoal/backend/comm/communicator.h"
#include "shoal/backend/comm/host_count.h"
#include "shoal/core/log.h"

namespace shoal::python {
namespace {

using comm::Communicator;

// Hands each call to a _world.TorchGroup, with flat tensors that autograd does not know.
class PythonGroup final : public Communicator {
 public:
  explicit PythonGroup(py::object group)
      : rank_(group.attr("rank").cast<int>()),
        size_(group.attr("size").cast<int>()),
        group_(shared_across_threads(std::move(group))) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_reduce(const at::Tensor& values, comm::Reduction reduction, std::string_view /*what*/) override {
    call("all_reduce", flat(values), reduction == comm::Reduction::Max);
  }

  void all_gather(const at::Tensor& whole, const at::Tensor& part, std::string_view /*what*/) override {
    call("all_gather", bytes(whole), bytes(part));
  }

  void reduce_scatter(const at::Tensor& part, const at::Tensor& whole, std::string_view /*what*/) override {
    call("reduce_scatter", flat(part), flat(whole));
  }

  void all_to_all(const at::Tensor& received, std::span<const int64_t> receive_counts, const at::Tensor& sent,
                  std::span<const int64_t> send_counts, std::string_view /*what*/) override {
    call("all_to_all", flat(received), std::vector(receive_counts.begin(), receive_counts.end()), flat(sent),
         std::vector(send_counts.begin(), send_counts.end()));
  }

  void broadcast(const at::Tensor& values, int root, std::string_view /*what*/) override {
    call("broadcast", bytes(values), root);
  }

  void barrier(std::string_view /*what*/) override { call("barrier"); }
  void await(int /*root*/, std::string_view what) override { barrier(what); }

  std::shared_ptr<Communicator> split(int color, std::string_view /*what*/) override {
    const py::gil_scoped_acquire held;
    return std::make_shared<PythonGroup>(group_->attr("split")(color));
  }

 private:
  static at::Tensor flat(const at::Tensor& tensor) {
    return tensor.variable_data().as_strided({tensor.numel()}, {1});
  }
  static at::Tensor bytes(const at::Tensor& tensor) { return flat(tensor).view(at::kByte); }

  template <typename... Arguments>
  void call(const char* method, const Arguments&... arguments) {
    const py::gil_scoped_acquire held;
    group_->attr(method)(arguments...);
  }

  int rank_, size_;
  std::shared_ptr<py::object> group_;
};

std::shared_ptr<Communicator> over_torch_group(py::object group) {
  auto own = std::make_shared<PythonGroup>(std::move(group));
  return accelerator::device().is_cpu() ? own : comm::staged_on(accelerator::device(), own);
}

}  // namespace

void add_world(py::module_& module) {
  py::class_<Communicator, std::shared_ptr<Communicator>>(module, "Communicator")
      .def_property_readonly("rank", &Communicator::rank)
      .def_property_readonly("size", &Communicator::size)
      .def("barrier", &Communicator::barrier, WithoutGil())
      .def("broadcast", &Communicator::broadcast, WithoutGil())
      .def("split", &Communicator::split, WithoutGil());
  module.def("single_rank", comm::single_rank);
  module.def("join_local_ranks", [](const std::string& job, int rank, int size) {
    const py::gil_scoped_release released;
    return comm::join_local_ranks(job, rank, size, comm::timeouts_from_environment());
  });
  module.def("host_identity", comm::host_identity);
  module.def("over_torch_group", over_torch_group);
  module.def("device_kind", [] { return accelerator::choose_kind().kind; });
  module.def("ask_for_gpu", accelerator::ask_for_gpu);
  module.def("device_name", [] { return accelerator::device().str(); });
  module.def("use_host_arena", accelerator::use_host_arena);
  module.def("trim_host_heap", accelerator::trim_host_heap);
  module.def("mute_log", mute_log);
  module.def("log", log_line);
}

}  // namespace shoal::python
