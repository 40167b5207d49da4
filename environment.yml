name: refleet
channels:
  - conda-forge
  - nodefaults
dependencies:
  # The library and the Python package
  - python=3.13
  - pytorch-cpu=2.14.1
  - cxx-compiler=2.0
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - mpich=5.0
  - pybind11=3.0
  - scikit-build-core=1.1
  # The refleet program
  - cli11=2.7
  - nlohmann_json=3.12
  # Tests and benchmarks
  - gtest=1.17
  - rapidcheck=2023.4.13
  - pytest=9.1
  - pytest-xdist=3.8
  - numpy=2.5
  - transformers=5.9
  - accelerate=1.13
  - peft=0.18
  - lightning=2.6
  - datasets=5.0
  - matplotlib-base=3
  - highspy=1
  - cuda-nvrtc=13  # compiles the generated kernels, with no GPU
  # Linters
  - clang-format=22.1
  - clang-tools=22.1
  - clang-22=22.1  # has the built-in headers that clang-tidy needs
  - ruff=0.16
  - mypy=1.20
  # conda-forge's TRL is years old.
  - pip
  - pip:
      - trl==1.21.*
