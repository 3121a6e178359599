#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

// shoal._native converts arguments and lets go of the GIL. Each topic has a file, and its types are in
// python/shoal/_native.pyi.
namespace shoal::python {

namespace py = pybind11;

// For every call that may wait for another rank, or work for long.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void add_world(py::module_& module);
void add_engine(py::module_& module);
void add_interop(py::module_& module);
void add_generation(py::module_& module);
void add_host(py::module_& module);
void add_layers(py::module_& module);
void add_optimizers(py::module_& module);

// For an object whose last owner may be a thread without the GIL.
std::shared_ptr<py::object> shared_across_threads(py::object object);

// Null unless the object is a tensor.
const at::Tensor* tensor_in(py::handle object);
py::handle wrap(const at::Tensor& tensor);

}  // namespace shoal::python

// In place of torch's own, whose headers take many seconds to compile. None is an undefined tensor.
template <>
struct pybind11::detail::type_caster<at::Tensor> {
  PYBIND11_TYPE_CASTER(at::Tensor, const_name("torch.Tensor"));

  bool load(handle source, bool /*convert*/) {
    const at::Tensor* tensor = shoal::python::tensor_in(source);
    if (tensor != nullptr) value = *tensor;
    return tensor != nullptr || source.is_none();
  }

  static handle cast(const at::Tensor& tensor, return_value_policy /*policy*/, handle /*parent*/) {
    return shoal::python::wrap(tensor);
  }
};
