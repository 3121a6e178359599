// hub_driver resolve MODEL metadata|weights   prints the model's folder
// hub_driver copy FROM TO MAX_BYTES           writes FROM's weights again as files of at most MAX_BYTES

#include <algorithm>
#include <iostream>

#include "shoal/core/error.h"
#include "shoal/core/parallel.h"
#include "shoal/io/hub/resolve.h"
#include "shoal/io/hub/weights.h"

namespace shoal::hub {
namespace {

// Pieces of an awkward size start inside rows and blocks. In either order they must equal one whole read.
void copy_tensor(const WeightFiles& from, const StoredTensor& tensor, File& to) {
  constexpr int64_t kPiece = 1021;
  std::vector<std::byte> whole(tensor.bytes());
  from.read(tensor.name, 0, whole);
  const int64_t width = tensor.element_bytes(), pieces = ceil_div(tensor.elements(), kPiece);
  for (int64_t turn = 0; turn < 2 * pieces; ++turn) {
    const int64_t first = kPiece * (turn < pieces ? turn : 2 * pieces - 1 - turn);
    std::vector<std::byte> piece(std::min(kPiece, tensor.elements() - first) * width);
    from.read(tensor.name, first, piece);
    ensure(std::ranges::equal(piece, std::span(whole).subspan(first * width, piece.size())), tensor.name,
           " differs when it is read from element ", first);
  }
  to.write(whole);
}

void copy_weights(const fs::path& from, const fs::path& to, int64_t max_bytes) {
  const WeightFiles weights(from);
  std::vector<StoredTensor> tensors;
  for (const std::string& name : weights.names()) tensors.push_back(*weights.find(name));
  const std::vector<PlannedFile> plan = plan_weight_files(tensors, max_bytes);
  for (const PlannedFile& planned : plan) {
    File file(to / planned.name, File::Mode::Replace);
    file.write(safetensors_header(planned.tensors, {{"format", "pt"}}));
    for (const StoredTensor& tensor : planned.tensors) copy_tensor(weights, tensor, file);
  }
  if (plan.size() > 1) write_file_atomically(to / weight_index_name(), weight_index_text(plan));
}

void run(const std::vector<std::string>& words) {
  if (words.at(0) == "copy") {
    copy_weights(words.at(1), words.at(2), std::stoll(words.at(3)));
  } else {
    std::cout << resolve_model(words.at(1),
                               words.at(2) == "weights" ? RequiredFiles::Weights : RequiredFiles::Metadata)
                     .string();
  }
}

}  // namespace
}  // namespace shoal::hub

int main(int argc, char** argv) {
  try {
    shoal::hub::run({argv + 1, argv + argc});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return dynamic_cast<const shoal::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
