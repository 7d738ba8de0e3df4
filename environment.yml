# What every build needs. The files in environments/ add to it on demand.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_linux-64=14.4
  - sysroot_linux-64=2.28
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - rust=1.96
  - libhwy=1.4
  - libboost-headers=1.91
  - nlohmann_json=3.12
  - simdutf=8.2
  - cli11=2.7
  - spdlog=1.17
  - indicators=2.3
  - prometheus-cpp=1.3
  - openssl=3.6
  - yaml-cpp=0.8
  - mpich=5.0
