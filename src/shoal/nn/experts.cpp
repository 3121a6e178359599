#include "shoal/nn/experts.h"

#include "shoal/backend/ops/packed_experts.h"
#include "shoal/nn/linear.h"

namespace shoal::nn {

Experts::Experts(ParameterTable& table, const Form& form) : group_(table.group()), count_(form.count) {
  std::vector<Weight::Part> gate_up(form.up.size());
  Weight::Part down;
  const int64_t up_width = 2 * form.intermediate_size / std::ssize(form.up);
  for (int64_t expert = 0; expert < (form.stacked ? 1 : count_); ++expert) {
    const auto add = [&](const std::string& name, std::vector<int64_t> shape, layout::Use use) {
      if (form.stacked) shape.insert(shape.begin(), count_);
      return &table.add({.name = form.module + (form.stacked ? name : concat(expert, ".", name, ".weight")),
                         .shape = shape,
                         .use = use});
    };
    for (size_t i = 0; i < gate_up.size(); ++i)
      gate_up[i].push_back(add(form.up[i], {up_width, form.hidden_size}, layout::Use::Other));
    down.push_back(add(form.down, {form.hidden_size, form.intermediate_size}, layout::Use::Down));
  }
  gate_up_ = &table.add_weight(std::move(gate_up), count_);
  down_ = &table.add_weight({down}, count_);
}

at::Tensor Experts::operator()(const at::Tensor& x, const ops::Routing& routing,
                               const ForwardContext& context) const {
  const at::Tensor mixed = context.mode == Mode::Generate
                               ? ops::mix_experts(x, {gate_up_->packed(), down_->packed()}, routing)
                               : mix_for_training(x, routing);
  return down_->spec().split.cuts() ? group_.sum(mixed, down_->spec().name) : mixed;
}

at::Tensor Experts::mix_for_training(const at::Tensor& x, const ops::Routing& routing) const {
  const ops::ExpertGroups groups(routing, count_);
  const at::Tensor inputs = groups.spread(x);
  ops::Tensors gate_up;
  for (size_t i = 0; i < gate_up_->widths().size(); ++i)
    gate_up.push_back(gate_up_->grouped_linear(groups, inputs, i));
  return groups.combine(down_->grouped_linear(groups, gate(gate_up, ops::Activation::Silu), 0));
}

void Experts::describe(Description& description, int64_t top_k) const {
  using tensor_parallel::LayerKind;
  tensor_parallel::Region& region = description.regions.emplace_back();
  region.axis = tensor_parallel::Region::Axis::Features;
  const auto add = [&](const Weight& weight, LayerKind kind) {
    for (const Weight::Part& part : weight.parts()) {
      for (const ops::Parameter* matrix : part) region.members.push_back({matrix->spec().name, kind, true});
    }
  };
  add(*gate_up_, gate_up_->parts().size() == 1 ? LayerKind::FusedGateUp : LayerKind::Up);
  add(*down_, LayerKind::Output);

  const int64_t hidden = down_->widths().front(), width = down_->spec().shape.back();
  const double value = description.value_bytes();
  description.inactive_weights += 3 * (count_ - top_k) * width * hidden;
  // Each visit saves the expert's input, its output, three intermediate tensors and the routing's indices.
  description.save(top_k * (value * (2 * hidden + 3 * width) + 5 * kIndexBytes));
  // The outputs are weighted and summed in fp32.
  description.need_scratch(top_k *
                           std::max((value < kFp32Bytes ? 3 : 2) * kFp32Bytes * hidden, 2 * value * width));
}

}  // namespace shoal::nn
