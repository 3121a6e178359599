// Bindings for the layers of a torch.nn.Module: the tensor-parallel plan, its collectives, and CPU kernels.
#include "native/names.h"
#include "shoal/backend/accelerator/device.h"
#include "shoal/backend/ops/attention.h"
#include "shoal/backend/ops/matmul.h"
#include "shoal/io/config/settings.h"
#include "shoal/nn/tensor_group.h"
#include "shoal/parallel/tensor_parallel/plan.h"
#include "shoal/training/zero/gather_full.h"

namespace shoal::python {
namespace {

using layout::Split;
using layout::Style;
using tensor_parallel::Plan;

// A tensor's name, unsplit shape, role, and whether it is stored as [inputs, outputs].
using Described = std::tuple<std::string, std::vector<int64_t>, std::string, bool>;

layout::TensorSpec spec_of(const Described& tensor) {
  const auto& [name, shape, role, transposed] = tensor;
  return {.name = name, .shape = shape, .role = role_named(role), .transposed = transposed};
}

Plan make_plan(const std::vector<Described>& tensors, const config::TrainSettings& settings,
               const std::string& model_type, const std::string& own_plan,
               const std::array<int64_t, 3>& heads) {
  std::vector<layout::TensorSpec> specs;
  std::ranges::transform(tensors, std::back_inserter(specs), spec_of);
  return {specs,
          tensor_parallel::guess_regions(specs, {heads[0], heads[1], heads[2]}),
          {.ranks = settings.tensor_parallel,
           .rules = settings.partition,
           .model_type = model_type,
           .config = {{"base_model_tp_plan", parse_json(own_plan, "the model's tp_plan")}}}};
}

std::vector<std::pair<int64_t, int64_t>> own_ranges(const Split& split) {
  std::vector<std::pair<int64_t, int64_t>> ranges;
  if (!split.cuts()) return ranges;
  for (const layout::Range& range : split.own()) ranges.emplace_back(range.begin, range.end);
  return ranges;
}

void add_plan(py::module_& module) {
  py::enum_<Style>(module, "Style")
      .value("WHOLE", Style::Whole)
      .value("COLUMN", Style::Column)
      .value("GATHERED_COLUMN", Style::GatheredColumn)
      .value("ROW", Style::Row)
      .value("SLICING_ROW", Style::SlicingRow)
      .value("VOCABULARY", Style::Vocabulary);
  py::class_<Split>(module, "Split")
      .def_readonly("style", &Split::style)
      .def_readonly("extent", &Split::extent)
      .def_property_readonly("own", own_ranges)
      .def("share_of", zero::share_of, WithoutGil());
  py::class_<Plan>(module, "Plan")
      .def(py::init(&make_plan))
      .def("split", [](const Plan& plan, const Described& tensor,
                       int rank) { return plan.apply(spec_of(tensor), rank).split; })
      .def("describe", &Plan::describe);
  py::class_<nn::TensorGroup>(module, "TensorGroup")
      .def(py::init<std::shared_ptr<comm::Communicator>>())
      .def("sum", &nn::TensorGroup::sum, WithoutGil())
      .def("gather", &nn::TensorGroup::gather, WithoutGil());
}

// The tensors are [batch, tokens, heads, head_dim].
ops::CpuAttention causal_attention(const at::Tensor& queries, const at::Tensor& keys,
                                   const at::Tensor& values, float scale) {
  ops::AttentionShape shape{.head_dim = queries.size(3), .scale = scale};
  for (int64_t row = 0; row <= queries.size(0); ++row) shape.offsets.push_back(row * queries.size(1));
  const auto ragged = [](const at::Tensor& heads) { return heads.flatten(2).flatten(0, 1).contiguous(); };
  return {ragged(queries), ragged(keys), ragged(values), std::move(shape)};
}

void add_attention(py::module_& module) {
  py::class_<ops::CpuAttention>(module, "CausalAttention")
      .def(py::init(&causal_attention))
      .def(
          "forward",
          [](const ops::CpuAttention& attention) {
            const auto [out, log_sums] = attention.forward();
            return std::pair(out, log_sums);
          },
          WithoutGil())
      .def(
          "backward",
          [](const ops::CpuAttention& attention, const at::Tensor& out, const at::Tensor& log_sums,
             const at::Tensor& gradient) { return attention.backward({out, log_sums}, gradient); },
          WithoutGil());
}

}  // namespace

void add_layers(py::module_& module) {
  add_plan(module);
  module.def("has_cpu_kernels", accelerator::has_cpu_kernels);
  module.def(
      "multiply_into",
      [](const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, bool accumulate) {
        ops::matmul_into(out, a, b, {.accumulate = accumulate});
      },
      WithoutGil());
  add_attention(module);
}

}  // namespace shoal::python
