#include "shoal/io/hub/torch/tensors.h"

#include <utility>

#include "shoal/io/hub/torch/bytes.h"

namespace shoal::hub {
namespace {

constexpr int64_t kMaxPickleBytes = 1 << 28;
constexpr const char* kNoStateDict = "load the model in transformers and call save_pretrained";

// Returns (storage, offset, shape, strides, requires_grad, hooks, ...), unwrapping a Parameter or a tensor
// that has attributes. The second result says whether the tensor's dtype follows those.
std::pair<Value, bool> tensor_arguments(const Value& value) {
  const bool is_parameter = value.name().starts_with("torch._utils._rebuild_parameter");
  const Value call = is_parameter ? value.arguments().item(0) : value;
  const bool wrapped = call.name() == "torch._tensor._rebuild_from_type_v2";
  const Value builder = wrapped ? call.arguments().item(0) : call;
  const bool has_dtype = builder.name() == "torch._utils._rebuild_tensor_v3";
  builder.expect(has_dtype || builder.name() == "torch._utils._rebuild_tensor_v2", "a tensor");
  return {wrapped ? call.arguments().item(2) : call.arguments(), has_dtype};
}

// Returns safetensors' name for a storage's class or a dtype.
std::string_view dtype_called(const Value& type) {
  static const std::map<std::string, std::string_view> dtypes = {
      {"torch.FloatStorage", "F32"},      {"torch.HalfStorage", "F16"},
      {"torch.BFloat16Storage", "BF16"},  {"torch.DoubleStorage", "F64"},
      {"torch.LongStorage", "I64"},       {"torch.IntStorage", "I32"},
      {"torch.ShortStorage", "I16"},      {"torch.CharStorage", "I8"},
      {"torch.ByteStorage", "U8"},        {"torch.BoolStorage", "BOOL"},
      {"torch.float8_e4m3fn", "F8_E4M3"}, {"torch.float8_e5m2", "F8_E5M2"},
      {"torch.float8_e8m0fnu", "F8_E8M0"}};
  const auto found = dtypes.find(type.name());
  type.expect(found != dtypes.end(), "a dtype of real numbers or integers");
  return found->second;
}

// From a storage's key to its bytes in the file.
using Storages = std::map<std::string, layout::Range>;

TensorSource open_tensor(const std::shared_ptr<const File>& file, const std::string& name, const Value& value,
                         const Storages& storages) {
  const PickledTensor pickled(value);
  const auto storage = storages.find(pickled.storage);
  value.expect(storage != storages.end(), "stored in the file");
  const int64_t width = pickled.tensor.element_bytes();
  const StridedView& view = pickled.view;
  int64_t room = storage->second.size() / width - view.offset - 1;  // The elements after its first.
  for (size_t axis = 0; axis < view.shape.size() && room >= 0; ++axis) {
    const int64_t steps = view.shape[axis] - 1;
    room = steps > 0 && view.strides[axis] > room / steps ? -1 : room - steps * view.strides[axis];
  }
  value.expect(room >= 0 || pickled.tensor.elements() == 0, "no larger than its data");

  TensorSource source{pickled.tensor, file->path()};
  source.tensor.name = name;
  source.read = [file, width, start = storage->second.begin + view.offset * width](
                    int64_t first, std::span<std::byte> into) { file->read_at(start + first * width, into); };
  if (pickled.is_contiguous()) return source;
  source.read = [flat = source, width, view](int64_t first, std::span<std::byte> into) {
    for_each_box(view.shape, {first, first + std::ssize(into) / width}, [&](const Box& box, int64_t before) {
      StridedView part{.strides = view.strides};
      for (size_t axis = 0; axis < box.size(); ++axis) {
        part.offset += box[axis].begin * view.strides[axis];
        part.shape.push_back(box[axis].size());
      }
      gather(flat, std::move(part), into.data() + before * width);
    });
  };
  return with_read_ahead(std::move(source));
}

TensorSources open_tensors(const std::shared_ptr<const File>& file, const Value& root,
                           const Storages& storages) {
  TensorSources tensors;
  for (const auto& [name, value] : root.entries()) tensors[name] = open_tensor(file, name, value, storages);
  return tensors;
}

TensorSources open_archive(const std::shared_ptr<const File>& file) {
  const ZipMembers members = list_zip(file->path());
  Storages storages;
  for (const auto& [name, member] : members) {
    if (name.starts_with("data/"))
      storages[name.substr(5)] = {member->offset, member->offset + member->bytes};
  }
  const Pickle pickle(read_pickle(file->path(), members), concat(file->path()));
  return open_tensors(file, {pickle.root(), concat(file->path()), kNoStateDict}, storages);
}

// The older format is five pickles: a magic number, a version, the byte order, the dict, and its storages'
// keys. Each storage follows, as its number of elements in 8 bytes and then its data.
TensorSources open_bare_pickles(const std::shared_ptr<const File>& file) {
  constexpr int64_t kMaxPicklesBytes = 1 << 24;
  const std::string source = concat(file->path());
  const std::string cut_short = source + " is cut short or damaged; download or copy it again";
  const auto read_bytes = [&](int64_t offset, int64_t most) {
    std::string bytes(std::min(most, file->size() - offset), '\0');
    file->read_at(offset, std::as_writable_bytes(std::span(bytes)));
    return bytes;
  };
  require(read_bytes(0, 64).find("\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") != std::string::npos, source,
          " was not written by torch.save; download it again, with `git lfs pull` if it is in a clone");
  std::deque<Pickle> pickles;
  int64_t offset = 0;
  for (const int64_t most : {int64_t{64}, int64_t{64}, int64_t{1024}, kMaxPicklesBytes, kMaxPicklesBytes}) {
    offset += pickles.emplace_back(read_bytes(offset, most), source).length();
  }
  const auto root_of = [&](size_t index) { return Value(pickles[index].root(), source, kNoStateDict); };
  root_of(2).expect(root_of(2)["little_endian"].integer() == 1, "little-endian");

  std::map<std::string, int64_t> widths;
  for (const auto& [name, value] : root_of(3).entries()) {
    const PickledTensor pickled(value);
    widths[pickled.storage] = pickled.tensor.element_bytes();
  }
  Storages storages;
  for (const Value& key : root_of(4).items()) {
    key.expect(widths.contains(key.text()), "the storage of a tensor");
    const int64_t width = widths[key.text()];
    const uint64_t elements = ByteReader(read_bytes(offset, 8), cut_short).number(8);
    offset += 8;
    require(std::cmp_less_equal(elements, (file->size() - offset) / width), cut_short);
    offset = (storages[key.text()] = {offset, offset + static_cast<int64_t>(elements) * width}).end;
  }
  return open_tensors(file, root_of(3), storages);
}

}  // namespace

Shape read_shape(const Value& value) {
  Shape shape;
  int64_t bound = 1;  // Empty axes count as 1, so that no partial product can overflow.
  for (const Value& size : (value.name() == "torch.Size" ? value.arguments().item(0) : value).items()) {
    shape.sizes.push_back(size.count());
    value.expect(shape.sizes.size() <= 8 && size.count() <= kMaxCount / bound, "a plausible shape");
    shape.elements *= size.count();
    bound *= std::max<int64_t>(size.count(), 1);
  }
  return shape;
}

// The storage is ("storage", its class, its key, its device, its size), and in the older format perhaps a
// view.
PickledTensor::PickledTensor(const Value& value) {
  const auto [arguments, has_dtype] = tensor_arguments(value);
  const Value reference = arguments.item(0).arguments();
  const auto has = [](const Value& list, size_t index) {
    return list.size() > index && !list.item(index).is(Node::Kind::None);
  };
  value.expect(!has(reference, 5) && !has(arguments, has_dtype ? 7 : 6), "stored as its own values");
  storage = reference.item(2).text();
  view = {arguments.item(1).count(), read_shape(arguments.item(2)).sizes};
  for (size_t axis = 0; axis < view.shape.size(); ++axis)
    view.strides.push_back(arguments.item(3).item(axis).count());
  tensor = StoredTensor::of("", view.shape, dtype_called(has_dtype ? arguments.item(6) : reference.item(1)));
}

bool PickledTensor::is_contiguous() const {
  const std::vector<int64_t> strides = contiguous_strides(view.shape);
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != strides[axis]) return tensor.elements() == 0;
  }
  return true;
}

std::string read_pickle(const fs::path& archive, const ZipMembers& members) {
  const auto pickle = members.find("data.pkl"), order = members.find("byteorder");
  require(pickle != members.end(), archive, " has no data.pkl, so torch.save did not write it");
  require(pickle->second->bytes <= kMaxPickleBytes, archive, " holds a pickle of over ", kMaxPickleBytes,
          " bytes; save it with fewer objects besides its tensors");
  require(order == members.end() || (order->second->bytes == 6 && order->second->read() == "little"), archive,
          " is not little-endian; load it with torch on this machine and save it again");
  return pickle->second->read();
}

TensorSources open_state_dict(const fs::path& path) {
  const auto file = std::make_shared<const File>(path, File::Mode::Read);
  return is_zip(*file) ? open_archive(file) : open_bare_pickles(file);
}

}  // namespace shoal::hub
