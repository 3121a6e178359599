#include "native/module.h"

#include "shoal/core/error.h"

// From libtorch_python.
extern PyObject* THPVariableClass;
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);  // NOLINT(readability-identifier-naming)

namespace shoal::python {
namespace {

// How torch's THPVariable begins.
struct TensorObject {
  PyObject head;
  at::Tensor tensor;
};

// Leaves out LibTorch's C++ stack trace.
void translate_torch_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const c10::Error& error) {
    py::set_error(PyExc_RuntimeError, error.what_without_backtrace());
  }
}

}  // namespace

std::shared_ptr<py::object> shared_across_threads(py::object object) {
  return {new py::object(std::move(object)), [](py::object* dropped) {
            const py::gil_scoped_acquire held;
            delete dropped;
          }};
}

const at::Tensor* tensor_in(py::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass))) return nullptr;
  return &reinterpret_cast<TensorObject*>(object.ptr())->tensor;
}

py::handle wrap(const at::Tensor& tensor) { return THPVariable_Wrap(tensor); }

}  // namespace shoal::python

PYBIND11_MODULE(_native, module) {
  using namespace shoal::python;
  // DeepSpeed reports misuse with any of these three, and code that was written for it catches that one.
  const py::tuple bases = py::make_tuple(py::handle(PyExc_ValueError), py::handle(PyExc_RuntimeError),
                                         py::handle(PyExc_AssertionError));
  py::register_local_exception<shoal::InputError>(module, "InputError", bases);
  py::register_local_exception_translator(translate_torch_error);
  add_world(module);
  add_engine(module);
  add_interop(module);
  add_generation(module);
  add_host(module);
  add_layers(module);
  add_optimizers(module);
}
