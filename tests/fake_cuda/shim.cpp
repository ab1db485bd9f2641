// Indexing and autograd ask C++ about a tensor's device and stream, and a CPU build of PyTorch has no answer for CUDA.
// Preloaded, this answers for one device with one stream.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

const c10::Device kGpu(c10::kCUDA, 0);
const c10::Stream kStream(c10::Stream::DEFAULT, kGpu);

class OneStream final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kGpu; }
  c10::Device exchangeDevice(c10::Device) const override { return kGpu; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return kStream; }
  c10::Stream getDefaultStream(c10::Device) const override { return kStream; }
  c10::Stream exchangeStream(c10::Stream) const override { return kStream; }

  // With one stream, no event is ever waited for.
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

class Driverless final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  bool isBuilt() const override { return true; }  // Autograd then takes CUDA for the accelerator.
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

__attribute__((constructor)) void install() {
  c10::impl::registerDeviceGuard(c10::kCUDA, new OneStream);
  at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Driverless>(); });
}

}  // namespace
