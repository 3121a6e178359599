#include "shoal/training/deepspeed/partitions.h"

#include <set>

#include "shoal/core/error.h"
#include "shoal/core/parallel.h"

namespace shoal::deepspeed {
namespace {

// A parameter group, or at stage 3 a sub-group. Each of its buffers has one extent from each rank.
struct Group {
  Extents masters;
  std::vector<Extents> moments;
  int64_t updates = 0;
};

bool is_stage_3(const TorchFile& optimizer) {
  return zero_state(optimizer).find("fp32_flat_groups").has_value();
}

int64_t count_elements(const Extents& extents) {
  int64_t elements = 0;
  for (const Extent& extent : extents) elements += extent.range.size();
  return elements;
}

// DeepSpeed's optimizers store the step count as an integer and torch's as a tensor. The oldest store it in
// the parameter group.
int64_t read_updates(const TorchFile& file, const Value& state) {
  const Value step = state.find("step") ? state["step"] : inner_state(file)["param_groups"].item(0)["step"];
  if (step.is(Node::Kind::Integer)) return step.count();
  const Extent extent = file.tensor(step).extent;
  step.expect(extent.range.size() == 1, "one number");
  extent.member->verify();
  const double updates = extent.read().item<double>();
  step.expect(updates >= 0 && updates <= kMaxCount, "a count");
  return static_cast<int64_t>(updates);
}

void add_moments(const TorchFile& file, const Value& state, Group& group) {
  group.moments.resize(kMomentNames.size());
  for (size_t i = 0; i < kMomentNames.size(); ++i) {
    group.moments[i].push_back(file.tensor(state[kMomentNames[i]]).extent);
  }
  const int64_t updates = read_updates(file, state);
  state.expect(group.masters.size() == 1 || updates == group.updates, "of the same step as rank 0's");
  group.updates = updates;
}

std::vector<Group> read_groups(const TagFolder& folder, int64_t ranks, size_t count) {
  std::vector<Group> groups(count);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    const TorchFile file(folder.optimizer_file(rank));
    const Value masters =
        zero_state(file)[is_stage_3(file) ? "fp32_flat_groups" : "single_partition_of_fp32_groups"];
    masters.expect(count_partitions(file) == ranks && masters.items().size() == count,
                   concat("one of ", ranks, " ranks' shares of ", count, " groups"));
    for (size_t index = 0; index < count; ++index) {
      groups[index].masters.push_back(file.tensor(masters.item(index)).extent);
      const std::optional<Value> state = inner_state(file)["state"].find(std::to_string(index));
      if (state && !state->entries().empty()) add_moments(file, *state, groups[index]);
    }
  }
  return groups;
}

// Stages 1 and 2 concatenate a group's parameters, and cut the result into one slice for each rank.
Extents cut_from_whole(const Extents& buffer, layout::Range range) {
  Extents parts;
  for (const Extent& extent : buffer) {
    if (const Extent part = extent.part(range); !part.range.empty()) parts.push_back(part);
    range = {range.begin - extent.range.size(), range.end - extent.range.size()};
  }
  return parts;
}

// Stage 3 cuts each parameter into equal slices, and pads the last. `range` is the same on every rank.
Extents cut_from_each(const Extents& buffer, layout::Range range, int64_t elements) {
  Extents parts;
  for (const Extent& extent : buffer) {
    parts.push_back(extent.part(range).part({0, elements}));
    elements -= std::min(elements, range.size());
  }
  return parts;
}

// Whether the ranks' slices have the right length for parameters that end at `end`.
bool fits(const Extents& buffer, int64_t end, int64_t ranks, bool stage_3) {
  if (std::ssize(buffer) != ranks) return false;
  if (stage_3) {
    return std::all_of(buffer.begin(), buffer.end(), [&](const Extent& e) { return e.range.size() == end; });
  }
  const int64_t padding = count_elements(buffer) - end;
  return padding >= 0 && padding < 2 * ranks;
}

void add_trainable(const TagFolder& folder, const Value& group_shapes, const TorchFile& optimizer,
                   std::vector<Parameter>& parameters) {
  const bool stage_3 = is_stage_3(optimizer);
  const int64_t ranks = count_partitions(optimizer);
  const std::optional<Value> gaps = zero_state(optimizer).find("param_alignment_paddings");
  const std::vector<Group> groups = read_groups(folder, ranks, group_shapes.items().size());
  for (size_t index = 0; index < groups.size(); ++index) {
    const Group& group = groups[index];
    int64_t offset = 0;
    size_t place = 0;
    for (const auto& [name, sizes] : group_shapes.item(index).entries()) {
      const Shape shape = read_shape(sizes);
      const layout::Range range{offset,
                                offset + (stage_3 ? ceil_div(shape.elements, ranks) : shape.elements)};
      const auto cut = [&](const Extents& buffer) {
        return stage_3 ? cut_from_each(buffer, range, shape.elements) : cut_from_whole(buffer, range);
      };
      parameters.push_back({name, shape, true, cut(group.masters), {}, group.updates});
      for (const Extents& moment : group.moments) parameters.back().moments.push_back(cut(moment));
      offset = range.end + (gaps ? gaps->item(index).item(place++).count() : 0);
    }
    const auto is_whole = [&](const Extents& buffer) { return fits(buffer, offset, ranks, stage_3); };
    require(is_whole(group.masters) && std::all_of(group.moments.begin(), group.moments.end(), is_whole),
            "the optimizer files in ", folder.path(), " do not fit the shapes of parameter group ", index,
            "; they must all come from one save");
  }
}

void add_frozen_fragments(const TagFolder& folder, const Value& shapes, int64_t ranks,
                          std::vector<Parameter>& parameters) {
  const size_t first = parameters.size();
  for (const auto& [name, sizes] : shapes.entries()) parameters.push_back({name, read_shape(sizes), false});
  const std::span<Parameter> frozen = std::span(parameters).subspan(first);
  for (int64_t rank = 0; rank < ranks && !frozen.empty(); ++rank) {
    const TorchFile file(folder.model_file(rank));
    for (Parameter& parameter : frozen) {
      const int64_t share = ceil_div(parameter.shape.elements, ranks);
      const Value fragment = file.root()["frozen_param_fragments"][parameter.name];
      const Extent extent = file.tensor(fragment).extent;
      fragment.expect(extent.range.size() == share, "an equal share of its parameter");
      parameter.values.push_back(
          extent.part({0, parameter.shape.elements - std::min(parameter.shape.elements, rank * share)}));
    }
  }
}

// Below stage 3 the state dict has full tensors. Those that are not trainable parameters, buffers or aliases
// are the frozen parameters.
void add_frozen_from_module(const TorchFile& model, std::vector<Parameter>& parameters) {
  std::set<std::string> others;
  for (const Parameter& parameter : parameters) others.insert(parameter.name);
  for (const Value& buffer : model.root()["buffer_names"].items()) others.insert(buffer.text());
  for (const auto& [alias, original] : model.root()["shared_params"].entries()) others.insert(alias);
  for (const auto& [name, value] : model.root()["module"].entries()) {
    if (others.contains(name)) continue;
    const auto [shape, extent] = model.tensor(value);
    parameters.push_back({name, shape, false, {extent}});
  }
}

}  // namespace

Value zero_state(const TorchFile& file) { return file.root()["optimizer_state_dict"]; }

Value inner_state(const TorchFile& file) {
  return zero_state(file)[is_stage_3(file) ? "optimizer_state_dict" : "base_optimizer_state"];
}

int64_t count_partitions(const TorchFile& file) {
  const Value counts = zero_state(file)["partition_count"];
  const int64_t ranks = (counts.is(Node::Kind::Sequence) ? counts.item(0) : counts).count();
  counts.expect(ranks > 0, "positive");
  return ranks;
}

std::vector<Parameter> locate_parameters(const TagFolder& folder, const TorchFile& model,
                                         const TorchFile& optimizer) {
  std::vector<Parameter> parameters;
  add_trainable(folder, model.root()["param_shapes"], optimizer, parameters);
  if (!is_stage_3(optimizer)) {
    add_frozen_from_module(model, parameters);
  } else if (const std::optional<Value> shapes = model.root().find("frozen_param_shapes")) {
    add_frozen_fragments(folder, *shapes, count_partitions(optimizer), parameters);
  }
  return parameters;
}

}  // namespace shoal::deepspeed
