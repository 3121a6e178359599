#include <ATen/Parallel.h>

#include "native/module.h"
#include "shoal/base/error.h"
#include "shoal/base/rank_environment.h"
#include "shoal/comm/communicator.h"
#include "shoal/infer/pipeline.h"

namespace shoal::python {
namespace {

using infer::Pipeline;
using OptionalText = std::optional<std::string>;

std::unique_ptr<Pipeline> make_pipeline(
    const std::shared_ptr<comm::Communicator>& world, const std::string& model, const std::string& dtype,
    const OptionalText& quantize, const std::optional<fs::path>& tokenizer, std::optional<int64_t> max_length,
    std::optional<int64_t> kv_cache_tokens, std::optional<int64_t> max_batch_tokens) {
  const py::gil_scoped_release released;
  const std::optional<Quantization> quantization = quantization_named(quantize.value_or(""));
  require(quantization || !quantize, "quantize is \"", quantize.value_or(""), "\"; use int8 or int4");
  const Pipeline::Options options{
      .model = {.name = model, .dtype = dtype_named(dtype), .quantization = quantization},
      .tokenizer_folder = tokenizer,
      .max_length = max_length,
      .limits = {kv_cache_tokens, max_batch_tokens},
      .threads = at::get_num_threads(),
      .neighbours = rank_from_environment().value_or(RankInfo()).local_size};
  return std::make_unique<Pipeline>(options, world);
}

// Both `parameters` and the result are JSON.
std::string generate(Pipeline& pipeline, const std::vector<std::string>& prompts,
                     const std::string& parameters) {
  const auto notice_interrupts = [] {
    const py::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  return pipeline.generate(prompts, parse_json(parameters, "the parameters"), notice_interrupts).dump();
}

}  // namespace

void add_generation(py::module_& module) {
  py::class_<Pipeline>(module, "Pipeline")
      .def(py::init(&make_pipeline), py::arg("world"), py::arg("model"), py::arg("dtype"),
           py::arg("quantize"), py::arg("tokenizer"), py::arg("max_length"), py::arg("kv_cache_tokens"),
           py::arg("max_batch_tokens"))
      .def("generate", generate, WithoutGil());
}

}  // namespace shoal::python
