#include "shoal/comm/world.h"

#include "native/module.h"
#include "shoal/accelerator/device.h"

namespace shoal::python {

void add_world(py::module_& module) {
  using comm::Communicator;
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
  module.def("device_name", [] { return accelerator::device().str(); });
}

}  // namespace shoal::python
