#include "native/module.h"
#include "shoal/backend/comm/communicator.h"
#include "shoal/core/error.h"
#include "shoal/inference/options.h"
#include "shoal/inference/pipeline.h"

namespace shoal::python {
namespace {

using inference::Pipeline;
using OptionalText = std::optional<std::string>;

std::unique_ptr<Pipeline> make_pipeline(
    const std::shared_ptr<comm::Communicator>& world, const std::string& model, const OptionalText& dtype,
    const OptionalText& quantize, const std::optional<fs::path>& tokenizer,
    const std::optional<fs::path>& generation_config, std::optional<int64_t> max_length,
    std::optional<int64_t> kv_cache_tokens, std::optional<int64_t> max_batch_tokens,
    const OptionalText& speculate) {
  const py::gil_scoped_release released;
  const Pipeline::Options options{model,
                                  dtype,
                                  quantize,
                                  tokenizer,
                                  generation_config,
                                  max_length,
                                  {kv_cache_tokens, max_batch_tokens},
                                  {speculate}};
  return std::make_unique<Pipeline>(options, world);
}

// Both `parameters` and the result are JSON.
std::string generate(Pipeline& pipeline, const std::vector<std::string>& prompts,
                     const std::string& parameters) {
  const auto notice_interrupts = [] {
    const py::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
  const auto describe = [&] {
    Json given = parse_json(parameters, "the parameters");
    const Json schema = given.value("json_schema", Json());
    given.erase("json_schema");
    const inference::MiiParameters asked = inference::read_mii_parameters(given, "the call");
    require(!asked.stream, "a pipeline does not stream; use mii.serve, and give its client a streaming_fn");
    Pipeline::Call call{.options = asked.options,
                        .return_full_text = asked.return_full_text,
                        .skip_special_tokens = asked.skip_special_tokens};
    if (!schema.is_null()) call.json_schema = schema;
    for (const std::string& prompt : prompts) call.prompts.push_back({{"prompt", prompt}});
    return call;
  };
  return pipeline.generate(describe, notice_interrupts).dump();
}

}  // namespace

void add_generation(py::module_& module) {
  py::class_<Pipeline>(module, "Pipeline")
      .def(py::init(&make_pipeline), py::arg("world"), py::arg("model"), py::arg("dtype"),
           py::arg("quantize"), py::arg("tokenizer"), py::arg("generation_config"), py::arg("max_length"),
           py::arg("kv_cache_tokens"), py::arg("max_batch_tokens"), py::arg("speculate"))
      .def("generate", generate, WithoutGil());
}

}  // namespace shoal::python
