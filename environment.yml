# From the top of the checkout: conda env create -f environment.yml && conda activate anvil
name: anvil
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - git
  - pip
  - pip:
      # conda-forge has no pydantic-ai and no polars 2, so pip installs the libraries.
      - --editable .
