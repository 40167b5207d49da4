#include "train/state/generator_states.h"

#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "interop/tensor/generators.h"
#include "recompute/named_streams.h"
#include "train/state/state_fields.h"

namespace refleet::detail {
namespace {

std::vector<at::Tensor> states_of(const std::vector<at::Generator>& generators) {
  std::vector<at::Tensor> states;
  states.reserve(generators.size());
  for (const at::Generator& generator : generators) {
    states.push_back(copy_of(generator).get_state());
  }
  return states;
}

std::vector<at::Generator> generators_from(const c10::IValue& states) {
  std::vector<at::Generator> generators = default_generators();
  generators.resize(std::min(generators.size(), states.toListRef().size()));
  for (std::size_t index = 0; at::Generator& generator : generators) {
    generator = copy_of(generator);
    generator.set_state(states.toListRef()[index++].toTensor());
  }
  return generators;
}

}  // namespace

c10::IValue save_generators() {
  StateDict streams = make_state_dict();
  for (const NamedStreams all = named_streams(); const auto& [name, stream] : *all) {
    if (stream.is_open) {
      throw std::invalid_argument(
          format("the random stream \"{}\" is in use; leave its scope first", name));
    }
    streams.insert(name,
                   std::tuple(static_cast<std::int64_t>(stream.seed), states_of(stream.states)));
  }
  return c10::ivalue::Tuple::create(states_of(default_generators()), streams);
}

std::function<void()> prepare_generators(const c10::IValue& saved) {
  const auto& parts = saved.toTupleRef().elements();
  const auto streams = std::make_shared<std::map<std::string, NamedStream>>();
  for (const auto& entry : parts.at(1).toGenericDict()) {
    const auto& stream = entry.value().toTupleRef().elements();
    (*streams)[entry.key().toStringRef()] = {
        .seed = static_cast<std::uint64_t>(stream.at(0).toInt()),
        .states = generators_from(stream.at(1))};
  }
  return [streams, defaults = generators_from(parts.at(0))] {
    for (std::size_t index = 0; index < defaults.size(); ++index) {
      assign_state(default_generators()[index], defaults[index]);
    }
    set_named_streams(streams);
  };
}

}  // namespace refleet::detail
