#include "shoal/io/hub/stored_tensor.h"

#include <numeric>

#include "shoal/core/error.h"

namespace shoal::hub {
namespace {

std::string_view stored_name_of(DType dtype) {
  return dtype == DType::Fp32 ? "F32" : (dtype == DType::Fp16 ? "F16" : "BF16");
}

}  // namespace

StoredTensor StoredTensor::of(std::string name, std::vector<int64_t> shape, std::string_view dtype) {
  for (const DType own : {DType::Fp32, DType::Fp16, DType::Bf16}) {
    if (stored_name_of(own) == dtype) return {std::move(name), std::move(shape), own};
  }
  return {std::move(name), std::move(shape), DType::Fp32, std::string(dtype)};
}

std::string_view StoredTensor::dtype_name() const {
  return other_dtype.empty() ? stored_name_of(dtype) : other_dtype;
}

int64_t StoredTensor::element_bytes() const {
  static const std::map<std::string, int64_t> widths = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1}, {"U16", 2},
      {"I16", 2},  {"U32", 4}, {"I32", 4}, {"U64", 8},     {"I64", 8},     {"F64", 8},     {"C64", 8}};
  if (other_dtype.empty()) return bytes_of(dtype);
  const auto found = widths.find(other_dtype);
  return found == widths.end() ? 0 : found->second;
}

int64_t StoredTensor::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

void StoredTensor::require_floats(const fs::path& file) const {
  require(other_dtype.empty(), file, " stores ", name, " as ", other_dtype,
          ", but a weight must be F32, F16 or BF16 unless config.json has a \"quantization_config\" that "
          "describes it; download or save the model again");
}

void StoredTensor::check_range(int64_t first_element, size_t bytes) const {
  const int64_t width = element_bytes(), size = static_cast<int64_t>(bytes);
  ensure(width > 0 && first_element >= 0 && size % width == 0 && size / width <= elements() - first_element,
         "cannot read ", bytes, " bytes from element ", first_element, " of ", name, ", which has ",
         elements(), " elements in ", dtype_name());
}

}  // namespace shoal::hub
